"""The `cupy` backend. Importing this does not import CuPy."""

import importlib.util

from geru.toolkit import Kernel, KernelBackend, Variant


class CupyBackend(KernelBackend):
    api_version = 1
    priority = 30

    def unavailable(self) -> str | None:
        if importlib.util.find_spec("cupy"):
            return None
        return (
            "CuPy is not installed: pip install 'geru-cupy[cu12]' (cupy-cuda12x) or 'geru-cupy[cu13]' "
            "(cupy-cuda13x), after the CUDA version that nvidia-smi shows"
        )

    def toolchain(self) -> str:
        import cupy

        return "cupy {} nvrtc {}.{}".format(cupy.__version__, *cupy.cuda.nvrtc.getVersion())

    def kernel(self, variant: Variant, architecture: str) -> Kernel:
        from geru_cupy._launch import CupyKernel

        return CupyKernel(variant, architecture)
