"""The `numpy` backend: in place, a block at a time."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np

from geru._numpy import primitives
from geru.plugin import Backend, Compiled, Config, Problem
from geru.toolkit import sweep


class NumpyBackend(Backend):
    api_version = 1
    priority = 10
    libraries = frozenset({"numpy"})
    features = frozenset(
        {"batches", "out", "array-scalars", "mixed-types", "epilogue", "step", "programs"}
        | {"lazy-operands", "skip-and-gate", "store", "full-decay", "rank-k"}
    )

    def configs(self, problem: Problem) -> Sequence[Config]:
        # A block and its temporaries should stay in the core's own cache.
        return [{"block": elements} for elements in (1 << 16, 1 << 14, 1 << 17)]

    def compile(self, problem: Problem, config: Config) -> Compiled:
        table = primitives.table(problem.arithmetic)

        def launch(stream: int, *operands: Any) -> None:
            plain = [np.asarray(value) if isinstance(value, np.ndarray) else value for value in operands]
            with np.errstate(all="ignore"):
                sweep(problem.recipe, plain, problem.out.strides, int(config["block"]), table)

        # The launch reads the sizes off its arrays, and no config depends on them.
        return Compiled(launch, lambda: inspect.getsource(primitives), resize=lambda *sizes: (launch, 0))

    def fingerprint(self) -> str:
        return f"numpy {np.__version__}"
