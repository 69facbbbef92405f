"""Compiling a CuTe rung for the exact shapes of its row-major tensors, and calling it."""

import functools
from typing import Any

import cutlass
import torch
from cutlass import cute

TYPES = {torch.float16: cutlass.Float16, torch.float32: cutlass.Float32}


def needs(condition: bool, what: str) -> None:
    """Shapes are known while the DSL traces, so a rung can refuse one in plain Python."""
    if not condition:
        raise ValueError(f"this rung needs {what}")


# part: compile
def describe(argument: torch.Tensor | float) -> Any:
    return (argument.dtype, argument.shape, argument.stride()) if isinstance(argument, torch.Tensor) else float


@functools.cache
def compiled(rung: Any, *descriptions: Any, options: str = "") -> Any:
    """Fake tensors give the types and layouts, so this needs no GPU."""

    def fake(dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...]) -> Any:
        return cute.runtime.make_fake_tensor(TYPES[dtype], tuple(shape), strides, assumed_align=16)

    fakes = [cutlass.Float32(1) if d is float else fake(*d) for d in descriptions]
    stream = cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)  # torch's current one
    return cute.compile(rung, *fakes, stream, options=f"--enable-tvm-ffi {options}")


def launch(rung: Any, *arguments: torch.Tensor | float) -> None:
    compiled(rung, *map(describe, arguments))(*arguments)  # tvm-ffi takes torch tensors directly
