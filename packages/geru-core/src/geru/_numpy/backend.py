"""The `numpy` backend: in place, a block at a time."""

import contextlib
import functools
import importlib
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from geru._numpy import primitives
from geru.plugin import Backend, Compiled, Config, Problem, perform, uninterrupted
from geru.toolkit import blocks, check_memory, is_matmul_faster, sweeper

#: NumPy copies a broadcast operand through its buffer, unless the rows are longer than that.
_BUFFER_LENGTH = 512
#: The elements in a block, best guess first. A block and its temporaries should stay in the core's own cache.
_LIMITS = (1 << 17, 1 << 14, 1 << 16)
#: BLAS packs both factors anew for each block, and shares a block among its threads, so a product's are larger.
_PRODUCT_LIMITS = (1 << 19, 1 << 17, 1 << 20)
#: A state of this size and one temporary like it fit in the cache that the cores share. Blocks would then save less
#: than Python takes to cut them.
_UNCUT_BYTES = 4 << 20


class NumpyBackend(Backend):
    api_version = 1
    priority = 10
    is_atomic = True
    symbolic_sizes = True
    libraries = frozenset({"numpy"})
    features = frozenset(
        {"batches", "out", "array-scalars", "mixed-types", "epilogue", "step", "programs"}
        | {"lazy-operands", "skip-and-gate", "store", "full-decay", "rank-k", "scan", "deferred"}
    )

    def goes_first(self, problem: Problem) -> bool:
        return is_matmul_faster(problem)

    def configs(self, problem: Problem) -> Sequence[Config]:
        uncut = [_UNCUT_BYTES // problem.a.itemsize] if _is_better_uncut(problem) else []
        limits = _PRODUCT_LIMITS if problem.recipe.startswith("rank_k") else _LIMITS
        return [{"block": elements} for elements in (*uncut, *limits)]

    def compile(self, problem: Problem, config: Config) -> Compiled:
        limit = int(config["block"])
        is_plain = problem.recipe in ("geru", "gerc", "rank_k", "rank_kc") and "array-scalars" not in problem.features
        work = _by_numbers(problem, limit) if is_plain else sweeper(problem, limit, _table(problem))

        @np.errstate(all="ignore")
        def launch(stream: int, *operands: Any) -> None:
            if operands[0].size > min(limit, _LIMITS[0]):
                np.setbufsize(_BUFFER_LENGTH)  # until `errstate` ends
            # A subclass, such as np.matrix, may give the operators another meaning.
            work(*[np.asarray(value) if isinstance(value, np.ndarray) else value for value in operands])

        source = functools.partial(inspect.getsource, _by_numbers if is_plain else primitives)
        return Compiled(functools.partial(perform, launch), source)  # the launch reads the sizes off its arrays

    def fingerprint(self) -> str:
        return f"numpy {np.__version__}"


def _table(problem: Problem) -> dict[str, Callable[..., Any]]:
    """NumPy has no `erf`. That of SciPy, if it is installed, is many times as fast as Python's."""
    table = primitives.table(problem.arithmetic)
    if "gelu" in problem.recipe.split():
        with contextlib.suppress(ImportError):
            return table | {"erf": importlib.import_module("scipy.special").erf}
    return table


def _is_better_uncut(problem: Problem) -> bool:
    """Whether it is a step on a middling state, which works in that state and so makes just one large temporary.

    With several, malloc would give their memory back to the system after each call, and mapping it again is slow.
    """
    words = problem.recipe.split()
    if words[0] != "step" or "index" in words or problem.features & {"store", "full-decay"}:
        return False
    is_middling = _LIMITS[0] < math.prod(problem.shape) <= _UNCUT_BYTES // problem.a.itemsize
    return is_middling and problem.a.dtype == problem.arithmetic


def _by_numbers(problem: Problem, limit: int) -> Callable[..., None]:
    """The plain update of any rank with both scalars on the host, where the sum can go straight into the matrix."""
    load, conjugates = primitives.table(problem.arithmetic)["load"], problem.conjugate
    has_factors = "rank-k" in problem.features

    def block(a: Any, x: Any, y: Any, alpha: complex, beta: complex, out: Any) -> None:
        old, factor = a if beta == 1 else primitives.scaled(load(beta), load(a)), load(alpha)
        if factor == 0 or x.size == 0:
            return np.copyto(out, old, casting="unsafe")
        x, y = load(x), load(y.conj() if conjugates else y)
        term = primitives.matmul(factor, x, y, out) if has_factors else primitives.outer(factor * x, y, out)
        np.add(load(old), term, out=out, casting="unsafe")

    @uninterrupted
    def in_blocks(*operands: Any) -> None:
        check_memory(problem, operands, limit)
        for parts in blocks(problem.recipe, operands, operands[-1].strides, limit):
            block(*parts)

    def work(a: Any, x: Any, y: Any, alpha: complex, beta: complex, out: Any) -> None:
        if not has_factors and a.size <= limit:
            return block(a, x[..., None], y[..., None, :], alpha, beta, out)
        if a.size + x.size + y.size <= limit:
            return block(a, x, y, alpha, beta, out)
        in_blocks(a, x, y, alpha, beta, out)

    return work
