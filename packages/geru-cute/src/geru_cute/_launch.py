"""Launching a compiled kernel through tvm-ffi."""

import functools

import tvm_ffi

from geru.plugin import Launch, example, is_symbolic, perform
from geru.toolkit import Kernel, KernelSpec, LaunchArgs
from geru_cute._compile import flat_sizes, ptx
from geru_cute._stored import stored_function


class CuteKernel(Kernel):
    def __init__(self, spec: KernelSpec, architecture: str, fingerprint: str) -> None:
        self._spec, self._architecture = spec, architecture
        self._function = stored_function(spec, architecture, fingerprint)
        self.warm_up(spec)

    def bind(self, args: LaunchArgs) -> Launch:
        sizes = flat_sizes(self._spec, args)
        if not is_symbolic(sizes):  # tvm-ffi would otherwise convert the same tuple again on every call
            sizes = tvm_ffi.Array(example(sizes))
        return functools.partial(perform, self._function, sizes)

    def source(self) -> str:
        return ptx(self._spec, self._architecture)
