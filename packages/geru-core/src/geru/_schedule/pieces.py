"""Bringing an elementwise call into the order of memory, in pieces that one launch can index.

Axes are sorted by the target's strides, made to run forwards, and merged where they can be. Row-major, column-major,
reversed and permuted arrays all come out alike, so no kernel knows of them. If an operand lies another way, the axis
along which it does comes second, so that a tile can have runs of both.
"""

import operator
from typing import NamedTuple

from geru._base.positions import OUT
from geru._schedule.space import Axis, Space, aligned_half

Sizes = tuple[int, ...]


class Piece(NamedTuple):
    #: There are at least two axes, finest first.
    sizes: Sizes
    axes: tuple[Axis, ...]
    #: As in `Space`.
    origins: tuple[int, ...]


def memory_order(space: Space) -> list[int]:
    """The numbers of the axes, finest first. Those of length 1 come before all others."""
    order = sorted(range(len(space.axes)), key=lambda d: abs(space.axes[d][OUT]))
    long = [d for d in order if space.axes[d][OUT]]
    for strides in space.strides if long else ():
        nearest = min((d for d in long if strides[d]), key=lambda d: abs(strides[d]), default=long[0])
        if abs(strides[nearest]) < abs(strides[long[0]]):
            order.remove(nearest)
            order.insert(order.index(long[0]) + 1, nearest)
            break
    return order


class Cutter:
    """The order of the axes depends on the strides alone. Whether they merge depends on the sizes too."""

    def __init__(self, space: Space, max_offset: int) -> None:
        self._space, self._max_offset = space, max_offset
        self._widest = [max(map(abs, axis)) for axis in space.axes]
        #: For each axis, finest first: its number, whether it runs backwards through `out`, and its strides forwards.
        self._order = [
            (d, axis[OUT] < 0, tuple(-stride for stride in axis) if axis[OUT] < 0 else axis)
            for d, axis in ((d, space.axes[d]) for d in memory_order(space))
        ]

    def pieces(self, shape: Sizes) -> list[Piece]:
        """An empty call has no pieces. There are several only if some offset would be too large."""
        return [] if 0 in shape else self._cut(shape, self._space.origins)

    def _cut(self, shape: Sizes, origins: tuple[int, ...]) -> list[Piece]:
        if sum(map(operator.mul, shape, self._widest)) < self._max_offset:  # a quick bound, which most calls meet
            return [self._in_memory_order(shape, origins)]
        axes = self._space.axes
        reaches = [[(size - 1) * abs(stride) for stride in axis] for size, axis in zip(shape, axes, strict=True)]
        if max(map(sum, zip(*reaches, strict=True))) < self._max_offset:
            return [self._in_memory_order(shape, origins)]
        d = max(range(len(shape)), key=lambda d: max(reaches[d]))
        half = aligned_half(shape[d])
        first, second = ((*shape[:d], size, *shape[d + 1 :]) for size in (half, shape[d] - half))
        return self._cut(first, origins) + self._cut(second, self._space.moved(origins, d, half))

    def _in_memory_order(self, shape: Sizes, origins: tuple[int, ...]) -> Piece:
        sizes: list[int] = []
        axes: list[Axis] = []
        for d, is_backwards, axis in self._order:
            if (size := shape[d]) == 1:
                continue
            if is_backwards:
                origins = self._space.moved(origins, d, size - 1)
            follows_on = axes and axis[OUT] == sizes[-1] * axes[-1][OUT]
            if follows_on and axis == tuple(sizes[-1] * stride for stride in axes[-1]):
                sizes[-1] *= size
            else:
                sizes.append(size)
                axes.append(axis)
        while len(sizes) < 2:
            sizes.append(1)
            axes.append((0,) * len(origins))
        return Piece(tuple(sizes), tuple(axes), origins)
