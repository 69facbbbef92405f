"""Compiling a variant through CuPy, which keeps it on disk, and launching it."""

from itertools import chain
from typing import Any

import cupy
import numpy as np

from geru.layout import Geometry, Kernel, Variant
from geru.plugin import Launch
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
        numbers = np.array([*geometry.bounds, *chain(*geometry.divisors, *geometry.strides)], np.int32)
        sizes = numbers.view([("fields", np.int32, numbers.size)])
        # It passes an int as 8 bytes, which make an Array, and a complex as two doubles, which make a Number.
        alpha_type, beta_type = (int if element else complex for element in (variant.alpha, variant.beta))

        def launch(stream: int, a: int, x: int, y: int, alpha: Any, beta: Any, out: int) -> None:
            function(grid, block, (a, x, y, alpha_type(alpha), beta_type(beta), out, sizes), 0, _Stream(stream))

        return launch

    def source(self) -> str:
        return source(self._variant)
