"""The `numpy` backend: in place, a block at a time."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from geru.layout import blocks
from geru.plugin import Backend, Compiled, Config, Problem


def update_block(a: Any, x: Any, y: Any, alpha: Any, beta: Any, out: Any) -> None:
    """All but `a` and `out` have the arithmetic type, and broadcast against them."""
    # Laid out like the target, or NumPy would walk one of the two against the grain.
    term = np.multiply(alpha * x, y, out=np.empty_like(out, x.dtype))
    if (alpha == 0).any():
        # Adding a negative zero changes nothing, not even the sign of a zero.
        np.copyto(term, -np.zeros((), term.dtype), where=alpha == 0)
    old = a.astype(term.dtype, copy=False)
    if (beta != 1).any():
        old = np.where(beta == 0, 0, np.where(beta == 1, old, beta * old))
    np.add(old, term, out=out, casting="unsafe")


class NumpyBackend(Backend):
    api_version = 1
    priority = 10
    libraries = frozenset({"numpy"})
    features = frozenset({"batches", "out", "array-scalars", "mixed-types"})

    def configs(self, problem: Problem) -> Sequence[Config]:
        # A block and its temporaries should stay in the core's own cache.
        return [{"block": elements} for elements in (1 << 16, 1 << 14, 1 << 17)]

    def compile(self, problem: Problem, config: Config) -> Compiled:
        def wide(array: NDArray[Any], index: Any) -> NDArray[Any]:
            return np.asarray(array[index]).astype(problem.arithmetic, copy=False)

        def launch(stream: int, *operands: Any) -> None:
            a, x, y, alpha, beta, out = map(np.asarray, operands)
            with np.errstate(all="ignore"):
                for at, at_x, at_y, at_alpha, at_beta in blocks(problem, int(config["block"])):
                    row = wide(y, at_y)[..., None, :]
                    update_block(
                        a[at],
                        wide(x, at_x)[..., :, None],
                        row.conj() if problem.conjugate else row,
                        wide(alpha, at_alpha)[..., None, None],
                        wide(beta, at_beta)[..., None, None],
                        out[at],
                    )

        return Compiled(launch, lambda: inspect.getsource(update_block))

    def fingerprint(self) -> str:
        return f"numpy {np.__version__}"
