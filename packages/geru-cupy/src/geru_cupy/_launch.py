"""Compiling a variant through CuPy, which keeps it on disk, and launching it."""

import struct
from ctypes import addressof, c_char_p
from itertools import chain
from typing import Any

import cupy
import numpy as np
from cupy.cuda import driver

from geru.plugin import Launch
from geru.toolkit import Geometry, Kernel, Variant
from geru_cupy._source import OPTIONS, source


class CupyKernel(Kernel):
    def __init__(self, variant: Variant) -> None:
        self._variant = variant
        self._function = cupy.RawModule(code=source(variant), options=OPTIONS).get_function(variant.walk).kernel
        self._context = driver.ctxGetCurrent()

    def bind(self, geometry: Geometry) -> Launch:
        """Calling the RawKernel would find the device and convert the arguments anew each time, for microseconds."""
        variant, blocks, threads = self._variant, geometry.blocks, self._variant.threads
        fields = [*geometry.bounds, *chain(*geometry.divisors, *geometry.strides)]
        sizes = np.array(fields, np.int64 if variant.long else np.int32).tobytes()
        pack = struct.Struct("".join("Q" if slot.dtype else "d" for slot in variant.slots) + f"{len(sizes)}s0Q").pack

        def launch(stream: int, *slots: Any) -> None:
            if not driver.ctxGetCurrent():  # this thread has not used CUDA yet
                driver.ctxSetCurrent(self._context)
            # The driver takes a list of pointers to the parameters. There is one: the Parameters struct.
            pointer = c_char_p(pack(*slots, sizes))
            driver.launchKernel(self._function.ptr, blocks, 1, 1, threads, 1, 1, 0, stream, addressof(pointer), 0)

        return launch

    def source(self) -> str:
        return source(self._variant)
