"""Compiling a variant, and launching it without Triton's per-call specialisation."""

import inspect
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.compiler import ASTSource

from geru.layout import Element, Geometry, Kernel, Variant
from geru.plugin import Launch
from geru_triton import _elements, _kernels

# What a pointer points at. See `_elements.load` for the complex types.
_STORAGE = {
    "float16": "fp16",
    "bfloat16": "bf16",
    "float32": "fp32",
    "float64": "fp64",
    "complex64": "i64",
    "complex128": "fp64",
}


def _operand_types(variant: Variant) -> tuple[Any, ...]:
    def pointer(element: Element) -> str:
        return f"*{_STORAGE[element.dtype]}"

    def scalar(element: Element | None) -> tuple[str, ...]:
        return (pointer(element),) if element else (_STORAGE[variant.real],) * 2

    a, x, y, out = map(pointer, (variant.a, variant.x, variant.y, variant.out))
    return a, x, y, scalar(variant.alpha), scalar(variant.beta), out


def compile_variant(variant: Variant, target: Any = None) -> Any:
    """Compile for `target`, which needs no GPU, or else for the current one.

    Stating the signature ourselves keeps a float64 `alpha` from being narrowed, and sizes that happen to
    be 1 or multiples of 16 from making new kernels.
    """
    tiles = variant.walk == "tiles"
    signature = {
        "operands": _operand_types(variant),
        "bounds": ("i32",) * (2 if tiles else 1),
        "divisors": (("i32",) * 3,) * (variant.rank + 2 if tiles else variant.rank),
        "strides": (("i32",) * variant.rank,) * 6,
        "V": "constexpr",
    }
    target = target or triton.runtime.driver.active.get_current_target()
    source = ASTSource(getattr(_kernels, variant.walk), signature, {"V": variant})
    return triton.compile(source, target, {"num_warps": variant.threads // target.warp_size})


class CompiledKernel(Kernel):
    def __init__(self, variant: Variant) -> None:
        self._variant = variant
        self._kernel = compile_variant(variant)
        self._run = self._kernel.run  # reading it loads the code on the current device

    def bind(self, geometry: Geometry) -> Launch:
        run, function, metadata = self._run, self._kernel.function, self._kernel.packed_metadata
        blocks, bounds, divisors, strides = geometry.blocks, geometry.bounds, geometry.divisors, geometry.strides
        alpha_in_memory, beta_in_memory = bool(self._variant.alpha), bool(self._variant.beta)

        def launch(stream: int, a: int, x: int, y: int, alpha: Any, beta: Any, out: int) -> None:
            alpha = (alpha,) if alpha_in_memory else (alpha.real, alpha.imag)
            beta = (beta,) if beta_in_memory else (beta.real, beta.imag)
            operands = a, x, y, alpha, beta, out
            # The three Nones turn off Triton's launch hooks; the last stands for the constexpr.
            run(blocks, 1, 1, stream, function, metadata, None, None, None, operands, bounds, divisors, strides, None)

        return launch

    def source(self) -> str:
        assembly = self._kernel.asm
        return assembly["ptx"] if "ptx" in assembly else assembly["amdgcn"]


class InterpretedKernel(Kernel):
    """The same kernel under TRITON_INTERPRET=1, on host memory."""

    def __init__(self, variant: Variant) -> None:
        self._variant = variant

    def bind(self, geometry: Geometry) -> Launch:
        variant = self._variant
        kernel = getattr(_kernels, variant.walk)[(geometry.blocks,)]

        def launch(stream: int, a: int, x: int, y: int, alpha: Any, beta: Any, out: int) -> None:
            alpha = (alpha,) if variant.alpha else (alpha.real, alpha.imag)
            beta = (beta,) if variant.beta else (beta.real, beta.imag)
            with np.errstate(all="ignore"):
                operands = _typed((a, x, y, alpha, beta, out), _operand_types(variant))
                kernel(operands, geometry.bounds, geometry.divisors, geometry.strides, variant)

        return launch

    def source(self) -> str:
        return inspect.getsource(_kernels) + inspect.getsource(_elements)


def _typed(value: Any, kind: Any) -> Any:
    """An interpreter value of exactly the type that the compiled kernel would get."""
    from triton.runtime.interpreter import TensorHandle

    if isinstance(kind, tuple):
        return tuple(map(_typed, value, kind))
    dtype = tl.str_to_ty(kind, None)
    held_as = {"fp32": np.float32, "fp64": np.float64}.get(kind, np.uint64)
    return tl.tensor(TensorHandle(np.array([value], held_as), dtype), dtype)
