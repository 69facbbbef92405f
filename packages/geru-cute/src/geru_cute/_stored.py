"""Keeping compiled kernels on disk, which `cute.compile` does not. None of this needs a C compiler.

| DSL | What is stored | What loads it |
|---|---|---|
| 4.4 and later | An object file | The DSL, in milliseconds |
| 4.3, with a working `cc` | A shared library | The system, in milliseconds |
| 4.3, without | MLIR of the host code, with the kernel's binary in it | LLVM, which takes a tenth of a second |
"""

import ctypes
import functools
import logging
import os
import platform
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cutlass
import numpy as np
import tvm_ffi
from cutlass import cute

from geru.plugin import cached
from geru.toolkit import KernelSpec
from geru_cute._compile import compile_kernel
from geru_cute._kernel import occupancy_hint


def object_file(compiled: Any, folder: Path) -> Path:
    compiled.export_to_c(str(folder / "kernel.o"), function_name="run")
    return folder / "kernel.o"


def shared_library(compiled: Any, folder: Path) -> Path:
    command = ["cc", "-shared", "-o", folder / "kernel.so", object_file(compiled, folder)]
    subprocess.run(command, check=True, capture_output=True)  # type: ignore[arg-type]
    return folder / "kernel.so"


def mlir(compiled: Any, folder: Path) -> Path:
    (folder / "kernel.mlir").write_text(str(compiled.ir_module), "utf-8")
    return folder / "kernel.mlir"


def load_object_file(path: Path) -> Any:
    return cute.runtime.load_module(str(path), enable_tvm_ffi=True)["run"]


def load_shared_library(path: Path) -> Any:
    for library in cute.runtime.find_runtime_libraries(enable_tvm_ffi=True):
        ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
    return tvm_ffi.load_module(str(path))["run"]


def load_mlir(path: Path) -> Any:
    """What the DSL does with its own cache. These private names are used with 4.3 alone."""
    from cutlass._mlir import ir
    from cutlass._mlir.execution_engine import ExecutionEngine

    text, libraries = path.read_text("utf-8"), cute.runtime.find_runtime_libraries(enable_tvm_ffi=True)
    for library in libraries:  # a missing one raises here, where the engine would only print
        ctypes.CDLL(library)
    with ir.Context():
        engine = ExecutionEngine(ir.Module.parse(text), opt_level=2, shared_libs=libraries)
    (entry,) = re.findall(r"llvm\.func @(__tvm_ffi_cutlass\w+)", text)
    return tvm_ffi.Function.__from_mlir_packed_safe_call__(engine.raw_lookup(entry), keep_alive_object=engine)


def key_of(spec: KernelSpec, architecture: str, fingerprint: str) -> str:
    """All that the binary depends on. Its host code is compiled for the instructions of this very CPU."""
    settings = sorted(item for item in os.environ.items() if item[0].startswith("CUTE_DSL_"))
    compiler = getattr(cutlass, "CUDA_VERSION", None)  # later DSLs hold two, and pick one by the driver
    cpu = platform.machine(), np.show_config("dicts")["SIMD Extensions"]
    return f"cute {fingerprint} {compiler} {settings} {cpu} {architecture} {occupancy_hint(spec)} {spec!r}"


def stored_function(spec: KernelSpec, architecture: str, fingerprint: str) -> Any:
    """The function of `compile_kernel`, from disk if it is there."""
    compiled = functools.cache(lambda: compile_kernel(spec, architecture))

    def through(suffix: str, export: Callable[[Any, Path], Path], load: Callable[[Path], Any]) -> Any:
        with tempfile.TemporaryDirectory() as name:
            key, path = f"{suffix} {key_of(spec, architecture, fingerprint)}", Path(name, f"stored{suffix}")
            path.write_bytes(cached(key, lambda: export(compiled(), Path(name)).read_bytes()))
            return load(path)

    if hasattr(cutlass, "__version__"):  # 4.3 has none
        return through(".o", object_file, load_object_file)
    if shutil.which("cc"):
        try:
            return through(".so", shared_library, load_shared_library)
        except (subprocess.CalledProcessError, RuntimeError) as error:  # as when /tmp is mounted noexec
            logging.getLogger("geru").info("CuTe kernels are not kept as libraries: %s", error)
    return through(".mlir", mlir, load_mlir)
