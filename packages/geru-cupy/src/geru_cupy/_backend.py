"""The `cupy` backend. Importing this does not import CuPy."""

import importlib.util
import os
import sys
import tempfile
from dataclasses import replace
from types import ModuleType

from geru.plugin import Config, install_command
from geru.toolkit import DeviceInfo, Kernel, KernelBackend, KernelSpec


def _import_cupy() -> ModuleType:
    """Importing CuPy makes its cache folder, and fails if the home cannot be written. geru keeps nothing there."""
    if "cupy" not in sys.modules and "CUPY_CACHE_DIR" not in os.environ:
        try:
            os.makedirs(os.path.expanduser("~/.cupy/kernel_cache"), exist_ok=True)
        except OSError:
            os.environ["CUPY_CACHE_DIR"] = tempfile.mkdtemp(prefix="cupy-")
    return importlib.import_module("cupy")


class CupyBackend(KernelBackend):
    api_version = 2
    priority = 30
    symbolic_sizes = True
    families = frozenset({"ger", "recurrent", "rank_k", "buffer"})
    promises = frozenset({"batch-invariance"})
    needs = "CuPy 14, and NVIDIA driver 525 or later for its CUDA 12 build, or 580 or later for CUDA 13"

    def unavailable(self) -> str | None:
        if importlib.util.find_spec("cupy"):
            return None
        if sys.platform == "darwin":
            return "CuPy does not exist for macOS"
        return f"CuPy is not installed: {install_command('cupy')}"

    def device_info(self, architecture: str, card: str) -> DeviceInfo:
        """Its products are all made by FMAs."""
        info = super().device_info(architecture, card)
        return replace(info, mma_types=frozenset())

    def supports(self, config: Config, architecture: str) -> bool:
        """A thread has just one run of neighbours in each row."""
        return super().supports(config, architecture) and not config.get("threefold")

    def toolchain(self) -> str:
        cupy = _import_cupy()
        return "cupy {} nvrtc {}.{}".format(cupy.__version__, *cupy.cuda.nvrtc.getVersion())

    def kernel(self, spec: KernelSpec, architecture: str) -> Kernel:
        _import_cupy()
        from geru_cupy._launch import CupyKernel

        return CupyKernel(spec, architecture, self.fingerprint())
