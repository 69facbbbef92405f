"""The `torch` backend: torch operations alone, on any device. Importing this does not import torch."""

import importlib.metadata
import importlib.util
from collections.abc import Sequence

from geru.plugin import Backend, Compiled, Config, Problem


class TorchBackend(Backend):
    api_version = 1
    priority = 10
    symbolic_sizes = True
    libraries = frozenset({"torch"})
    features = frozenset(
        {"batches", "out", "array-scalars", "mixed-types", "lazy-bits", "autograd", "epilogue", "step", "programs"}
        | {"lazy-operands", "skip-and-gate", "store", "full-decay", "rank-k", "scan", "deferred"}
    )

    needs = "torch 2.11 to 2.16"

    def unavailable(self) -> str | None:
        return None if importlib.util.find_spec("torch") else "torch is not installed: pip install torch"

    def configs(self, problem: Problem) -> Sequence[Config]:
        # On a CPU a block should stay in the cores' shared cache. Elsewhere a block must outlast its launches.
        return [{"block": 1 << 20 if problem.device.kind == "cpu" else 1 << 24}]

    def compile(self, problem: Problem, config: Config) -> Compiled:
        from geru_torch._operations import compiled

        return compiled(problem, int(config["block"]))

    def fingerprint(self) -> str:
        return f"torch {importlib.metadata.version('torch')}"
