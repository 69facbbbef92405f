"""Compiling a variant through CuPy, which keeps it on disk, and launching it."""

from itertools import chain
from typing import Any

import cupy
import numpy as np

from geru.plugin import Launch
from geru.toolkit import Geometry, Kernel, Variant
from geru_cupy._source import OPTIONS, source


class _Stream:
    """All that a launch reads of a stream. The handle may belong to any library."""

    __slots__ = ("ptr",)

    def __init__(self, ptr: int) -> None:
        self.ptr = ptr


class CupyKernel(Kernel):
    def __init__(self, variant: Variant) -> None:
        self._variant = variant
        # The function beneath the RawKernel, which would look up the device again on every call.
        self._function = cupy.RawModule(code=source(variant), options=OPTIONS).get_function(variant.walk).kernel

    def bind(self, geometry: Geometry) -> Launch:
        variant, function = self._variant, self._function
        grid, block = (geometry.blocks, 1, 1), (variant.threads, 1, 1)
        # CuPy passes a NumPy array of one element by value, here as the Geometry struct.
        fields = [*geometry.bounds, *chain(*geometry.divisors, *geometry.strides)]
        sizes = np.array([(fields,)], [("fields", np.int64 if variant.walk == "lines" else np.int32, (len(fields),))])

        def launch(stream: int, *slots: Any) -> None:
            function(grid, block, (*slots, sizes), 0, _Stream(stream))

        return launch

    def source(self) -> str:
        return source(self._variant)
