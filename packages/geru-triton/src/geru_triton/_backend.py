"""The `triton` backend. Importing this does not import Triton."""

import importlib.util
import os
import sys
from collections.abc import Sequence
from dataclasses import replace

import geru
from geru.plugin import Config, Problem
from geru.toolkit import DeviceInfo, Kernel, KernelBackend, KernelSpec


class TritonBackend(KernelBackend):
    api_version = 2
    priority = 20
    devices = frozenset({"cuda", "hip"})
    symbolic_sizes = True
    families = frozenset({"ger", "recurrent", "rank_k", "buffer"})
    promises = frozenset({"batch-invariance"})
    needs = "Triton 3.6 to 3.9, and a C compiler and Python's headers, with which Triton builds its launchers"

    def __init__(self) -> None:
        super().__init__()
        self._interpreted = os.environ.get("TRITON_INTERPRET") == "1"
        if self._interpreted:
            # The interpreter is for checking kernels: too slow to be chosen unless it is named.
            self.devices, self.priority = frozenset({"cpu"}), -1

    def unavailable(self) -> str | None:
        if importlib.util.find_spec("triton"):
            return None
        if sys.platform != "linux":
            return "Triton is not installed, and its makers publish it for Linux alone"
        return "Triton is not installed. It comes with torch's CUDA and ROCm builds; beside another, pip install triton"

    def toolchain(self) -> str:
        import triton

        return f"triton {triton.__version__}"

    def device_info(self, architecture: str, card: str) -> DeviceInfo:
        """Only on Hopper can `tl.dot` have four warps work as one, or give float64 to tensor cores."""
        info = replace(super().device_info(architecture, card), max_scalars=4)
        if architecture == "sm_90":
            return replace(info, mma_rows=64)
        return replace(info, mma_types=info.mma_types - {"float64"})

    def supports(self, config: Config, architecture: str) -> bool:
        """Triton's tiles are powers of two, so they cannot be cut to the length of a row."""
        return super().supports(config, architecture) and not config.get("static_n")

    def configs(self, problem: Problem) -> Sequence[Config]:
        if self._interpreted and any(o and o.dtype.startswith(("bfloat16", "float8")) for o in problem.operands):
            raise geru.Unsupported("Triton's interpreter rounds bfloat16 and float8 wrongly")
        configs, (down, along) = super().configs(problem), problem.a.strides[-2:]
        # In a scan, it is the reduce-scatter that makes 16 rows for each thread pay, and that needs rows of one warp.
        configs = [own for own in configs if own.get("rows_per_thread") != 16 or problem.shape[-1] == 128]
        # A column-major scan waits at many barriers, and so does best with few warps.
        is_scan = "scan" in problem.features or {"step", "deferred"} <= problem.features
        if is_scan and 0 < abs(down) < abs(along):
            configs.sort(key=lambda own: own["threads"])
        return configs

    def kernel(self, spec: KernelSpec, architecture: str) -> Kernel:
        from geru_triton._launch import CompiledKernel, InterpretedKernel

        return InterpretedKernel(spec) if self._interpreted else CompiledKernel(spec, architecture, self.fingerprint())
