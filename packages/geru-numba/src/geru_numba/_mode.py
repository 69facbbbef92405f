"""The floating-point mode: how results are rounded, and whether subnormal numbers are flushed to zero.

A library may change a thread's mode. geru computes in the default one, and then gives the thread its own back.
"""

import ctypes
from collections.abc import Callable
from typing import Any, TypeVar

from llvmlite import ir

from geru_numba._machine import IS_X86, load
from geru_numba._vectors import INT32, INT64

Result = TypeVar("Result")

#: Round to nearest even, keep subnormal numbers, and trap nothing. The register is MXCSR on x86, and FPCR on ARM.
DEFAULT_MODE = 0x1F80 if IS_X86 else 0


def write_exchange(builder: Any, mode: Any) -> Any:
    """Write the instructions that set this thread's mode. Returns the mode that it had."""

    def call(name: str, result: Any, *arguments: Any) -> Any:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return builder.call(builder.module.declare_intrinsic(name, fnty=signature), arguments)

    if not IS_X86:
        earlier = call("llvm.aarch64.get.fpcr", INT64)
        call("llvm.aarch64.set.fpcr", ir.VoidType(), mode)
        return earlier
    with builder.goto_entry_block():
        word = builder.alloca(INT32)
    call("llvm.x86.sse.stmxcsr", ir.VoidType(), word)
    earlier = builder.zext(builder.load(word), INT64)
    builder.store(builder.trunc(mode, INT32), word)
    call("llvm.x86.sse.ldmxcsr", ir.VoidType(), word)
    return earlier


def _write_function() -> tuple[str, str]:
    function = ir.Function(ir.Module(), ir.FunctionType(INT64, [INT64]), "exchange")
    builder = ir.IRBuilder(function.append_basic_block())
    builder.ret(write_exchange(builder, function.args[0]))
    return str(function.module), function.name


def in_default_mode(function: Callable[..., Result], *arguments: Any) -> Result:
    """Call a Python function in the default mode."""
    exchange = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(load("mode", _write_function))
    earlier = exchange(DEFAULT_MODE)
    try:
        return function(*arguments)
    finally:
        exchange(earlier)
