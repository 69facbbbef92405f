"""Cutting an update into blocks of bounded size."""

import itertools
from collections.abc import Iterator

from geru._problem import Operand, Problem

Index = tuple[slice, ...]


def blocks(problem: Problem, limit: int) -> Iterator[tuple[Index, Index, Index, Index, Index]]:
    """Indices for `(a and out, x, y, alpha, beta)` that cover the update, `limit` elements at most at a time.

    The finest axes of `out` stay whole, so each block is as contiguous as it can be. An operand keeps its
    rank when indexed, and still broadcasts against the block. The index for a number is empty.
    """
    shape, strides = problem.out.shape, problem.out.strides
    if 0 in shape:
        return
    steps = list(shape)
    for axis in sorted(range(len(shape)), key=lambda axis: abs(strides[axis])):
        steps[axis] = min(shape[axis], limit)
        limit //= steps[axis]

    def part(operand: Operand | None, index: Index) -> Index:
        sizes = operand.shape if operand else ()
        own = index[len(index) - len(sizes) :]
        return tuple(cut if size > 1 else slice(None) for cut, size in zip(own, sizes, strict=True))

    cuts = ([slice(k, k + step) for k in range(0, n, step)] for n, step in zip(shape, steps, strict=True))
    for index in itertools.product(*cuts):
        batch, rows, columns = index[:-2], index[-2], index[-1]
        x, y = part(problem.x, (*batch, rows)), part(problem.y, (*batch, columns))
        yield index, x, y, part(problem.alpha, batch), part(problem.beta, batch)
