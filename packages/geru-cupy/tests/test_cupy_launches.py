"""What the backend hands to cuLaunchKernelEx. A callback stands for the driver, so no GPU is needed."""

import ctypes
import importlib.util
import re
from dataclasses import replace
from itertools import chain
from types import SimpleNamespace
from unittest import mock

import cupy
import numpy as np
import pytest

import geru
from geru._base.symbolic import Trace
from geru_cupy._backend import CupyBackend
from geru_cupy._compile import compile_kernel
from tests.kernels import array, launches

FUNCTION, CONTEXT, STREAM = (k << 40 for k in (1, 2, 3))
INVALID_CONTEXT, OUT_OF_RESOURCES = 201, 701


class Config(ctypes.Structure):
    """CUlaunchConfig, as cuda.h has it."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(ctypes.c_int64)),
        ("count", ctypes.c_uint),
    )


class Driver:
    """It records each launch that succeeds."""

    class CUDADriverError(Exception):
        pass

    def __init__(self):
        self.context, self.status, self.parameter_bytes, self.launches = CONTEXT, 0, 0, []

    def ctxGetCurrent(self):
        return self.context

    def ctxSetCurrent(self, context):
        self.context = context

    def launch(self, config, function, parameters, extra):
        if self.status or not self.context:
            return self.status or INVALID_CONTEXT
        config, parameters = Config.from_buffer_copy(config[0]), ctypes.string_at(parameters[0], self.parameter_bytes)
        self.launches.append(SimpleNamespace(config=config, function=function, parameters=parameters, extra=extra))
        return 0


@pytest.fixture
def driver():
    return Driver()


@pytest.fixture
def load(driver, monkeypatch):
    """Makes a kernel, from a copy of the module that is bound to the fake driver."""
    pointer = ctypes.c_void_p
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(Config), pointer, ctypes.POINTER(pointer), pointer)
    driver.callback = signature(driver.launch)
    # The cast drops the types of the arguments, which a function from a library does not have either.
    library = SimpleNamespace(cuLaunchKernelEx=ctypes.cast(driver.callback, ctypes.CFUNCTYPE(ctypes.c_int)))
    found = importlib.util.find_spec("geru_cupy._launch")
    module = importlib.util.module_from_spec(found)
    with mock.patch.object(ctypes, "CDLL", return_value=library):
        found.loader.exec_module(module)
    module.driver, module.cached = driver, lambda key, make: b""
    monkeypatch.setattr(cupy.cuda, "Module", mock.Mock(**{"return_value.get_function.return_value.ptr": FUNCTION}))
    return lambda spec, architecture="sm_90": module.CupyKernel(spec, architecture, "")


def update(m=1000, n=2048):
    """The spec, the sizes and some operands of a launch."""
    (launch,) = launches(geru.geru, array(m, n), array(m), array(n), 0.5, on=(CupyBackend(), "sm_90"))
    operands = [k << 36 if tensor.dtype else k / 4 for k, tensor in enumerate(launch.spec.tensors, 1)]
    return launch.spec, launch.args, operands


def parameters_of(spec, args, operands):
    sizes = np.array([*args.bounds, *chain(*args.divisors, *args.strides)], "i8" if spec.int64_indexing else "i4")
    return b"".join(np.array(operand).tobytes() for operand in operands) + sizes.tobytes()


@pytest.mark.parametrize(("architecture", "attributes"), [("sm_80", []), ("sm_90", [6, 1])])
def test_the_config(load, driver, architecture, attributes):
    spec, args, operands = update()
    load(spec, architecture).bind(args)(STREAM, *operands)
    (launch,) = driver.launches
    config = launch.config
    assert (launch.function, launch.extra, config.stream, config.shared_bytes) == (FUNCTION, None, STREAM, 0)
    assert (config.grid[:], config.block[:]) == ([args.blocks, 1, 1], [spec.threads, 1, 1])
    assert config.attributes[: 2 * config.count] == attributes


@pytest.mark.parametrize("int64_indexing", [False, True])
def test_the_parameters_are_the_struct_that_the_kernel_declares(load, driver, int64_indexing):
    a, x, y = array(64, 256), array(64, 4), array(256, 4)
    ((spec, args, _),) = launches(geru.rank_k, a, x, y, on=(CupyBackend(), "sm_90"))
    spec = replace(spec, int64_indexing=int64_indexing)
    operands = [1 << 36 if tensor.dtype else 0.5 for tensor in spec.tensors]
    ptx = compile_kernel(spec, "sm_90", "ptx").decode()
    driver.parameter_bytes = int(re.search(r"\.b8 rank_k_param_0\[(\d+)\]", ptx)[1])
    load(spec).bind(args)(STREAM, *operands)
    expected = parameters_of(spec, args, operands)
    assert driver.launches[0].parameters == expected + bytes(-len(expected) % 8)


def test_a_traced_launch_serves_other_sizes(load, driver):
    def mapped(function, value):
        return tuple(mapped(function, item) for item in value) if isinstance(value, tuple) else function(value)

    def fields(args, operands):
        return args.blocks, args.bounds, args.divisors, args.strides, (STREAM, *operands)

    (spec, args, operands), (_, later, _), trace, values = update(), update(3000, 4096), Trace(), []
    *sizes, arguments = mapped(trace.parameter, fields(args, operands))
    load(spec).bind(type(args)(*sizes))(*arguments)
    ((function, arguments),) = trace.effects
    trace.statement(function, *arguments)
    assert not driver.launches

    expected = parameters_of(spec, later, operands)
    driver.parameter_bytes = len(expected)
    mapped(values.append, fields(later, operands))
    trace.function(None)(*values)
    (launch,) = driver.launches
    assert (launch.config.grid[0], launch.parameters) == (later.blocks, expected)


def test_a_thread_with_no_context_gets_that_of_the_kernel(load, driver):
    spec, args, operands = update()
    launch = load(spec).bind(args)
    driver.context = 0
    launch(STREAM, *operands)
    assert (driver.context, len(driver.launches)) == (CONTEXT, 1)


@pytest.mark.parametrize("context", [CONTEXT, 0])
def test_a_launch_that_fails_raises(load, driver, context):
    spec, args, operands = update()
    launch = load(spec).bind(args)
    driver.context, driver.status = context, OUT_OF_RESOURCES
    with pytest.raises(driver.CUDADriverError, match=str(OUT_OF_RESOURCES)):
        launch(STREAM, *operands)
