"""The `cute` backend. Importing this does not import the DSL."""

import importlib.metadata
import importlib.util
import sys

from geru.toolkit import Kernel, KernelBackend, KernelSpec


class CuteBackend(KernelBackend):
    api_version = 2
    priority = 40
    symbolic_sizes = True
    families = frozenset({"ger", "recurrent", "rank_k", "chunk", "buffer"})
    promises = frozenset({"batch-invariance"})
    needs = "CuTe DSL 4.3.5 to 4.9, and NVIDIA driver 580 or later, or driver 575 with a torch built for CUDA 12"

    def __init__(self) -> None:
        super().__init__()
        self._driver_error = ""

    def unavailable(self) -> str | None:
        if importlib.util.find_spec("cutlass") and importlib.util.find_spec("tvm_ffi"):
            return None
        if sys.platform == "darwin":
            return "the CuTe DSL does not exist for macOS"
        return "the CuTe DSL is not installed: pip install nvidia-cutlass-dsl apache-tvm-ffi"

    def toolchain(self) -> str:
        names = ("nvidia-cutlass-dsl", "apache-tvm-ffi")
        return " ".join(f"{name} {importlib.metadata.version(name)}" for name in names)

    def kernel(self, spec: KernelSpec, architecture: str) -> Kernel:
        from geru_cute._launch import CuteKernel

        if self._driver_error:  # or each new kernel would be compiled in vain
            raise RuntimeError(self._driver_error)
        try:
            return CuteKernel(spec, architecture, self.fingerprint())
        except RuntimeError as error:
            if "InsufficientDriver" in str(error):
                self._driver_error = str(error)
            raise
