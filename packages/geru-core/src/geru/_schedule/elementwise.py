"""The kernels for a call with no sums: the walks "tiles" and "flat", and the choice between them.

The thresholds come from sweeps over shapes and types, on an H100 and an H200.
"""

import functools
import math
from typing import NamedTuple

from geru._base.positions import OUT, A
from geru._protocol.target import Target
from geru._schedule import crosswise
from geru._schedule.line_tiles import CACHE_LINE_BYTES
from geru._schedule.pieces import Sizes
from geru._schedule.space import Space, ceil_div, divisor, power_of_two, strides_of_a_run
from geru._schedule.variant import Geometry, Slot, Variant
from geru._schedule.work import Block, Launchable, Tile, Work

#: The best guess for each walk.
BEST = {"tiles": Block(256, 2), "flat": Block(128, 2)}
#: For long ragged rows of 16-bit elements, if it leaves no more of the tiles idle.
TALLER = Block(256, 4)
#: Tiles finish this many bytes of every row before they move right, so a long `y` is read from memory once.
PANEL_BYTES = 1 << 20
#: With a crosswise operand a panel is this many tiles wide, so that the tiles in flight make runs in both directions.
PANEL_TILES = 32
#: A flat walk reads `y` again for every row. From rows of this many bytes on, that no longer comes from L1.
LONG_ROW_BYTES = 1 << 17
#: Up to this many bytes it still comes from L2, which costs less than tiles whose edges split cache lines.
CACHED_ROW_BYTES = 4 << 20
#: Tiles of ragged rows pay only if this share of their elements exists.
LEAST_RAGGED_FILL = 0.7

_ONE_RAGGED_RUN = "rows are ragged, but the matrix is one run of memory"


class _Tiling(NamedTuple):
    tile: Tile
    #: As `Geometry` describes it, without the batch.
    grid: tuple[int, ...]
    #: The share of the tiles' elements that exist.
    fill: float
    ragged: bool = False
    crosswise: tuple[int, ...] = ()


