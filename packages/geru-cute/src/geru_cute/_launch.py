"""Keeping a compiled variant on disk, which `cute.compile` does not, and launching it through tvm-ffi."""

import ctypes
import functools
import logging
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path

import tvm_ffi
from cutlass import cute

from geru.plugin import Launch, cached
from geru.toolkit import Geometry, Kernel, Variant
from geru_cute._compile import compile_variant, ptx
from geru_cute._walk import unknown_strides


@functools.cache
def _load_runtime() -> None:
    for library in cute.runtime.find_runtime_libraries(enable_tvm_ffi=True):
        ctypes.CDLL(library, ctypes.RTLD_GLOBAL)


def shared_library(variant: Variant, architecture: str) -> bytes:
    linker = shutil.which("cc") or shutil.which("gcc")
    if linker is None:
        raise FileNotFoundError("there is no cc or gcc to link them")
    with tempfile.TemporaryDirectory() as folder:
        compile_variant(variant, architecture).export_to_c(f"{folder}/kernel.o", function_name="run")
        subprocess.run([linker, "-shared", "-o", "kernel.so", "kernel.o"], cwd=folder, check=True, capture_output=True)
        return Path(folder, "kernel.so").read_bytes()


class CuteKernel(Kernel):
    def __init__(self, variant: Variant, architecture: str, fingerprint: str) -> None:
        self._variant, self._architecture = variant, architecture
        key = f"cute {fingerprint} {architecture} {platform.machine()} {variant!r}"
        try:
            code = cached(key, lambda: shared_library(variant, architecture))
            _load_runtime()
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "kernel.so").write_bytes(code)
                self._module = tvm_ffi.load_module(f"{folder}/kernel.so")
            self._function = self._module["run"]
        except (OSError, subprocess.CalledProcessError, RuntimeError) as error:
            logging.getLogger("geru").info("CuTe kernels cannot be kept on disk: %s", error)
            self._function = compile_variant(variant, architecture)

    def bind(self, geometry: Geometry) -> Launch:
        strides = tuple(geometry.strides[k][axis] for k, axis in unknown_strides(self._variant))
        sizes = tvm_ffi.convert((geometry.blocks, geometry.bounds, geometry.divisors, strides))
        return functools.partial(self._function, sizes)

    def source(self) -> str:
        return ptx(self._variant, self._architecture)
