"""Launching a compiled kernel without Triton's per-call specialisation, or in its interpreter."""

import inspect
import sys
from typing import Any

import numpy as np
import triton.language as tl

from geru.plugin import Launch, perform
from geru.toolkit import Kernel, KernelSpec, LaunchArgs
from geru_triton._compile import function_of, types_of
from geru_triton._spec import Spec, arguments_of
from geru_triton._stored import stored_kernel, writable_triton_cache


class CompiledKernel(Kernel):
    def __init__(self, spec: KernelSpec, architecture: str, fingerprint: str) -> None:
        self._spec, self._kernel = spec, stored_kernel(spec, architecture, fingerprint)
        with writable_triton_cache():
            self._run = self._kernel.run  # reading it builds a launcher, and loads the code on the current device
        self.warm_up(spec)  # the launcher is private to Triton, and might have changed its arguments

    def bind(self, args: LaunchArgs) -> Launch:
        run, function, metadata = self._run, self._kernel.function, self._kernel.packed_metadata
        blocks, arguments = args.blocks, arguments_of(self._spec, args)

        def launch(stream: int, *operands: Any) -> None:
            # A traced call goes straight to Triton's launcher, since a function in between would cost every call time.
            # The three Nones turn off Triton's launch hooks; the last stands for the constexpr.
            header = blocks, 1, 1, stream, function, metadata, None, None, None
            perform(run, *header, operands, *arguments, None)

        return launch

    def source(self) -> str:
        assembly = self._kernel.asm
        return assembly["ptx"] if "ptx" in assembly else assembly["amdgcn"]


class InterpretedKernel(Kernel):
    """The same kernel under TRITON_INTERPRET=1, on host memory."""

    def __init__(self, spec: KernelSpec) -> None:
        self._spec, self._function = spec, function_of(spec)

    def bind(self, args: LaunchArgs) -> Launch:
        def launch(stream: int, *operands: Any) -> None:
            perform(self._interpret, args.blocks, operands, *arguments_of(self._spec, args))

        return launch

    def source(self) -> str:
        return inspect.getsource(sys.modules[self._function.fn.__module__])

    def _interpret(self, blocks: int, *arguments: Any) -> None:
        with np.errstate(all="ignore"):
            self._function[(blocks,)](*map(_typed, arguments, types_of(self._spec)), Spec(self._spec))


def _typed(value: Any, kind: Any) -> Any:
    """An interpreter value of exactly the type that the compiled kernel would get."""
    from triton.runtime.interpreter import TensorHandle

    if isinstance(kind, tuple):
        return tuple(map(_typed, value, kind))
    dtype = tl.str_to_ty(kind, None)
    held_as = {"fp32": np.float32, "fp64": np.float64, "i32": np.int32, "i64": np.int64}.get(kind, np.uint64)
    return tl.tensor(TensorHandle(np.array(value, held_as), dtype), dtype)
