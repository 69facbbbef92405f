"""Running any call with array operations, in blocks of bounded size."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from geru._base.positions import OUT, A, X, Y
from geru._base.types import name_of
from geru._math.lowering import Stored
from geru._math.tape import Formula
from geru._ops.recipe import lower, parse, stored

Cuts = tuple[slice, ...]
Table = Mapping[str, Callable[..., Any]]

_NEW_AXES: dict[str, Any] = {
    "matrix": ...,
    "rows": (..., None),
    "columns": (..., None, slice(None)),
    "batch": (..., None, None),
    "row factor": ...,
    "column factor": ...,
}
#: A block of a product is at most this long on any axis, so that it uses each element of a factor many times.
_PRODUCT_EDGE = 1024


def _is_array(value: Any) -> bool:
    return not isinstance(value, float | complex | int)


class _Blocks:
    """Views of the operands that broadcast against each other, for one block at a time."""

    def __init__(self, recipe: str, operands: Sequence[Any], strides: Sequence[int], limit: int | None) -> None:
        parsed, rank = parse(recipe), len(operands[A].shape)
        self.index, self._has_factors = parsed.index, parsed.has_factors
        self.shape = parsed.shape_of(operands[A].shape, None if self.index is None else operands[self.index].shape)
        new_axes = _NEW_AXES | {"index": (..., *[None] * (rank - 1))}
        self._lined_up = [
            value[new_axes[role.spans]] if _is_array(value) else value
            for role, value in zip(parsed.roles, operands, strict=True)
        ]
        self._cuts = [[slice(None)]] * rank
        # One block runs even if it is empty, so that autograd links the outputs to the inputs.
        self._has_work = limit is None or 0 not in self.shape[:-1]
        if limit is not None:
            # The finest axes stay whole, so each block is as contiguous as it can be.
            for axis in sorted(range(rank), key=lambda axis: abs(strides[axis])):
                is_capped = parsed.has_factors and axis >= rank - 2
                step = max(1, min(self.shape[axis], limit, _PRODUCT_EDGE if is_capped else limit))
                self._cuts[axis] = [slice(k, k + step) for k in range(0, max(1, self.shape[axis]), step)]
                limit //= step

    def bands(self) -> Iterator[list[Cuts]]:
        """The blocks, grouped so that each group holds whole rows."""
        if self._has_work:
            for rows in itertools.product(*self._cuts[:-1]):
                yield [(*rows, columns) for columns in self._cuts[-1]]

    def view(self, position: int, cuts: Cuts) -> Any:
        value = self._lined_up[position]
        if not _is_array(value) or value.ndim == 0:
            return value
        if self.index is not None and position in (A, OUT):
            cuts = (slice(None), *cuts[1:])  # the block's slots may be anywhere in the pool
        if self._has_factors and position in (X, Y):
            cuts = (*cuts[:-2], cuts[-2 if position == X else -1], slice(None))
        own = zip(cuts[len(cuts) - value.ndim :], value.shape, strict=True)
        return value[tuple(slice(None) if size == 1 else cut for cut, size in own)]


def blocks(recipe: str, operands: Sequence[Any], strides: Sequence[int], limit: int) -> Iterator[list[Any]]:
    """For each block of at most `limit` elements, a view of every operand that broadcasts to it.

    `operands` are those of a launch, and `strides` those of its `out`.
    """
    cut_up = _Blocks(recipe, operands, strides, limit)
    for cuts in itertools.chain.from_iterable(cut_up.bands()):
        yield [cut_up.view(position, cuts) for position in range(len(operands))]


def sweep(recipe: str, operands: Sequence[Any], strides: Sequence[int], limit: int | None, table: Table) -> None:
    """Do a launch's work in such blocks, or in one if `limit` is None.

    `table` has the primitives, with "conj" among them, and these:
        "load"(value): an array or a number as an array of the arithmetic type.
        "store"(target, value): cast and assign.
        "row_sum", "row_max", "row_min"(terms): reduce the last axis to length 1, propagating NaN.
        "gather"(pool, slots, valid), "scatter"(pool, slots, valid, value): read and write by an index.
        "product"(x, y): `x @ y.mT`, for a backend that takes rank k.
    """
    parsed = parse(recipe)
    described = (
        stored(p, name_of(v.dtype), v.shape) if _is_array(v) else Stored(None)
        for p, v in zip(parsed.parameters, operands, strict=True)
    )
    program = lower(recipe, tuple(described), frozenset(table))
    cut_up = _Blocks(recipe, operands, strides, limit)

    def slots(position: int, cuts: Cuts) -> tuple[Any, Any]:
        """Those that a vector names for this block, and which of them are in the pool."""
        named = cut_up.view(position, cuts)
        return named.reshape(-1), (named >= 0) & (named < operands[A].shape[0])

    def evaluate(formula: Formula, cuts: Cuts, norms: list[Any], totals: list[Any]) -> list[Any]:
        def read(position: int, part: int) -> Any:
            value = cut_up.shape[-1] if position == len(operands) else cut_up.view(position, cuts)
            if position == A and parsed.index is not None:
                value = table["gather"](value, *slots(parsed.index, cuts))
            return table["load"](value)

        return formula.evaluate({**table, "input": read, "norm": norms.__getitem__, "total": totals.__getitem__})

    def accumulate(totals: list[Any], factors: list[Any], reductions: Sequence[str]) -> list[Any]:
        terms = map(table["mul"], factors[::2], factors[1::2])
        parts = [table[f"row_{op}"](term) for op, term in zip(reductions, terms, strict=True)]
        if not totals:
            return parts
        return [table["add" if op == "sum" else op](*pair) for op, *pair in zip(reductions, totals, parts, strict=True)]

    def product(cuts: Cuts) -> Any:
        x, y = (table["load"](cut_up.view(position, cuts)) for position in (X, Y))
        return table["product"](x, table["conj"](y) if parsed.operation.conjugates else y)

    def write_matrix(cuts: Cuts, value: Any) -> None:
        if parsed.index is None:
            table["store"](cut_up.view(OUT, cuts), value)
        else:
            (_, was_read), (targets, is_in_pool) = slots(parsed.index, cuts), slots(parsed.slots[-1], cuts)
            table["scatter"](cut_up.view(OUT, cuts), targets, was_read & is_in_pool, value)

    for band in cut_up.bands():
        norms: list[Any] = []
        probed: list[Any] = []
        totals: list[Any] = []
        for cuts in band if program.norms.results else ():
            norms = accumulate(norms, evaluate(program.norms, cuts, [], []), program.norm_reductions)
        for cuts in band if program.probe.results else ():
            probed = accumulate(probed, evaluate(program.probe, cuts, norms, []), program.probe_reductions)
        for cuts in band:
            results = evaluate(program.main, cuts, norms, [product(cuts)] if parsed.has_factors else probed)
            totals = accumulate(totals, results[parsed.writes_matrix :], program.reductions)
            if parsed.writes_matrix:
                write_matrix(cuts, results[0])
        for position, value in zip(parsed.row_outputs, evaluate(program.finish, band[0], [], totals), strict=True):
            if parsed.index is not None:
                value = table["where"](slots(parsed.index, band[0])[1], value, table["const"](0.0))
            table["store"](cut_up.view(position, band[0]), value)
