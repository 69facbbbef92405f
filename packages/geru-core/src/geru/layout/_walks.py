"""Choosing how threads cover a space: the walk, the vector width and the shape of a block."""

import math
from dataclasses import replace
from typing import Any

from geru._problem import Problem
from geru.layout._space import ALPHA, BETA, OUT, REACH_LIMIT, UNIT, A, Axis, Space, X, Y
from geru.layout._variant import Element, Geometry, Variant

VECTOR_BYTES = 16
WARP = 32
#: Tiles finish this many bytes of every row before they move right, so a long `y` is read from memory once.
PANEL_BYTES = 1 << 20
#: Tiles win while this share of their slots holds elements.
GOOD_FILL = 0.7
#: Below this share they lose even to a flat walk of single elements.
POOR_FILL = 0.2


def divisor(size: int) -> tuple[int, int, int]:
    """Division by multiplication (Granlund and Montgomery, 1994), exact for indices below REACH_LIMIT."""
    shift = (REACH_LIMIT - 1).bit_length() + (size - 1).bit_length()
    return size, -(-(1 << shift) // size), shift


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _strides(axes: tuple[Axis, ...]) -> tuple[tuple[int, ...], ...]:
    return tuple(zip(*(axis.strides for axis in axes), strict=True))


class Walks:
    """The facts about one space that decide between the walks, and the launch that each would be."""

    def __init__(self, problem: Problem, space: Space) -> None:
        operands = list(problem.operands)
        elements = [o and Element(o.dtype, o.conj, o.neg) for o in operands]
        elements[Y] = Element(problem.y.dtype, problem.y.conj != problem.conjugate, problem.y.neg)
        if space.swapped:
            operands[X], operands[Y] = operands[Y], operands[X]
            elements[X], elements[Y] = elements[Y], elements[X]
        self.space = space
        self.elements: dict[str, Any] = dict(zip(("a", "x", "y", "alpha", "beta", "out"), elements, strict=True))
        #: Each operand's origin, in bytes from the caller's first element, and then modulo 16.
        self.offsets = [k * o.itemsize if o else 0 for o, k in zip(operands, space.origins, strict=True)]
        self.phases = [(o.misalignment + k) % 16 if o else 0 for o, k in zip(operands, self.offsets, strict=True)]
        self.itemsize = problem.a.itemsize

        columns, *others = space.axes
        width = self.width = VECTOR_BYTES // self.itemsize
        #: Whether only `y` varies along a row.
        self.separable = not any(columns.strides[k] for k in (X, ALPHA, BETA))
        #: Whether vectors can serve: rows are contiguous, and `a` meets its boundaries where `out` does.
        self.in_step = (
            columns.strides[A] == columns.strides[OUT] == 1
            and self.phases[A] == self.phases[OUT]
            and self.phases[A] % self.itemsize == 0
            and all((axis.strides[A] - axis.strides[OUT]) % width == 0 for axis in others)
        )
        #: Whether every row is a whole number of aligned vectors.
        self.aligned = (
            self.in_step
            and self.phases[A] == 0
            and all(n % width == 0 for n in (columns.size, *(axis.strides[A] for axis in others)))
        )
        #: Whether `a` and `out` are each one run of memory, in the same order.
        self.dense = self.in_step and all(
            axis.size == 1 or axis.strides[A] == axis.strides[OUT] == math.prod(n for n, _ in space.axes[:k])
            for k, axis in enumerate(space.axes)
        )

    def ranked(self, threads: int, unroll: int) -> list[str]:
        """The walks that can cover the space, best guess first."""
        if not self.separable:
            return ["flat"]
        variant, geometry = self.tiles(threads, unroll)
        has_vectors = self.aligned or self.dense
        # A flat walk would read a long y from memory again for every row.
        long_rows = self.space.axes[0].size * self.itemsize >= PANEL_BYTES // 16
        enough = GOOD_FILL if has_vectors or variant.vector == 1 else POOR_FILL
        return ["tiles", "flat"] if long_rows or self._fill(variant, geometry) >= enough else ["flat", "tiles"]

    def _fill(self, variant: Variant, geometry: Geometry) -> float:
        slots = geometry.blocks * variant.threads * variant.unroll * variant.vector
        return math.prod(axis.size for axis in self.space.axes) / slots

    def _variant(self, walk: Any, rank: int, vector: int, ragged: bool, threads: int, unroll: int) -> Variant:
        if vector * self.itemsize < VECTOR_BYTES // 2:
            unroll *= 2  # single narrow elements: keep more of them in flight
        y_size = self.elements["y"].itemsize
        y_alignment = min(VECTOR_BYTES, vector * y_size)
        columns, *others = self.space.axes
        y_starts = (self.phases[Y], *(axis.strides[Y] * y_size for axis in others))
        if vector == 1 or ragged or columns.strides[Y] != 1 or any(k % y_alignment for k in y_starts):
            y_alignment = 0
        return Variant(
            walk=walk,
            rank=rank,
            vector=vector,
            ragged=ragged,
            y_alignment=y_alignment,
            across=threads,
            down=1,
            unroll=unroll,
            **self.elements,
        )

    def flat(self, threads: int, unroll: int) -> tuple[Variant, Geometry]:
        axes = self.space.axes
        by_rows = self.aligned and self.separable
        vector = self.width if by_rows or self.dense else 1
        variant = self._variant("flat", len(axes), vector, vector > 1 and not by_rows, threads, unroll)
        count = math.prod(axis.size for axis in axes)
        blocks = max(1, _ceil_div(count // vector, threads * variant.unroll))
        return variant, Geometry(blocks, (count,), tuple(divisor(n) for n, _ in axes), _strides(axes))

    def tiles(self, threads: int, unroll: int) -> tuple[Variant, Geometry]:
        columns, *batch = (axis for k, axis in enumerate(self.space.axes) if k == 0 or axis.size > 1)
        rows = next((axis for axis in batch if not any(axis.strides[k] for k in (Y, ALPHA, BETA))), UNIT)
        batch = [axis for axis in batch if axis is not rows]
        vector = self.width if self.in_step else 1
        wide = self._variant("tiles", 2 + len(batch), vector, vector > 1 and not self.aligned, threads, unroll)
        period = min(rows.size, vector // math.gcd(vector, rows.strides[A]))

        def launch(variant: Variant) -> tuple[Variant, Geometry]:
            across = max(1, _ceil_div(columns.size // vector, variant.across))
            down = _ceil_div(_ceil_div(rows.size, period), variant.down * variant.unroll)
            panels = _ceil_div(across * variant.across * vector * self.itemsize, PANEL_BYTES)
            grid = (_ceil_div(across, panels), period, down, panels, *(axis.size for axis in batch))
            bounds, strides = (columns.size, rows.size), _strides((columns, rows, *batch))
            return variant, Geometry(math.prod(grid), bounds, tuple(map(divisor, grid)), strides)

        # Two shapes of block are enough, and keep the number of kernels small: one row of threads, or one
        # warp per row. The second also suits an `a` that runs the other way, as its rows share cache lines.
        one_row, by_warps = launch(wide), launch(replace(wide, across=WARP, down=threads // WARP))
        crosswise = 0 < abs(rows.strides[A]) < abs(columns.strides[A])
        return by_warps if crosswise or self._fill(*one_row) < 0.9 * self._fill(*by_warps) else one_row
