"""An update as a box of indices, in the order of the target's memory.

Row-major, column-major, reversed and permuted arrays all come out alike, so no kernel knows about them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from geru._problem import Operand, Problem

A, X, Y, ALPHA, BETA, OUT = range(6)

#: No operand of a piece reaches this many elements, so kernels index with 32 bits, complex parts included.
REACH_LIMIT = 1 << 30


class Axis(NamedTuple):
    size: int
    #: One for each operand, in launch order; 0 where the operand is broadcast or a number.
    strides: tuple[int, ...]


UNIT = Axis(1, (0,) * 6)


@dataclass(frozen=True, slots=True)
class Space:
    #: Finest first, and at least two. The first is called the columns.
    axes: tuple[Axis, ...]
    #: Where each operand's index 0 lies, in elements from the first element of the caller's array.
    origins: tuple[int, ...]
    #: Whether `x` and `y` have changed places, here and in `axes`, so that `y` runs along the columns.
    swapped: bool


def _broadcast(operand: Operand | None, rank: int) -> tuple[int, ...]:
    strides = operand.strides if operand else ()
    return (0,) * (rank - len(strides)) + strides


def _axes(problem: Problem) -> list[Axis]:
    rank = len(problem.out.shape)
    x, y = _broadcast(problem.x, rank - 1), _broadcast(problem.y, rank - 1)
    alpha, beta = _broadcast(problem.alpha, rank - 2), _broadcast(problem.beta, rank - 2)
    strides = problem.a.strides, (*x, 0), (*y[:-1], 0, y[-1]), (*alpha, 0, 0), (*beta, 0, 0), problem.out.strides
    return [Axis(*axis) for axis in zip(problem.out.shape, zip(*strides, strict=True), strict=True)]


def _moved(origins: tuple[int, ...], axis: Axis, steps: int) -> tuple[int, ...]:
    return tuple(origin + steps * stride for origin, stride in zip(origins, axis.strides, strict=True))


def _swap(values: tuple[int, ...]) -> tuple[int, ...]:
    return values[A], values[Y], values[X], *values[ALPHA:]


def _normalise(axes: list[Axis], origins: tuple[int, ...]) -> Space:
    merged: list[Axis] = []
    for axis in sorted((axis for axis in axes if axis.size > 1), key=lambda axis: abs(axis.strides[OUT])):
        if axis.strides[OUT] < 0:
            origins = _moved(origins, axis, axis.size - 1)
            axis = Axis(axis.size, tuple(-stride for stride in axis.strides))
        if merged and axis.strides == tuple(merged[-1].size * stride for stride in merged[-1].strides):
            merged[-1] = Axis(merged[-1].size * axis.size, merged[-1].strides)
        else:
            merged.append(axis)
    merged += [UNIT] * (2 - len(merged))
    swapped = merged[0].strides[X] != 0 and merged[0].strides[Y] == 0
    if swapped:
        merged, origins = [Axis(size, _swap(strides)) for size, strides in merged], _swap(origins)
    return Space(tuple(merged), origins, swapped)


def _split(axes: list[Axis], origins: tuple[int, ...]) -> Iterator[Space]:
    reaches = [[(size - 1) * abs(stride) for stride in strides] for size, strides in axes]
    if max(map(sum, zip(*reaches, strict=True))) < REACH_LIMIT:
        yield _normalise(axes, origins)
        return
    k = max(range(len(axes)), key=lambda k: max(reaches[k]))
    size, strides = axes[k]
    half = size // 32 * 16 or size // 2  # a multiple of 16 leaves both halves as aligned as the whole
    for start, length in ((0, half), (half, size - half)):
        yield from _split([*axes[:k], Axis(length, strides), *axes[k + 1 :]], _moved(origins, axes[k], start))


def spaces(problem: Problem) -> list[Space]:
    """The pieces of the update, one launch each: none if it is empty, several only beyond `REACH_LIMIT`."""
    return [] if 0 in problem.out.shape else list(_split(_axes(problem), (0,) * 6))
