"""Loading a compiled variant, and launching it."""

import ctypes
import struct
import sys
from itertools import chain
from typing import Any, Literal

import cupy
import numpy as np
from cupy.cuda import driver

from geru.plugin import Launch, cached
from geru.toolkit import Geometry, Kernel, Variant, overlaps_launches
from geru_cupy._compile import compile_variant, newest_known
from geru_cupy._source import source

# CuPy has no binding for the launch that takes attributes.
_launch_kernel = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1").cuLaunchKernelEx
#: CUlaunchConfig: the grid, the block, bytes of shared memory, the stream, the attributes and their number.
_config = struct.Struct("3I 3I I P P I 0P").pack
#: A CUlaunchAttribute that sets number 6, programmatic stream serialization, to 1.
_START_EARLY = (ctypes.c_int64 * 9)(6, 1)


class CupyKernel(Kernel):
    def __init__(self, variant: Variant, architecture: str, fingerprint: str) -> None:
        self._variant, self._architecture = variant, newest_known(architecture)
        output: Literal["cubin", "ptx"] = "cubin" if self._architecture == architecture else "ptx"
        key = f"cupy {fingerprint} {architecture} {variant!r}"
        module = cupy.cuda.Module()
        module.load(cached(key, lambda: compile_variant(variant, self._architecture, output)))
        self._function = module.get_function(variant.walk)
        self._context = driver.ctxGetCurrent()

    def bind(self, geometry: Geometry) -> Launch:
        """Calling the RawKernel would find the device and convert the arguments anew each time, for microseconds."""
        variant, blocks, threads = self._variant, geometry.blocks, self._variant.threads
        fields = [*geometry.bounds, *chain(*geometry.divisors, *geometry.strides)]
        sizes = np.array(fields, np.int64 if variant.long else np.int32).tobytes()
        pack = struct.Struct("".join("Q" if slot.dtype else "d" for slot in variant.slots) + f"{len(sizes)}s0Q").pack
        function = ctypes.c_void_p(self._function.ptr)
        attributes, count = ctypes.addressof(_START_EARLY), int(overlaps_launches(self._architecture))

        def launch(stream: int, *arguments: Any) -> None:
            if not driver.ctxGetCurrent():  # this thread has not used CUDA yet
                driver.ctxSetCurrent(self._context)
            config = _config(blocks, 1, 1, threads, 1, 1, 0, stream, attributes, count)
            # The driver takes a list of pointers to the parameters. There is one: the Parameters struct.
            parameters = ctypes.byref(ctypes.c_char_p(pack(*arguments, sizes)))
            if status := _launch_kernel(config, function, parameters, None):
                raise driver.CUDADriverError(status)

        return launch

    def source(self) -> str:
        return source(self._variant, self._architecture)
