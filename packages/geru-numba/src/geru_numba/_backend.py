"""The `numba` backend. Importing this imports neither Numba nor llvmlite."""

import importlib.util
from collections.abc import Sequence

from geru.plugin import Backend, Compiled, Config, Problem, uninterrupted


class NumbaBackend(Backend):
    """Ctrl-C waits for its methods, as Numba and llvmlite do not recover from half an import or half a compilation."""

    api_version = 1
    priority = 15
    devices = frozenset({"cpu"})
    takes = "addresses"
    symbolic_sizes = True
    features = frozenset(
        {"batches", "out", "array-scalars", "mixed-types", "lazy-bits", "epilogue", "step", "programs"}
        | {"lazy-operands", "skip-and-gate", "store", "full-decay", "rank-k", "scan", "deferred"}
    )
    promises = frozenset({"batch-invariance"})
    needs = "Numba 0.62 to 0.68"

    def unavailable(self) -> str | None:
        return None if importlib.util.find_spec("numba") else "Numba is not installed: pip install numba"

    @uninterrupted
    def configs(self, problem: Problem) -> Sequence[Config]:
        """How many bytes of the matrix a block has, which a core's own cache should hold."""
        from geru_numba._machine import check_processor

        check_processor()
        if _is_on_a_buffer(problem):
            return [{}]
        return [{"block": size} for size in (1 << 17, 1 << 15, 1 << 19)]

    @uninterrupted
    def compile(self, problem: Problem, config: Config) -> Compiled:
        from geru_numba import _buffer, _launch

        return (
            _buffer.compiled(problem) if _is_on_a_buffer(problem) else _launch.compiled(problem, int(config["block"]))
        )

    @uninterrupted
    def fingerprint(self) -> str:
        from geru_numba._machine import fingerprint

        return fingerprint()


def _is_on_a_buffer(problem: Problem) -> bool:
    """Whether it is an append, a settle, a read or an accept. A fold runs as `rank_k` does, and a step as a scan."""
    return "deferred" in problem.features and problem.features.isdisjoint({"rank-k", "step"})
