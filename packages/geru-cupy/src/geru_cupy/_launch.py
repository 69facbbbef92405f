"""Compiling a variant through CuPy, which keeps it on disk, and launching it."""

import functools
import struct
from itertools import chain
from typing import Any

import cupy
import numpy as np

from geru.plugin import Launch
from geru.toolkit import Geometry, Kernel, Variant
from geru_cupy._source import OPTIONS, source


@functools.lru_cache(maxsize=64)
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
        fields = [*geometry.bounds, *chain(*geometry.divisors, *geometry.strides)]
        sizes = np.array(fields, np.int64 if variant.long else np.int32).tobytes()
        layout = struct.Struct("".join("Q" if slot.dtype else "d" for slot in variant.slots) + f"{len(sizes)}s0Q")
        # CuPy passes a NumPy array of one element by value, here as the Parameters struct.
        pack, by_value, frombuffer = layout.pack, np.dtype([("bytes", np.uint8, layout.size)]), np.frombuffer

        def launch(stream: int, *slots: Any) -> None:
            function(grid, block, (frombuffer(pack(*slots, sizes), by_value),), 0, _Stream(stream))

        return launch

    def source(self) -> str:
        return source(self._variant)
