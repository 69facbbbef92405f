"""The kernels for a call with no sums: the walks "tiles" and "flat", and the choice between them.

The thresholds here come from sweeps of both walks over shapes and types, on an H100 and an H200.
"""

import math

from geru._base.positions import OUT, A
from geru._protocol.target import Target
from geru._schedule.pieces import Sizes
from geru._schedule.space import VECTOR_BYTES, Space, ceil_div, divisor
from geru._schedule.variant import Geometry, Slot, Variant
from geru._schedule.work import Block, Launchable, Work

#: The best guess for each walk.
BEST = {"tiles": Block(256, 2), "flat": Block(128, 2)}
#: Tiles finish this many bytes of every row before they move right, so a long `y` is read from memory once.
PANEL_BYTES = 1 << 20
#: A flat walk reads `y` again for every row. From rows of this many bytes on, that no longer comes from L1.
LONG_ROW_BYTES = 1 << 17


class Walks:
    """For one space in memory order, and any sizes. A variant is made once, and a geometry for each size."""

    def __init__(self, space: Space, work: Work, target: Target) -> None:
        self._space, self._work, self._warp = space, work, target.warp
        self._width, self._itemsize, self._strides = space.width, space.itemsize, space.strides
        columns, rows = space.axes[:2]
        #: Whether vectors can serve: rows are contiguous, and `a` meets its boundaries where `out` does.
        self._packed = all(space.alignment(k, self._width, ragged=True) for k in (A, OUT))
        self._rows_start_aligned = all(space.alignment(k, self._width) for k in (A, OUT))
        self._tile_vector = self._width if self._packed else min(self._width, 4)
        #: After how many rows the misalignment of a row repeats.
        self._period = self._width // math.gcd(self._width, rows[A])
        self._a_runs_the_other_way = 0 < abs(rows[A]) < abs(columns[A])
        self._variants: dict[tuple[object, ...], Variant] = {}

    def _is_dense(self, run: tuple[int, ...]) -> bool:
        return self._packed and self._strides[A] == run == self._strides[OUT]

    def best(self, sizes: Sizes) -> tuple[Launchable, str]:
        """The best guess, and the reason for it.

        A flat walk divides to find coordinates: once for each vector if rows are aligned, and otherwise for each
        element, which is slow in 16-bit types. Tiles leave threads idle at the edges, and need a rim on ragged rows.
        """
        row, is_narrow_type = sizes[0] * self._itemsize, self._itemsize == 2
        if row > LONG_ROW_BYTES:
            least_fill, reason = 0.0, "rows are so long that a flat walk would read y from memory again for each"
        elif self._rows_start_aligned and sizes[0] % self._width == 0:
            least_fill, reason = 0.9, "rows are whole vectors"
        elif self._is_dense(_strides_of_a_run(sizes)):
            if not is_narrow_type or row < 8192:
                return self.flat(sizes, BEST["flat"]), "rows are ragged, but the matrix is one run of memory"
            least_fill, reason = 0.0, "rows are ragged but long, and 16-bit elements are too many to divide for"
        elif row < 1024 and not is_narrow_type:
            return self.flat(sizes, BEST["flat"]), "rows are ragged or strided, and too short for tiles"
        else:
            least_fill, reason = 0.7, "rows are ragged or strided"
        tiles = self.tiles(sizes, BEST["tiles"], least_fill)
        return (
            (tiles, reason)
            if tiles
            else (self.flat(sizes, BEST["flat"]), f"{reason}, but tiles would idle at the edges")
        )

    def flat(self, sizes: Sizes, block: Block) -> Launchable:
        run, is_aligned = _strides_of_a_run(sizes), self._rows_start_aligned and sizes[0] % self._width == 0
        vector = self._width if is_aligned or self._is_dense(run) else 1
        key = "flat", block, vector, vector > 1 and not is_aligned, tuple([own == run for own in self._strides])
        variant = self._variants.get(key) or self._variants.setdefault(key, self._flat_variant(*key[1:]))
        count = math.prod(sizes)
        blocks = max(1, ceil_div(count // vector, variant.across * variant.unroll))
        return Launchable(variant, Geometry(blocks, (count,), tuple(map(divisor, sizes)), self._strides))

    def _flat_variant(self, block: Block, vector: int, ragged: bool, is_run: tuple[bool, ...]) -> Variant:
        space = self._space

        def described(k: int, dtype: str) -> Slot:
            axes = tuple(d for d, axis in enumerate(space.axes) if axis[k] or k in (A, OUT))
            alignment = space.alignment(k, vector, ragged) if vector > 1 and (not ragged or is_run[k]) else 0
            by_lane = bool(axes) if ragged else 0 in axes
            return Slot(dtype, axes, by_lane, bool(axes), alignment, bool(alignment) and is_run[k])

        operands = [described(k, operand.dtype) if operand else Slot() for k, operand in enumerate(space.operands)]
        # Loads of single narrow elements carry few bytes, so twice as many are kept in flight.
        unroll = block.unroll * (2 if vector * self._itemsize < VECTOR_BYTES // 2 else 1)
        shape = {"across": block.threads, "unroll": unroll, "vector": vector, "packed": True, "ragged": ragged}
        return self._work.variant(operands, walk="flat", rank=len(space.axes), **shape)

    def tiles(self, sizes: Sizes, block: Block, least_fill: float = 0) -> Launchable | None:
        """None if less than that share of the tiles' elements would exist.

        Two shapes of block are enough, and keep the kernels few: one row of threads, or one warp for each row.
        The second also suits an `a` that runs the other way, as its rows are then neighbours in memory.
        """
        columns, rows = sizes[0], sizes[1]
        ragged = self._packed and not (self._rows_start_aligned and columns % self._width == 0)
        period = min(rows, self._period) if ragged else 1
        across, grid = block.threads, self._grid(columns, rows, period, block, block.threads)
        by_warps = self._grid(columns, rows, period, block, self._warp)
        if self._a_runs_the_other_way or math.prod(by_warps) < 0.9 * math.prod(grid):
            across, grid = self._warp, by_warps
        if columns * rows < least_fill * math.prod(grid) * block.threads * block.unroll * self._tile_vector:
            return None
        key, grid = ("tiles", block, across, ragged), grid + sizes[2:]
        variant = self._variants.get(key) or self._variants.setdefault(key, self._tiles_variant(*key[1:]))
        return Launchable(variant, Geometry(math.prod(grid), (columns, rows), tuple(map(divisor, grid)), self._strides))

    def _grid(self, columns: int, rows: int, period: int, block: Block, across: int) -> tuple[int, ...]:
        """As `Geometry` describes it, without the batch. `-(-a // b)` rounds a quotient up, with no call."""
        vector = self._tile_vector
        along = -(-(columns // vector * vector if self._packed else columns) // (across * vector)) or 1
        panels = -(-along * across * vector * self._itemsize // PANEL_BYTES)
        return -(-along // panels), period, -(-rows // (period * (block.threads // across) * block.unroll)), panels

    def _tiles_variant(self, block: Block, across: int, ragged: bool) -> Variant:
        vector, packed, rank = self._tile_vector, self._packed, len(self._space.axes)
        shape = {"across": across, "down": block.threads // across, "unroll": block.unroll, "vector": vector}
        operands = self._space.tiled_slots(vector, packed, ragged)
        return self._work.variant(operands, walk="tiles", rank=rank, packed=packed, ragged=ragged, **shape)


def _strides_of_a_run(sizes: Sizes) -> tuple[int, ...]:
    """Those with which an element's number is its offset."""
    strides, count = [], 1
    for size in sizes:
        strides.append(count if size > 1 else 0)
        count *= size
    return tuple(strides)
