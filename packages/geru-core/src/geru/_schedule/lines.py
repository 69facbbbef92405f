"""One launch of the walk "lines", for a call that sums along the rows of the caller's matrix."""

import math
from collections.abc import Sequence

from geru._base.positions import A
from geru._protocol.target import Target
from geru._schedule import crosswise
from geru._schedule.line_tiles import LineTiles
from geru._schedule.pieces import Sizes, memory_order
from geru._schedule.space import Space, ceil_div, divisor
from geru._schedule.variant import Geometry, Slot, Tokens, Variant
from geru._schedule.work import Block, Launchable, LineTile, Work, check_grid, needs_64_bits

#: Lines are cut into segments until there are `ENOUGH_BLOCKS`, or each segment has only `MIN_CHUNKS`.
ENOUGH_BLOCKS = 2048
MIN_CHUNKS = 4
#: A step that is cut needs more launches, and cannot find its rows in L2 the second time. So each of its blocks takes
#: at least this many bytes, and it is cut into at least this many segments or not at all.
MIN_BYTES_OF_A_STEP = 64 << 10
MIN_SEGMENTS_OF_A_STEP = 4

Divisors = tuple[tuple[int, int, int], ...]


class Lines:
    """For one space, whose last axis is the one to reduce, and any sizes that have the same axes of length 1."""

    def __init__(
        self,
        space: Space,
        shape: Sizes,
        work: Work,
        target: Target,
        batch_invariant: bool = False,
        tokens: Tokens | None = None,
    ) -> None:
        """Only a scan has `tokens`."""
        self._work, self._target, self._batch_invariant = work, target, batch_invariant
        line, *others = reversed(range(len(shape)))
        strides = space.strides[A if work.out is None else work.out]
        if not batch_invariant:
            order = sorted(others, key=lambda d: abs(strides[d])) if work.out is None else memory_order(space)
            others.sort(key=lambda d: order.index(d) if shape[d] > 1 else math.inf)
        kept, *batch = others
        is_along = shape[line] > 1 and (shape[kept] == 1 or abs(strides[line]) <= abs(strides[kept]))
        #: The caller's axes in the kernel's order, and which of its first two is reduced.
        self._order, self._reduced = ([line, kept, *batch], 0) if is_along else ([kept, line, *batch], 1)
        self._space = space = space.with_axes([space.axes[d] for d in self._order])
        self._tiles = LineTiles(space, self._reduced, work, target, batch_invariant, tokens)

        #: An index moves the matrix by the stride of the pool. The batch coordinate must not move it too.
        self._strides, self._pool_stride = space.strides, space.axes[-1][A] if work.is_pooled else 0
        if work.index is not None and work.is_pooled:
            self._strides = tuple((*own[:-1], 0) if k in space.matrices else own for k, own in enumerate(space.strides))
        self._variants: dict[tuple[object, ...], Variant] = {}

    def _in_order(self, shape: Sizes) -> Sizes:
        return tuple([shape[d] for d in self._order])

    def best_block(self, shape: Sizes) -> Block:
        return self._tiles.best_block(self._in_order(shape))

    def reason(self, shape: Sizes) -> str:
        where = "across" if self._reduced else "along"
        how = "a block loops over each" if self._tiles.is_looped(self._in_order(shape)) else "each stays in registers"
        if self._tiles.crosswise(self._in_order(shape), self.best_block(shape)):
            how = "an operand lies the other way, so a block loops over square tiles"
        return f"a block must own whole rows to sum them; they run {where} memory, and {how}"

    def segments(self, shape: Sizes, block: Block) -> int:
        """How many segments each line should have, to give every multiprocessor work. A step ignores its batch."""
        sizes = self._in_order(shape)
        if not self._tiles.is_looped(sizes):
            return 1
        extents = self._tiles.tile(sizes, block).extents
        chunks, bands = self._chunks_and_bands(sizes, extents)
        if not self._batch_invariant:
            return ceil_div(
                chunks, max(MIN_CHUNKS, ceil_div(chunks, ceil_div(ENOUGH_BLOCKS, bands * math.prod(sizes[2:]))))
            )
        least = ceil_div(MIN_BYTES_OF_A_STEP, math.prod(extents) * self._space.itemsize)
        segments = ceil_div(chunks, max(least, ceil_div(chunks, ceil_div(ENOUGH_BLOCKS, bands))))
        return segments if segments >= MIN_SEGMENTS_OF_A_STEP else 1

    def _chunks_and_bands(self, sizes: Sizes, extents: tuple[int, int]) -> tuple[int, int]:
        """How many tiles there are along a line, and how many bands of lines, one tile thick, a matrix has."""
        reduced, kept = self._reduced, 1 - self._reduced
        return max(1, ceil_div(sizes[reduced], extents[reduced])), ceil_div(sizes[kept], extents[kept])

    def launch(self, shape: Sizes, block: Block, slots: int, segments: int = 1) -> Launchable:
        """With several segments, the line outputs get a value for each, along the last axis."""
        sizes, reduced, kept = self._in_order(shape), self._reduced, 1 - self._reduced
        tile, turned = self._tiles.tile(sizes, block), self._tiles.crosswise(sizes, block)
        extents = tile.extents
        chunks, bands = self._chunks_and_bands(sizes, extents)
        chunks = ceil_div(chunks, segments)
        blocks, divisors = self._grid(tile, [bands, segments], sizes[2:])

        bounds = sizes[0], sizes[1], chunks, slots, self._pool_stride
        is_even = sizes[reduced] == segments * chunks * extents[reduced] and sizes[kept] == bands * extents[kept]
        key = tile, turned, is_even and tile.stack == 1, needs_64_bits(bounds, self._strides)
        variant = self._variants.get(key) or self._variants.setdefault(key, self._variant(*key))
        return Launchable(variant, Geometry(blocks, bounds, divisors, self._strides))

    def _grid(self, tile: LineTile | Variant, in_a_matrix: Sequence[int], batch: Sequence[int]) -> tuple[int, Divisors]:
        """How many blocks there are, and what takes the number of a group apart."""
        grid = [*batch, *in_a_matrix] if tile.interleaved else [*in_a_matrix, *batch]
        blocks = ceil_div(math.prod(grid), tile.stack)
        check_grid(blocks * tile.stack, self._target)
        return blocks, tuple(map(divisor, grid))

    def _operands(self, tile: LineTile) -> list[Slot]:
        operands = self._space.tiled_slots(tile.vector, tile.packed, ragged=False)
        for k in self._work.line_outputs:  # written an element at a time, and always masked
            operands[k] = Slot(operands[k].dtype, tuple(range(len(self._order))), by_lane=True, by_turn=True)
        return operands

    def _variant(self, tile: LineTile, turned: tuple[int, ...], even: bool, long: bool) -> Variant:
        operands = crosswise.marked(self._operands(tile), turned, tile.extents[0])
        facts = {"rank": len(self._order), "reduced": self._reduced, "even": even, "long": long}
        return self._work.variant(operands, walk="lines", **facts, **tile._asdict())
