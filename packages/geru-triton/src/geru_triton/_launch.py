"""Launching a compiled variant without Triton's per-call specialisation, or in its interpreter."""

import inspect
import sys
from typing import Any

import numpy as np
import triton.language as tl

from geru.plugin import Launch
from geru.toolkit import Geometry, Kernel, Variant
from geru_triton._compile import WALKS, Static, signature_of
from geru_triton._stored import stored_kernel, writable_triton_cache


class CompiledKernel(Kernel):
    def __init__(self, variant: Variant, architecture: str, fingerprint: str) -> None:
        self._kernel = stored_kernel(variant, architecture, fingerprint)
        with writable_triton_cache():
            self._run = self._kernel.run  # reading it builds a launcher, and loads the code on the current device
        self.rehearse(variant)  # the launcher is private to Triton, and might have changed its arguments

    def bind(self, geometry: Geometry) -> Launch:
        run, function, metadata = self._run, self._kernel.function, self._kernel.packed_metadata
        blocks, bounds, divisors, strides = (geometry.blocks, geometry.bounds, geometry.divisors, geometry.strides)

        def launch(stream: int, *arguments: Any) -> None:
            # The three Nones turn off Triton's launch hooks; the last stands for the constexpr.
            run(blocks, 1, 1, stream, function, metadata, None, None, None, arguments, bounds, divisors, strides, None)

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
        kernel = WALKS[variant.walk][(geometry.blocks,)]

        def launch(stream: int, *arguments: Any) -> None:
            given = arguments, geometry.bounds, geometry.divisors, geometry.strides
            with np.errstate(all="ignore"):
                kernel(*map(_typed, given, signature_of(variant).values()), Static(variant))

        return launch

    def source(self) -> str:
        return inspect.getsource(sys.modules[WALKS[self._variant.walk].fn.__module__])


def _typed(value: Any, kind: Any) -> Any:
    """An interpreter value of exactly the type that the compiled kernel would get."""
    from triton.runtime.interpreter import TensorHandle

    if isinstance(kind, tuple):
        return tuple(map(_typed, value, kind))
    dtype = tl.str_to_ty(kind, None)
    held_as = {"fp32": np.float32, "fp64": np.float64, "i32": np.int32, "i64": np.int64}.get(kind, np.uint64)
    return tl.tensor(TensorHandle(np.array(value, held_as), dtype), dtype)
