"""The sizes of a launch reach the kernel's parameters. Host code stands in for the kernel, so no GPU is needed."""

from dataclasses import replace

import cutlass
import numpy as np
import pytest
import tvm_ffi
from cutlass import Int64, cute

from geru._base.symbolic import Trace
from geru.toolkit import LaunchArgs
from geru_cute import _compile, _launch
from geru_cute._backend import CuteBackend
from geru_cute._kernel import unknown_strides
from geru_cute._memory import GLOBAL
from tests.kernels import specs


class Recorder:
    """Writes the sizes that a kernel would get to its first operand."""

    @cute.jit
    def launch(self, stream, operands, blocks, bounds, sizes, strides):
        numbers = [blocks, *bounds, *sizes, *strides]
        start = cute.make_ptr(Int64, operands[0].toint(), type(GLOBAL).generic, assumed_align=8)
        record = cute.make_tensor(start, cute.make_layout(len(numbers)))
        if blocks > 0:
            for k in cutlass.range_constexpr(len(numbers)):
                record[k] = Int64(numbers[k])


@pytest.mark.skipif(not hasattr(cutlass, "__version__"), reason="DSL 4.3 loads nothing without a driver")
@pytest.mark.parametrize("is_symbolic", [False, True])
@pytest.mark.parametrize(("name", "int64_indexing"), [("float32", False), ("step", False), ("packed scan", True)])
def test_constant_and_symbolic_sizes_arrive_in_order(monkeypatch, name, int64_indexing, is_symbolic):
    (spec,) = specs(name, CuteBackend())
    spec = replace(spec, int64_indexing=int64_indexing)
    monkeypatch.setattr(_compile, "_kernel_for", lambda *_: Recorder())
    monkeypatch.setattr(_launch, "stored_function", lambda *what: _compile.compile_kernel(*what[:2]))
    kernel = _launch.CuteKernel(spec, "sm_90", "toolchain")

    (bound_count, divisor_count), large = spec.counts, 1 << (40 if int64_indexing else 30)
    bounds = tuple(large + k for k in range(bound_count))
    divisors = (*((10 + k, 20 + k, 30 + k) for k in range(divisor_count - 1)), (9, 0, 0))
    strides = tuple(tuple(-large - 100 * k - axis for axis in range(spec.rank)) for k in range(len(spec.tensors)))
    expected = [
        7,
        *bounds,
        *(size for size, _, _ in divisors),
        *(strides[k][axis] for k, axis in unknown_strides(spec)),
    ]
    record = np.zeros(len(expected), np.int64)
    operands = [record.ctypes.data if tensor.dtype else 0.5 for tensor in spec.tensors]

    trace = Trace()
    launch = kernel.bind(LaunchArgs(trace.parameter(3) if is_symbolic else 7, bounds, divisors, strides))
    assert type(launch.args[1]) is (tuple if is_symbolic else tvm_ffi.Array)
    launch(0, *operands)
    if is_symbolic:
        ((function, arguments),) = trace.effects
        trace.statement(function, *arguments)
        trace.function(None)(7)
    assert record.tolist() == expected
