"""Compiling a variant. It takes no arrays and no GPU: a signature gives the arguments their types."""

import hashlib
from typing import Any

import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from geru.toolkit import Variant, overlaps_launches
from geru_triton._kernels import flat, tiles
from geru_triton._lines import lines
from geru_triton._product import product
from geru_triton._tokens import tokens
from geru_triton._windows import windows

WALKS = {"tiles": tiles, "flat": flat, "lines": lines, "product": product, "tokens": tokens, "windows": windows}
REGISTERS_OF_AN_SM = 1 << 16
# What a pointer points at. See `_memory` for the complex types.
_STORAGE = {
    "float8_e4m3fn": "fp8e4nv",
    "float8_e5m2": "fp8e5",
    "float16": "fp16",
    "bfloat16": "bf16",
    "float32": "fp32",
    "float64": "fp64",
    "complex64": "i64",
    "complex128": "fp64",
    "int8": "i8",
    "int32": "i32",
    "int64": "i64",
}


def signature_of(variant: Variant) -> dict[str, Any]:
    """Stating the types keeps a float64 `alpha` from being narrowed, and lucky sizes from making new kernels."""
    bounds, divisors = variant.counts
    integer = "i64" if variant.long else "i32"
    return {
        "arguments": tuple(f"*{_STORAGE[s.dtype]}" if s.dtype else _STORAGE[variant.real] for s in variant.slots),
        "bounds": (integer,) * bounds,
        "divisors": (("i32",) * 3,) * divisors,
        "strides": ((integer,) * variant.rank,) * len(variant.slots),
    }


class Static:
    """A variant as a constexpr. Triton keys its cache on the text of one, and names functions by it."""

    def __init__(self, variant: Variant, architecture: str = "", stages: int = 1) -> None:
        """`stages` is how many iterations of a product's loop are under way at once."""
        self._variant, self.overlaps, self.stages = variant, overlaps_launches(architecture), stages
        self.on_amd, self.is_interpreted = architecture.startswith("gfx"), not architecture
        self._name = hashlib.sha256(f"{variant!r} {architecture} {stages}".encode()).hexdigest()[:32]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._variant, name)

    def bits_of(self, number: float) -> int:
        return np.array(number, self.real).view(self.real.replace("float", "int")).item()

    def __repr__(self) -> str:
        return self._name


def source_of(variant: Variant, architecture: str, stages: int = 1) -> ASTSource:
    return ASTSource(
        WALKS[variant.walk],
        signature_of(variant) | {"V": "constexpr"},
        {"V": Static(variant, architecture, stages)},
    )


def compile_variant(variant: Variant, architecture: str) -> Any:
    """This needs no GPU. Products are fused into sums only where the program says so."""
    family, _, number = architecture.partition("_")
    lanes = 64 if architecture.startswith("gfx9") else 32
    target = GPUTarget("cuda", int(number), lanes) if family == "sm" else GPUTarget("hip", architecture, lanes)
    options = {"num_warps": max(1, variant.threads // lanes), "enable_fp_fusion": False}
    if overlaps_launches(architecture):
        options["launch_pdl"] = True
    if variant.resident_blocks and family == "sm":
        options["maxnreg"] = min(255, REGISTERS_OF_AN_SM // (variant.threads * variant.resident_blocks) // 8 * 8)
    # Loading ahead pays only for 16-byte accesses. It keeps every input in shared memory, which may be too small.
    if variant.product and variant.packed and (variant.looped or variant.product.streamed):
        kernel = triton.compile(source_of(variant, architecture, stages=3), target, options)
        if kernel.metadata.shared <= variant.product.shared_bytes:
            return kernel
    return triton.compile(source_of(variant, architecture), target, options)
