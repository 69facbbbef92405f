"""The `triton` backend. Importing this does not import Triton."""

import importlib.util
import os
from collections.abc import Sequence

import geru
from geru.plugin import Config, Problem
from geru.toolkit import Kernel, KernelBackend, Variant


class TritonBackend(KernelBackend):
    api_version = 1
    priority = 20
    devices = frozenset({"cuda", "hip"})

    def __init__(self) -> None:
        super().__init__()
        self._interpreted = os.environ.get("TRITON_INTERPRET") == "1"
        if self._interpreted:
            # The interpreter is for checking kernels: too slow to be chosen unless it is named.
            self.devices, self.priority = frozenset({"cpu"}), -1

    def unavailable(self) -> str | None:
        return None if importlib.util.find_spec("triton") else "Triton is not installed: pip install triton"

    def toolchain(self) -> str:
        import triton

        return f"triton {triton.__version__}"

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
