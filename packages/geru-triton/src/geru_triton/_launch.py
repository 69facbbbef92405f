"""Compiling a variant, and launching it without Triton's per-call specialisation."""

import hashlib
import inspect
import io
import tempfile
import zipfile
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from geru.plugin import Launch, cached
from geru.toolkit import Geometry, Kernel, Variant, overlaps_launches
from geru_triton import _kernels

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


def _signature(variant: Variant) -> dict[str, Any]:
    """Stating the types keeps a float64 `alpha` from being narrowed, and lucky sizes from making new kernels."""
    bounds, divisors = variant.counts
    integer = "i64" if variant.long else "i32"
    return {
        "slots": tuple(f"*{_STORAGE[s.dtype]}" if s.dtype else _STORAGE[variant.real] for s in variant.slots),
        "bounds": (integer,) * bounds,
        "divisors": (("i32",) * 3,) * divisors,
        "strides": ((integer,) * variant.rank,) * len(variant.slots),
    }


class _Static:
    """A variant as a constexpr. Triton keys its cache on the text of one, and names functions by it."""

    def __init__(self, variant: Variant, architecture: str = "") -> None:
        self._variant, self.overlaps = variant, overlaps_launches(architecture)
        self._name = hashlib.sha256(f"{variant!r} {self.overlaps}".encode()).hexdigest()[:32]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._variant, name)

    def bits_of(self, number: float) -> int:
        return np.array(number, self.real).view(self.real.replace("float", "int")).item()

    def __repr__(self) -> str:
        return self._name


def _source(variant: Variant, architecture: str) -> ASTSource:
    return ASTSource(
        getattr(_kernels, variant.walk), _signature(variant) | {"V": "constexpr"}, {"V": _Static(variant, architecture)}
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
        options["maxnreg"] = (1 << 16) // (variant.threads * variant.resident_blocks) // 8 * 8
    return triton.compile(_source(variant, architecture), target, options)


def cached_kernel(variant: Variant, architecture: str, fingerprint: str) -> Any:
    """Triton has a disk cache too, but to look in it each process first hashes the compiler, for 0.3 s."""

    def archived() -> bytes:
        with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
            for name, path in compile_variant(variant, architecture).metadata_group.items():
                if name.endswith((".json", ".ptx", ".cubin", ".amdgcn", ".hsaco")):
                    archive.write(path, name)
        return data.getvalue()

    key = f"triton {fingerprint} {architecture} {variant!r}"
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(io.BytesIO(cached(key, archived))) as archive:
        files = {name: archive.extract(name, folder) for name in archive.namelist()}
        return triton.compiler.CompiledKernel(
            _source(variant, architecture), files, hashlib.sha256(key.encode()).hexdigest()
        )


class CompiledKernel(Kernel):
    def __init__(self, variant: Variant, architecture: str, fingerprint: str) -> None:
        self._kernel = cached_kernel(variant, architecture, fingerprint)
        self._run = self._kernel.run  # reading it loads the code on the current device

    def bind(self, geometry: Geometry) -> Launch:
        run, function, metadata = self._run, self._kernel.function, self._kernel.packed_metadata
        blocks, bounds, divisors, strides = (geometry.blocks, geometry.bounds, geometry.divisors, geometry.strides)

        def launch(stream: int, *slots: Any) -> None:
            # The three Nones turn off Triton's launch hooks; the last stands for the constexpr.
            run(blocks, 1, 1, stream, function, metadata, None, None, None, slots, bounds, divisors, strides, None)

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

        def launch(stream: int, *slots: Any) -> None:
            arguments = slots, geometry.bounds, geometry.divisors, geometry.strides
            with np.errstate(all="ignore"):
                kernel(*map(_typed, arguments, _signature(variant).values()), _Static(variant))

        return launch

    def source(self) -> str:
        return inspect.getsource(_kernels)


def _typed(value: Any, kind: Any) -> Any:
    """An interpreter value of exactly the type that the compiled kernel would get."""
    from triton.runtime.interpreter import TensorHandle

    if isinstance(kind, tuple):
        return tuple(map(_typed, value, kind))
    dtype = tl.str_to_ty(kind, None)
    held_as = {"fp32": np.float32, "fp64": np.float64, "i32": np.int32, "i64": np.int64}.get(kind, np.uint64)
    return tl.tensor(TensorHandle(np.array([value], held_as), dtype), dtype)
