"""The `triton` backend. Importing this does not import Triton."""

import importlib.util
import os
import sys
from collections.abc import Sequence
from dataclasses import replace

import geru
from geru.plugin import Config, Problem
from geru.toolkit import Kernel, KernelBackend, Target, Variant


class TritonBackend(KernelBackend):
    api_version = 2
    priority = 20
    devices = frozenset({"cuda", "hip"})
    walks = frozenset({"tiles", "flat", "lines", "product", "tokens", "windows"})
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

    def describe_target(self, architecture: str, card: str) -> Target:
        """Only on Hopper can `tl.dot` have four warps work as one, or give float64 to tensor cores.

        In a window, a second warp would make Triton pass each token's sums through shared memory.
        """
        target = super().describe_target(architecture, card)
        target = replace(target, stacks=True, window_warps=int(not architecture.startswith("gfx")))
        if architecture == "sm_90":
            return replace(target, tensor_rows=64)
        return replace(target, tensor_types=target.tensor_types - {"float64"})

    def configs(self, problem: Problem) -> Sequence[Config]:
        if self._interpreted and any(o and o.dtype.startswith(("bfloat16", "float8")) for o in problem.operands):
            raise geru.Unsupported("Triton's interpreter rounds bfloat16 and float8 wrongly")
        return super().configs(problem)

    def kernel(self, variant: Variant, architecture: str) -> Kernel:
        from geru_triton._launch import CompiledKernel, InterpretedKernel

        return (
            InterpretedKernel(variant)
            if self._interpreted
            else CompiledKernel(variant, architecture, self.fingerprint())
        )
