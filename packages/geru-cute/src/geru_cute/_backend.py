"""The `cute` backend. Importing this does not import the DSL."""

import importlib.metadata
import importlib.util

from geru.toolkit import Kernel, KernelBackend, Variant


class CuteBackend(KernelBackend):
    api_version = 1
    priority = 40

    def unavailable(self) -> str | None:
        if importlib.util.find_spec("cutlass") and importlib.util.find_spec("tvm_ffi"):
            return None
        return "the CuTe DSL is not installed: pip install nvidia-cutlass-dsl apache-tvm-ffi"

    def toolchain(self) -> str:
        names = ("nvidia-cutlass-dsl", "apache-tvm-ffi")
        return " ".join(f"{name} {importlib.metadata.version(name)}" for name in names)

    def kernel(self, variant: Variant, architecture: str) -> Kernel:
        from geru_cute._launch import CuteKernel

        return CuteKernel(variant, architecture, self.fingerprint())