@functools.cache
def _wide_and_tall(block: Block, warp: int, vector: int, packed: bool, unroll: int) -> tuple[Tile, Tile]:
    """Two shapes of block are enough, and keep the kernels few: one row of threads, or one warp for each row."""
    return Tile(block.threads, 1, unroll, vector, packed), Tile(warp, block.threads // warp, unroll, vector, packed)


class Walks:
    """For one space in memory order, and any sizes. A variant is made once, and a geometry for each size."""

    def __init__(self, space: Space, work: Work, target: Target) -> None:
        self._space, self._work, self._target, self._warp = space, work, target, target.warp
        self._width, self._itemsize, self._strides = space.width, space.itemsize, space.strides
        #: Whether 16-byte vectors can serve: rows are contiguous, and `a` meets its boundaries where `out` does.
        self._packed = all(space.alignment(k, self._width, ragged=True) for k in (A, OUT))
        #: The longest vector with which every row starts.
        self._widest = space.widest_vector((A, OUT))
        #: After how many rows the misalignment of a row repeats.
        self._period = self._width // math.gcd(self._width, space.axes[1][A])
        self._crosswise = crosswise.crosswise_operands(space, work)
        self._crosswise_block = crosswise.best_block(space, self._crosswise, work, target)
        self._variants: dict[tuple[object, ...], Variant] = {}

    def _is_dense(self, run: tuple[int, ...]) -> bool:
        return self._packed and self._strides[A] == run == self._strides[OUT]

    def best(self, sizes: Sizes) -> tuple[Launchable, Block, str]:
        """The best guess, its block, and the reason for it.

        A flat walk divides to find coordinates: once for each vector if rows are aligned, and otherwise for each
        element, which is slow in 16-bit types. Tiles leave threads idle at the edges, and need a rim on ragged rows.
        """
        if self._crosswise and (tiling := self._crosswise_tiling(sizes, self._crosswise_block)):
            reason = "an operand lies the other way, so tiles are square"
            return self._tiles(sizes, tiling), self._crosswise_block, reason
        row, is_narrow_type = sizes[0] * self._itemsize, self._itemsize == 2
        vector, flat = math.gcd(self._widest, sizes[0]), BEST["flat"]
        is_dense, has_whole_vectors = self._is_dense(strides_of_a_run(sizes)), vector == self._width and self._packed
        if is_dense and row % CACHE_LINE_BYTES and row <= CACHED_ROW_BYTES:
            if has_whole_vectors:
                return self.flat(sizes, flat), flat, "rows end within cache lines, but the matrix is one run of memory"
            if not is_narrow_type:
                return self.flat(sizes, flat), flat, _ONE_RAGGED_RUN
        if row > LONG_ROW_BYTES:
            least_fill, reason = 0.0, "rows are so long that a flat walk would read y from memory again for each"
        elif has_whole_vectors:
            least_fill, reason = 0.9, "rows are whole vectors"
        elif is_dense:
            if not is_narrow_type or row < 8192:
                return self.flat(sizes, flat), flat, _ONE_RAGGED_RUN
            least_fill, reason = 0.0, "rows are ragged but long, and 16-bit elements are too many to divide for"
        elif row < 1024 and (not is_narrow_type or vector == 4):
            return self.flat(sizes, flat), flat, "rows are ragged or strided, and too short for tiles"
        else:
            # For single 16-bit elements a flat walk is so slow that even tiles that mostly idle are better.
            least_fill = 0.4 if is_narrow_type and vector < 4 else LEAST_RAGGED_FILL
            reason = "rows are ragged or strided"
        block, tiling = BEST["tiles"], self._tiling(sizes, BEST["tiles"])
        if row > LONG_ROW_BYTES and is_narrow_type and tiling.ragged:  # more rows then share each slow load of y
            taller = self._tiling(sizes, TALLER)
            block, tiling = (TALLER, taller) if taller.fill >= tiling.fill else (block, tiling)
        if tiling.fill >= least_fill:
            return self._tiles(sizes, tiling), block, reason
        return self.flat(sizes, flat), flat, f"{reason}, but tiles would idle at the edges"

    def flat(self, sizes: Sizes, block: Block) -> Launchable:
        run, vector = strides_of_a_run(sizes), math.gcd(self._widest, sizes[0])
        # Ragged vectors are longer, but each of their elements needs coordinates of its own.
        ragged = vector < min(self._width, 4) and self._is_dense(run)
        vector = self._width if ragged else vector
        key = "flat", block, vector, ragged, tuple([own == run for own in self._strides])
        variant = self._variants.get(key) or self._variants.setdefault(key, self._flat_variant(*key[1:]))
        count = math.prod(sizes)
        blocks = max(1, ceil_div(count // vector, variant.across * variant.unroll))
        return Launchable(variant, Geometry(blocks, (count,), tuple(map(divisor, sizes)), self._strides))

    def _flat_variant(self, block: Block, vector: int, ragged: bool, is_run: tuple[bool, ...]) -> Variant:
        space = self._space

        def described(k: int, dtype: str) -> Slot:
            axes = tuple(d for d, axis in enumerate(space.axes) if axis[k] or k in (A, OUT))
            alignment = space.alignment(k, vector, ragged) if vector > 1 and (not ragged or is_run[k]) else 0
            by_lane, is_whole = bool(axes) if ragged else 0 in axes, bool(alignment) and is_run[k]
            return Slot(dtype, axes, by_lane, bool(axes), alignment, is_whole, has_unit_stride=space.axes[0][k] == 1)

        operands = [described(k, operand.dtype) if operand else Slot() for k, operand in enumerate(space.operands)]
        # Short vectors carry few bytes, so twice as many are kept in flight.
        unroll = block.unroll * (2 if vector < self._width else 1)
        shape = {"across": block.threads, "unroll": unroll, "vector": vector, "packed": True, "ragged": ragged}
        return self._work.variant(operands, walk="flat", rank=len(space.axes), **shape)

    def tiles(self, sizes: Sizes, block: Block) -> Launchable:
        return self._tiles(sizes, self._crosswise_tiling(sizes, block) or self._tiling(sizes, block))

    def _tiles(self, sizes: Sizes, tiling: _Tiling) -> Launchable:
        key, grid = (tiling.tile, tiling.ragged, tiling.crosswise), tiling.grid + sizes[2:]
        variant = self._variants.get(key) or self._variants.setdefault(key, self._tiles_variant(*key))
        return Launchable(variant, Geometry(math.prod(grid), sizes[:2], tuple(map(divisor, grid)), self._strides))

    def _tiles_variant(self, tile: Tile, ragged: bool, turned: tuple[int, ...]) -> Variant:
        operands = self._space.tiled_slots(tile.vector, tile.packed, ragged)
        operands = crosswise.marked(operands, turned, tile.width)
        facts = {"rank": len(self._space.axes), "ragged": ragged}
        if turned:
            facts["resident_blocks"] = crosswise.resident_blocks(tile, self._target, is_looped=False)
        elif tile.packed and self._target.fits_tiles and self._strides[A] == self._strides[OUT]:
            facts["rotated"] = ragged or any(step * self._itemsize % CACHE_LINE_BYTES for step in self._strides[A][1:])
        return self._work.variant(operands, walk="tiles", **facts, **tile._asdict())

    def _crosswise_tiling(self, sizes: Sizes, block: Block) -> _Tiling | None:
        if not (tile := crosswise.crosswise_tile(self._space, self._crosswise, sizes, block, self._warp)):
            return None
        grid, fill = self._grid_and_fill(sizes, tile, PANEL_TILES * tile.width, ragged=False)
        return _Tiling(tile, grid, fill, crosswise=self._crosswise)

    def _tiling(self, sizes: Sizes, block: Block) -> _Tiling:
        """By vectors of 16 bytes if it can, unless rows of 16-bit elements are too short to fill a warp with those."""
        if not self._packed:
            return self._by_elements(sizes, block)
        ragged = self._widest < self._width or sizes[0] % self._width != 0
        tiling = self._better(sizes, _wide_and_tall(block, self._warp, self._width, True, block.unroll), ragged)
        is_sparse = ragged and self._itemsize == 2 and tiling.fill < LEAST_RAGGED_FILL and sizes[0] < 1024
        return self._by_elements(sizes, block) if is_sparse else tiling

    def _by_elements(self, sizes: Sizes, block: Block) -> _Tiling:
        """A thread holds as many bytes as it would in vectors. A warp takes one row, or several if they are short."""
        vector, columns = min(self._width, 4), max(8, power_of_two(sizes[0]))
        unroll = block.unroll * self._width // vector
        if columns >= self._warp * vector:
            return self._better(sizes, _wide_and_tall(block, self._warp, vector, False, unroll), ragged=False)
        across = min(self._warp, columns)
        tile = Tile(
            across, block.threads // across, min(16, unroll * vector * across // columns), columns // across, False
        )
        return _Tiling(tile, *self._grid_and_fill(sizes, tile, tile.width, ragged=False))

    def _better(self, sizes: Sizes, tiles: tuple[Tile, Tile], ragged: bool) -> _Tiling:
        (wide, tall), panel = tiles, PANEL_BYTES // self._itemsize
        wide_grid, wide_fill = self._grid_and_fill(sizes, wide, panel, ragged)
        tall_grid, tall_fill = self._grid_and_fill(sizes, tall, panel, ragged)
        if wide_fill < 0.9 * tall_fill:
            return _Tiling(tall, tall_grid, tall_fill, ragged)
        return _Tiling(wide, wide_grid, wide_fill, ragged)

    def _grid_and_fill(self, sizes: Sizes, tile: Tile, panel: int, ragged: bool) -> tuple[tuple[int, ...], float]:
        """As `_Tiling` has them. `panel` is in columns. `-(-a // b)` is `ceil_div`, without the cost of a call."""
        columns, rows = sizes[0], sizes[1]
        across, down, unroll, vector, packed = tile
        width, height = across * vector, down * unroll
        period = min(rows, self._period) if ragged else 1
        along = -(-(columns // vector * vector if packed else columns) // width) or 1
        panels = -(-along * width // panel)
        grid = -(-along // panels), period, -(-rows // (period * height)), panels
        return grid, columns * rows / (math.prod(grid) * width * height)
