"""Choosing how threads cover an elementwise call: the walk, the vector and the shape of a block."""

import math
from dataclasses import replace
from typing import Any

from geru._ops.recipe import OUT, A
from geru._schedule.space import VECTOR_BYTES, WARP, Space, ceil_div, divisor
from geru._schedule.variant import Geometry, Slot, Variant

#: Tiles finish this many bytes of every row before they move right, so a long `y` is read from memory once.
PANEL_BYTES = 1 << 20
#: A flat walk reads `y` again for every row. From rows of this many bytes on, that no longer comes from L1.
LONG_ROW_BYTES = 1 << 17


class Walks:
    """The facts about one normalised space that decide between the walks, and the launch that each would be."""

    def __init__(self, space: Space, **arithmetic: Any) -> None:
        self._space, self._common = space, {"rank": len(space.axes), "out": OUT, **arithmetic}
        width = space.width
        #: Whether vectors can serve: rows are contiguous, and `a` meets its boundaries where `out` does.
        self._in_step = all(space.alignment(k, width, ragged=True) for k in (A, OUT))
        #: Whether every row is a whole number of aligned vectors.
        self._aligned = space.axes[0].size % width == 0 and all(space.alignment(k, width) for k in (A, OUT))
        self._dense = self._in_step and self._is_run(A) and self._is_run(OUT)

    def _is_run(self, k: int) -> bool:
        """Whether an element's number is its offset in this operand."""
        axes = self._space.axes
        return all(n == 1 or strides[k] == math.prod(a.size for a in axes[:d]) for d, (n, strides) in enumerate(axes))

    def ranked(self, threads: int, unroll: int) -> list[str]:
        """The walks, best guess first."""
        variant, geometry = self.tiles(threads, unroll)
        itemsize, fill = self._space.itemsize, self._fill(variant, geometry)
        row = self._space.axes[0].size * itemsize
        # A flat walk pays for its coordinates by the vector when aligned, and otherwise by the element, which
        # matters for 16-bit types. Tiles pay for idle lanes, and when ragged, for a rim on every row.
        if self._aligned:
            tiles_win = fill >= 0.9
        elif self._dense:
            tiles_win = itemsize == 2 and row >= 8192
        else:
            tiles_win = fill >= 0.7 and (row >= 1024 or itemsize == 2)
        return ["tiles", "flat"] if tiles_win or row > LONG_ROW_BYTES else ["flat", "tiles"]

    def _fill(self, variant: Variant, geometry: Geometry) -> float:
        lanes = geometry.blocks * variant.threads * variant.unroll * variant.vector
        return math.prod(axis.size for axis in self._space.axes) / lanes

    def flat(self, threads: int, unroll: int) -> tuple[Variant, Geometry]:
        space = self._space
        vector = space.width if self._aligned or self._dense else 1
        ragged = vector > 1 and not self._aligned
        if vector * space.itemsize < VECTOR_BYTES // 2:
            unroll *= 2  # single narrow elements: keep more of them in flight

        def slot(k: int, dtype: str) -> Slot:
            axes = tuple(d for d, axis in enumerate(space.axes) if axis.strides[k] or k in (A, OUT))
            whole = vector > 1 and (not ragged or self._is_run(k))
            alignment = space.alignment(k, vector, ragged) if whole else 0
            return Slot(
                dtype,
                axes,
                bool(axes) if ragged else 0 in axes,
                bool(axes),
                alignment,
                bool(alignment) and self._is_run(k),
            )

        slots = tuple(slot(k, operand.dtype) if operand else Slot() for k, operand in enumerate(space.operands))
        shape: dict[str, Any] = {"across": threads, "unroll": unroll, "vector": vector, "ragged": ragged}
        count = math.prod(axis.size for axis in space.axes)
        blocks = max(1, ceil_div(count // vector, threads * unroll))
        return (
            Variant(walk="flat", packed=True, slots=slots, **shape, **self._common),
            Geometry(blocks, (count,), tuple(divisor(axis.size) for axis in space.axes), space.strides),
        )

    def tiles(self, threads: int, unroll: int) -> tuple[Variant, Geometry]:
        space, packed = self._space, self._in_step
        columns, rows, *batch = space.axes
        vector = space.width if packed else min(space.width, 4)
        ragged = packed and not self._aligned
        period = min(rows.size, vector // math.gcd(vector, rows.strides[A])) if ragged else 1
        slots = tuple(space.tiled_slots(vector, packed, ragged))
        shape: dict[str, Any] = {
            "across": threads,
            "unroll": unroll,
            "vector": vector,
            "packed": packed,
            "ragged": ragged,
        }
        wide = Variant(walk="tiles", slots=slots, **shape, **self._common)

        def launch(variant: Variant) -> tuple[Variant, Geometry]:
            tile = variant.across * vector
            across = max(1, ceil_div(columns.size // vector * vector if packed else columns.size, tile))
            down = ceil_div(ceil_div(rows.size, period), variant.down * unroll)
            panels = ceil_div(across * tile * space.itemsize, PANEL_BYTES)
            grid = (ceil_div(across, panels), period, down, panels, *(axis.size for axis in batch))
            bounds = columns.size, rows.size
            return variant, Geometry(math.prod(grid), bounds, tuple(map(divisor, grid)), space.strides)

        # Two shapes of block are enough, and keep the number of kernels small: one row of threads, or one
        # warp per row. The second also suits an `a` that runs the other way, as its rows share cache lines.
        one_row, by_warps = launch(wide), launch(replace(wide, across=WARP, down=threads // WARP))
        crosswise = 0 < abs(rows.strides[A]) < abs(columns.strides[A])
        return by_warps if crosswise or self._fill(*one_row) < 0.9 * self._fill(*by_warps) else one_row
