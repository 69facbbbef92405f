"""Loading a compiled kernel, and launching it."""

import ctypes
import struct
import sys
from ctypes import byref, c_char_p, c_void_p
from itertools import chain
from typing import Any, Literal

import cupy
from cupy.cuda import driver

from geru.plugin import Launch, cached, computed, perform
from geru.toolkit import Kernel, KernelSpec, LaunchArgs, supports_pdl
from geru_cupy._compile import compile_kernel, newest_known
from geru_cupy._source import source

# CuPy has no binding for the launch that takes attributes. It gets no `argtypes`, as those only slow a call down.
_launch_kernel = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1").cuLaunchKernelEx
#: CUlaunchConfig: the grid's x, then `_DIMENSIONS`, the stream, and `_ATTRIBUTES`. Each argument of `pack` costs every
#: call some time, so the fields that never change are packed beforehand.
_pack_config = struct.Struct("I 24s P 16s").pack
#: The grid's y and z, the block's x, y and z, and the bytes of dynamic shared memory.
_DIMENSIONS = struct.Struct("2I 3I I")
#: The address of the attributes, and their number.
_ATTRIBUTES = struct.Struct("P I 0P")
#: A CUlaunchAttribute that sets number 6, programmatic stream serialization, to 1.
_START_EARLY = (ctypes.c_int64 * 9)(6, 1)


class CupyKernel(Kernel):
    def __init__(self, spec: KernelSpec, architecture: str, fingerprint: str) -> None:
        self._spec, self._architecture = spec, newest_known(architecture)
        output: Literal["cubin", "ptx"] = "cubin" if self._architecture == architecture else "ptx"
        key = f"cupy {fingerprint} {architecture} {spec!r}"
        module = cupy.cuda.Module()
        module.load(cached(key, lambda: compile_kernel(spec, self._architecture, output)))
        self._function = module.get_function(spec.family)  # it keeps the module loaded
        self._handle = c_void_p.from_param(self._function.ptr)  # ctypes would convert a c_void_p on every call
        self._context = driver.ctxGetCurrent()

    def bind(self, args: LaunchArgs) -> Launch:
        """Calling a RawKernel would find the device and convert the arguments anew each time, for microseconds."""
        spec, fields = self._spec, [*args.bounds, *chain(*args.divisors, *args.strides)]
        # The kernel's Parameters struct has 8 bytes for each operand, and then the sizes. If those are all constants,
        # they are packed here once, and not on each call.
        layout = struct.Struct(f"{len(fields)}{'q' if spec.int64_indexing else 'i'}")
        sizes = computed(layout.pack, *fields)
        operand_formats = "".join("Q" if tensor.dtype else "d" for tensor in spec.tensors)
        pack_parameters = struct.Struct(f"{operand_formats} {layout.size}s 0Q").pack
        dimensions = _DIMENSIONS.pack(1, 1, spec.threads, 1, 1, 0)
        attributes = _ATTRIBUTES.pack(ctypes.addressof(_START_EARLY), supports_pdl(self._architecture))

        def launch(stream: int, *operands: Any) -> None:
            config = computed(_pack_config, args.blocks, dimensions, stream, attributes)
            perform(self._launch, config, computed(pack_parameters, *operands, sizes))

        return launch

    def _launch(self, config: bytes, parameters: bytes) -> None:
        # The driver takes a list of pointers to the parameters. There is one: the Parameters struct.
        if status := _launch_kernel(config, self._handle, byref(c_char_p(parameters)), None):
            # A thread that has not used CUDA yet has no context. Asking only after a failure spares every other call.
            if driver.ctxGetCurrent():
                raise driver.CUDADriverError(status)
            driver.ctxSetCurrent(self._context)
            if status := _launch_kernel(config, self._handle, byref(c_char_p(parameters)), None):
                raise driver.CUDADriverError(status)

    def source(self) -> str:
        return source(self._spec, self._architecture)
