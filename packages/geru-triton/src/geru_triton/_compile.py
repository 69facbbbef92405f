"""Compiling a kernel. It takes no arrays and no GPU: a signature gives the arguments their types."""

import hashlib
from typing import Any

import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from geru.toolkit import ChunkSpec, GerSpec, KernelSpec, RankKSpec, RecurrentSpec, supports_pdl
from geru_triton._chunk import chunk
from geru_triton._ger import ger_flat, ger_tiled
from geru_triton._rank_k import rank_k
from geru_triton._recurrent import recurrent_scan, recurrent_step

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


def function_of(spec: KernelSpec) -> Any:
    """The `triton.jit` function that is compiled for the spec."""
    if isinstance(spec, GerSpec):
        return ger_flat if spec.flat else ger_tiled
    if isinstance(spec, RecurrentSpec):
        return recurrent_scan if spec.tokens else recurrent_step
    return chunk if isinstance(spec, ChunkSpec) else rank_k


def signature_of(spec: KernelSpec) -> dict[str, Any]:
    """Stating the types keeps a float64 `alpha` from being narrowed, and lucky sizes from making new kernels."""
    bounds, divisors = spec.counts
    integer = "i64" if spec.int64_indexing else "i32"
    return {
        "operands": tuple(f"*{_STORAGE[t.dtype]}" if t.dtype else _STORAGE[spec.real] for t in spec.tensors),
        "bounds": (integer,) * bounds,
        "divisors": (("i32",) * 3,) * divisors,
        "strides": ((integer,) * spec.rank,) * len(spec.tensors),
    }


class Static:
    """A kernel's `SPEC`: the spec's attributes, and some facts about the compilation.

    Triton keys its cache on the text of a constexpr, and names functions by it, so the text is a short digest.
    """

    def __init__(self, spec: KernelSpec, architecture: str = "", stages: int = 1) -> None:
        """`stages` is how many iterations of a loop of `rank_k` are in flight. The interpreter has no architecture."""
        self._spec, self.supports_pdl, self.stages = spec, supports_pdl(architecture), stages
        self.on_amd, self.is_interpreted = architecture.startswith("gfx"), not architecture
        self._name = hashlib.sha256(f"{spec!r} {architecture} {stages}".encode()).hexdigest()[:32]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._spec, name)

    def bits_of(self, number: float) -> int:
        return np.array(number, self.real).view(self.real.replace("float", "int")).item()

    def __repr__(self) -> str:
        return self._name


def source_of(spec: KernelSpec, architecture: str, stages: int = 1) -> ASTSource:
    signature = signature_of(spec) | {"SPEC": "constexpr"}
    return ASTSource(function_of(spec), signature, {"SPEC": Static(spec, architecture, stages)})


def _register_cap(spec: KernelSpec) -> int | None:
    # The caps of `ger` and of token-by-token scans are ignored: they were tuned on the other backends' kernels only.
    if not spec.min_blocks_per_sm or isinstance(spec, GerSpec) or (isinstance(spec, RecurrentSpec) and spec.tokens):
        return None
    return min(255, REGISTERS_OF_AN_SM // (spec.threads * spec.min_blocks_per_sm) // 8 * 8)


def compile_kernel(spec: KernelSpec, architecture: str) -> Any:
    """This needs no GPU. Products are fused into sums only where the program says so."""
    prefix, _, number = architecture.partition("_")
    warp = 64 if architecture.startswith("gfx9") else 32
    gpu = GPUTarget("cuda", int(number), warp) if prefix == "sm" else GPUTarget("hip", architecture, warp)
    options = {"num_warps": max(1, spec.threads // warp), "enable_fp_fusion": False}
    if supports_pdl(architecture):
        options["launch_pdl"] = True
    if prefix == "sm" and (registers := _register_cap(spec)):
        options["maxnreg"] = registers
    # Pipelining pays only for 16-byte accesses. It keeps every input in shared memory, which may be too small.
    if isinstance(spec, RankKSpec) and spec.tile.vectorized and (spec.looped or spec.streamed):
        kernel = triton.compile(source_of(spec, architecture, stages=3), gpu, options)
        if kernel.metadata.shared <= spec.shared_bytes:
            return kernel
    return triton.compile(source_of(spec, architecture), gpu, options)
