"""The kernels for a call with no sums: the walks "tiles" and "flat", and the choice among them and "lines".

The thresholds come from sweeps over shapes and types, on an H100 and an H200. That for peeling comes from counts of
instructions.
"""

import functools
import math
from typing import NamedTuple

from geru._base.positions import OUT, A
from geru._math.program import inputs_of
from geru._protocol.target import Target
from geru._schedule import crosswise, snug
from geru._schedule.line_tiles import CACHE_LINE_BYTES, RESIDENT
from geru._schedule.lines import Lines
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
#: If fewer of their elements exist, most tiles hang over an edge, and code for whole ones would seldom run.
LEAST_PEELED_FILL = 0.8
#: With this many row and column operands, as in a product that is taken apart, loading them costs more than the matrix.
MANY_VECTORS = 6
#: On ragged rows they are loaded an element at a time, and fewer have that effect.
MANY_RAGGED_VECTORS = 3
#: A padded matrix with fewer elements leaves each thread of a snug tile too little to do.
LEAST_ELEMENTS_FOR_LINES = 32
#: A product whose batch is innermost moves by vectors along that batch only if a side of its matrices is this long.
LEAST_SIDE_FOR_VECTORS = 32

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


def _has_terms_across_a_batch(space: Space, work: Work) -> bool:
    """Whether the finest axis is a batch, and each of the next two has several vectors that vary with the batch too."""
    varies = [tuple(bool(axis[k]) for axis in space.axes[:3]) for k in inputs_of(work.program.main)]
    return varies.count((True, True, False)) > 1 and varies.count((True, False, True)) > 1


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
        by_row_or_column = (bool(space.axes[0][k]) != bool(space.axes[1][k]) for k in inputs_of(work.program.main))
        self._vectors = sum(by_row_or_column)
        self._has_terms_across_a_batch = _has_terms_across_a_batch(space, work)
        self._crosswise_block = crosswise.best_block(space, self._crosswise, work, target)
        self._variants: dict[tuple[object, ...], Variant] = {}
        self._lines: dict[tuple[int, ...], Lines] = {}

    def _is_dense(self, run: tuple[int, ...]) -> bool:
        return self._packed and self._strides[A] == run == self._strides[OUT]

    def best(self, sizes: Sizes) -> tuple[Launchable, Block, str]:
        """The best guess, its block, and the reason for it.

        A flat walk divides to find coordinates: once for each vector if rows are aligned, and otherwise for each
        element, which is slow in 16-bit types. Tiles leave threads idle at the edges, and need a rim on ragged rows.
        """
        if self._target.fits_tiles and self._space.is_large(sizes) and (reason := self._reason_for_lines(sizes)):
            return self.lines(sizes, snug.BLOCK), snug.BLOCK, reason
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

    def _is_interleaved(self, sizes: Sizes) -> bool:
        """Whether tiles of lines should leave out the finest axis, along which no two elements share a vector."""
        return self._has_terms_across_a_batch and sizes[0] >= self._warp and sizes[1] <= RESIDENT

    def _reason_for_lines(self, sizes: Sizes) -> str | None:
        """Why a large call is best taken in whole lines, as if it had sums; or None if it is not."""
        if self._is_interleaved(sizes) and max(sizes[1:3]) < LEAST_SIDE_FOR_VECTORS:
            return "the batch is innermost, so each thread takes a patch of its own matrix, and reuses its vectors"
        is_ragged = math.gcd(self._widest, sizes[0]) < self._width
        many = MANY_RAGGED_VECTORS if is_ragged and self._itemsize <= 4 and not self._crosswise else MANY_VECTORS
        if self._vectors >= many and min(sizes[:2]) <= RESIDENT:
            return "it has many vectors, so a thread takes a patch in which it uses each of their elements often"
        if self._crosswise:
            is_full_size = any(all(self._strides[k]) for k in self._crosswise)
            is_narrow = is_full_size and min(sizes[:2]) < crosswise.LEAST_SIDE
            return "an operand lies the other way, and the matrix is too narrow for square tiles" if is_narrow else None
        if sizes[0] > RESIDENT or math.gcd(self._widest, sizes[0]) * self._itemsize >= 8:
            return None
        if self._is_dense(strides_of_a_run(sizes)):  # a flat walk has time to divide for each wider element
            is_better = self._itemsize == 2
        else:  # tiles of ragged vectors suit long rows of wider elements
            has_vectors = self._itemsize == 4 and self._packed and sizes[0] >= 256
            is_better = not has_vectors and sizes[0] * sizes[1] >= LEAST_ELEMENTS_FOR_LINES
        return "rows are short and ragged, so a block takes whole ones" if is_better else None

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

    def lines(self, sizes: Sizes, block: Block) -> Launchable:
        """With nothing to sum, a line may run along any axis. It takes the finest that fits and is not interleaved."""
        is_interleaved = self._is_interleaved(sizes)
        if is_interleaved:
            kept, along = 2, 1
        elif sizes[0] > RESIDENT:
            kept, along = 0, 1
        else:
            kept, along = 1, 0
        batch = [d for d in reversed(range(len(sizes))) if d not in (kept, along)]
        order = (*batch, kept, along)
        shape = tuple([sizes[d] for d in order])
        if order not in self._lines:
            space = self._space.with_axes([self._space.axes[d] for d in order])
            self._lines[order] = Lines(space, shape, self._work, self._target, is_ordered=is_interleaved)
        return self._lines[order].launch(shape, block, 0)

    def tiles(self, sizes: Sizes, block: Block) -> Launchable:
        return self._tiles(sizes, self._crosswise_tiling(sizes, block) or self._tiling(sizes, block))

    def _tiles(self, sizes: Sizes, tiling: _Tiling) -> Launchable:
        has_many_masks = not tiling.tile.packed or bool(tiling.crosswise)  # one for each element
        peeled = has_many_masks and tiling.fill >= LEAST_PEELED_FILL and self._space.is_large(sizes)
        key, grid = (tiling.tile, tiling.ragged, tiling.crosswise, peeled), tiling.grid + sizes[2:]
        variant = self._variants.get(key) or self._variants.setdefault(key, self._tiles_variant(*key))
        return Launchable(variant, Geometry(math.prod(grid), sizes[:2], tuple(map(divisor, grid)), self._strides))

    def _tiles_variant(self, tile: Tile, ragged: bool, turned: tuple[int, ...], peeled: bool) -> Variant:
        operands = self._space.tiled_slots(tile.vector, tile.packed, ragged)
        operands = crosswise.marked(operands, turned, tile.width)
        facts = {"rank": len(self._space.axes), "ragged": ragged, "peeled": peeled}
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
