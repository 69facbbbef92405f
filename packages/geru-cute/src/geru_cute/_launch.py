"""Launching a compiled variant through tvm-ffi."""

import functools

import tvm_ffi

from geru.plugin import Launch
from geru.toolkit import Geometry, Kernel, Variant
from geru_cute._compile import ptx
from geru_cute._stored import stored_function
from geru_cute._walk import unknown_strides


class CuteKernel(Kernel):
    def __init__(self, variant: Variant, architecture: str, fingerprint: str) -> None:
        self._variant, self._architecture, self._unknown_strides = variant, architecture, unknown_strides(variant)
        self._function = stored_function(variant, architecture, fingerprint)
        self.rehearse(variant)

    def bind(self, geometry: Geometry) -> Launch:
        strides = [geometry.strides[k][axis] for k, axis in self._unknown_strides]
        sizes = tvm_ffi.Array((geometry.blocks, geometry.bounds, geometry.divisors, strides))
        return functools.partial(self._function, sizes)

    def source(self) -> str:
        return ptx(self._variant, self._architecture)
