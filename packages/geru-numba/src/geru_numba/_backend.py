"""The `numba` backend. Importing this imports neither Numba nor llvmlite."""

import importlib.util
from collections.abc import Sequence

from geru import Unsupported
from geru.plugin import Backend, Compiled, Config, Problem


class NumbaBackend(Backend):
    api_version = 1
    priority = 15
    devices = frozenset({"cpu"})
    takes = "addresses"
    features = frozenset(
        {"batches", "out", "array-scalars", "mixed-types", "lazy-bits", "epilogue", "step", "programs"}
        | {"lazy-operands", "skip-and-gate", "store", "full-decay", "rank-k", "scan"}
    )
    promises = frozenset({"batch-invariance"})
    needs = "Numba 0.62 to 0.68"

    def unavailable(self) -> str | None:
        return None if importlib.util.find_spec("numba") else "Numba is not installed: pip install numba"

    def configs(self, problem: Problem) -> Sequence[Config]:
        """How many bytes of the matrix a block has, which a core's own cache should hold."""
        from geru_numba._machine import has_fma

        if not has_fma():
            raise Unsupported("the processor has no fused multiply and add")
        return [{"block": size} for size in (1 << 17, 1 << 15, 1 << 19)]

    def compile(self, problem: Problem, config: Config) -> Compiled:
        from geru_numba._launch import compiled

        return compiled(problem, int(config["block"]))

    def fingerprint(self) -> str:
        from geru_numba._machine import fingerprint

        return fingerprint()
