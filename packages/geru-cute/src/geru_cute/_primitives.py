"""Evaluating core's formulas on `TensorSSA` values. This runs while a kernel is traced, and leaves instructions."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cutlass import Float32, Int32, Int64, cute
from cutlass._mlir.dialects import arith, llvm, math
from cutlass.cute import TensorSSA

from geru.toolkit import Formula, KernelSpec
from geru_cute._types import TYPES, bit_cast, widened


def _from_mlir(operation: Callable[..., Any]) -> Callable[..., TensorSSA]:
    """For what `cute.math` lacks in some of the versions that we support."""
    return lambda *values: TensorSSA(operation(*values), values[0].shape, values[0].dtype)


def _in_ptx(instruction: str, in_float64: Callable[..., TensorSSA]) -> Callable[..., TensorSSA]:
    """For what is one instruction in float32, where DSL 4.3.5 would make several or has only a scalar function."""

    def apply(*values: TensorSSA) -> TensorSSA:
        if values[0].dtype is not Float32:
            return in_float64(*values)
        code = f"{instruction} {', '.join(f'${k}' for k in range(1 + len(values)))};"
        result = cute.make_rmem_tensor(values[0].shape, Float32)
        for k in range(cute.size(result)):
            operands = [own[k].ir_value() for own in values]
            result[k] = Float32(llvm.inline_asm(Float32.mlir_type, operands, code, "=f" + ",f" * len(values)))
        return result.load()

    return apply


def _binade(values: TensorSSA) -> TensorSSA:
    """The power of two at or below each magnitude."""
    integer, exponent_bits = (Int32, 0xFF << 23) if values.dtype is Float32 else (Int64, 0x7FF << 52)
    return bit_cast(bit_cast(values, integer) & integer(exponent_bits), values.dtype)


def _broadcasting(function: Callable[..., TensorSSA]) -> Callable[..., TensorSSA]:
    """The result has the shape of the largest operand. What is the same along a row is thus worked out only once."""

    def apply(*values: TensorSSA) -> TensorSSA:
        shape = tuple(map(max, zip(*(own.shape for own in values), strict=True)))
        return function(*(own.broadcast_to(shape) for own in values))

    return apply


_PRIMITIVES: dict[str, Callable[..., TensorSSA]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "fma": _from_mlir(math.fma),
    "rcp": _in_ptx("rcp.approx.ftz.f32", lambda v: 1.0 / v),
    "rsqrt": lambda v: cute.math.rsqrt(v, fastmath=v.dtype is Float32),
    "neg": _from_mlir(arith.negf),
    "abs": _from_mlir(math.absf),
    "min": _in_ptx("min.NaN.f32", _from_mlir(arith.minimumf)),
    "max": _in_ptx("max.NaN.f32", _from_mlir(arith.maximumf)),
    "le": operator.le,
    "eq": operator.eq,
    "and": operator.and_,
    "where": cute.where,
    "exp2": lambda v: cute.math.exp2(v, fastmath=v.dtype is Float32),
    "erf": cute.math.erf,
    "binade": _binade,
}
PRIMITIVES = {name: _broadcasting(function) for name, function in _PRIMITIVES.items()}


def evaluate(
    spec: KernelSpec,
    formula: Formula,
    inputs: Mapping[int, cute.Tensor],
    totals: Sequence[TensorSSA] = (),
    norms: Sequence[TensorSSA] = (),
) -> list[TensorSSA]:
    """The formula's results. `inputs` has the registers of the operands that it reads."""
    real = TYPES[spec.real]
    leaves: dict[str, Callable[..., Any]] = {
        "input": lambda k, part: widened(inputs[k], real)[part],
        "total": totals.__getitem__,
        "norm": norms.__getitem__,
        # A constant is made in MLIR, since the DSL's own cache of constants confuses 0.0 with -0.0.
        "const": lambda number: cute.full((1, 1), real(arith.constant(real.mlir_type, number)), real),
    }
    return formula.evaluate(PRIMITIVES | leaves)
