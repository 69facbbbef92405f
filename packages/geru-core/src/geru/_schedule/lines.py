"""The kernels for a call that sums along the rows of the caller's matrix: the walk "lines".

The order of a sum follows from which thread holds which element. For a step, that depends on the shape and
strides of one matrix alone: never on the batch, nor on alignment, which only decides how wide accesses are.

The block shapes and register caps here come from sweeps on an H100 and an H200.
"""

import itertools
import math
from dataclasses import replace
from typing import NamedTuple

from geru._base.errors import Unsupported
from geru._base.positions import OUT, A
from geru._math.program import only_finish, primitives_of, without_finish
from geru._ops.problem import Operand
from geru._protocol.target import Target
from geru._schedule.pieces import Sizes
from geru._schedule.space import VECTOR_BYTES, Space, ceil_div, divisor, power_of_two
from geru._schedule.variant import Geometry, Slot, Variant
from geru._schedule.work import REGISTERS, Block, Launchable, Work

#: A line of up to this many elements stays in registers, and is read once.
RESIDENT = 1024
#: A reduction cuts its lines into segments until it has this many blocks, or each has only so many chunks.
ENOUGH_BLOCKS = 2048
MIN_CHUNKS = 4


class _Tile(NamedTuple):
    """The fields of `Variant` that the sizes decide."""

    vector: int
    packed: bool
    looped: bool
    across: int
    down: int
    unroll: int
    resident_blocks: int = 0
    ahead: int = 0


class Lines:
    """For one space, whose last axis is the one to reduce, and any sizes that have the same axes of length 1."""

    def __init__(self, space: Space, shape: Sizes, work: Work, target: Target, batch_invariant: bool = False) -> None:
        self._work, self._target, self._batch_invariant = work, target, batch_invariant
        #: Whether it is a step with gates or norms. Each thread then has much to do before it can touch its elements.
        self._has_gates = batch_invariant and not primitives_of(work.program).isdisjoint({"exp2", "rsqrt"})
        line, *others = reversed(range(len(shape)))
        if not batch_invariant:
            others.sort(key=lambda d: abs(space.axes[d][A]) if shape[d] > 1 else math.inf)
        kept, *batch = others
        is_along = shape[line] > 1 and (shape[kept] == 1 or abs(space.axes[line][A]) <= abs(space.axes[kept][A]))
        #: The caller's axes in the kernel's order, and which of its first two is reduced.
        self._order, self._reduced = ([line, kept, *batch], 0) if is_along else ([kept, line, *batch], 1)
        self._space = space = space.with_axes([space.axes[d] for d in self._order])

        (columns, rows), width = space.axes[:2], space.width
        matrices = [A] if work.out is None else [A, OUT]
        self._may_pack = width > 1 and all(columns[k] == 1 and rows[k] % width == 0 for k in matrices)
        if batch_invariant:  # complex elements are wide enough singly, and then alignment changes nothing at all
            self._may_pack &= not any(operand and operand.is_complex for operand in space.operands)
        else:
            self._may_pack &= all(space.alignment(k, width) for k in matrices)
        #: An index moves the matrix by the stride of the pool. The batch coordinate must not move it too.
        self._unpooled = space
        if work.index is not None:
            last = tuple(0 if k in (A, OUT) else stride for k, stride in enumerate(space.axes[-1]))
            self._unpooled = space.with_axes([*space.axes[:-1], last])
        self._variants: dict[tuple[object, ...], Variant] = {}

    def best_block(self, shape: Sizes) -> Block:
        """The best guess. A loop spreads a thread's set-up over many elements; without one, more turns must."""
        if shape[-1] > RESIDENT:
            return Block(128, 2)
        if self._has_gates and self._may_pack and self._space.itemsize <= 4:
            # Gates that vary along the line are worked out for each turn if it runs down the tile, and else just once.
            return Block(128, 8 // self._space.itemsize) if self._reduced else Block(32, 8)
        return Block(128, 4) if self._reduced else Block(64, 4)

    def reason(self, shape: Sizes) -> str:
        where = "across" if self._reduced else "along"
        how = "a block loops over each" if shape[-1] > RESIDENT else "each stays in registers"
        return f"a block must own whole rows to sum them; they run {where} memory, and {how}"

    def _tile(self, sizes: Sizes, block: Block) -> _Tile:
        (columns, rows), (threads, unroll), warp = sizes[:2], block, self._target.warp
        width, itemsize = self._space.width, self._space.itemsize
        packed, looped = self._may_pack and columns % width == 0, sizes[self._reduced] > RESIDENT
        most = min(width, 4) if self._reduced else 4
        vector = width if packed else max(1, min(most, power_of_two(columns) // warp))
        vectors, height = power_of_two(ceil_div(columns, vector)), power_of_two(rows)
        unroll = max(1, min(2 * unroll, unroll * VECTOR_BYTES // (vector * itemsize)))

        if self._reduced == 0:
            across = threads if looped else vectors
            unroll = min(unroll, height)
            down = max(1, min(threads // across, height // unroll), warp // across)
            tile = _Tile(vector, packed, looped, across, down, unroll)
            return self._kept_busy(tile) if self._has_gates and not looped else tile
        if looped:
            across = min(warp, vectors)
            return _Tile(vector, packed, looped, across, threads // across, unroll)
        # The line runs down the tile, and must fit in it. Eight threads abreast read 128 bytes in a row. Summing
        # across warps is what costs, so a thread takes as much of the line as 64 registers hold.
        unroll = min(unroll * (4 if packed and itemsize == 4 else 2), 16, height)
        down = height // unroll
        across = max(min(min(self._target.max_threads, max(threads, 8 * down)) // down, vectors), warp // down)
        tile = _Tile(vector, packed, looped, across, down, unroll)
        is_sparse = ceil_div(columns, across * vector) * math.prod(sizes[2:]) <= self._target.processors
        if self._has_gates and packed and is_sparse and across * down > warp and across > 1:
            # Some multiprocessors would idle. Narrower tiles share the work out, and leave every sum in its order.
            return tile._replace(across=across // 2)
        return self._kept_busy(tile) if self._batch_invariant else tile

    def _kept_busy(self, tile: _Tile) -> _Tile:
        """A step with gates, or whose lines run down the tile, computes for long with no load in flight."""
        itemsize, threads = self._space.itemsize, tile.across * tile.down
        if (itemsize == 2 or self._has_gates) and itemsize <= 4 and tile.unroll == 8:
            # Cap registers at 128. Left alone the compilers take up to 170, and too few blocks fit on an SM.
            tile = tile._replace(resident_blocks=max(1, REGISTERS // (128 * threads)))
        if self._reduced and tile.packed and self._target.prefetch_bytes:
            tile = tile._replace(ahead=self._target.prefetch_bytes // (threads * tile.unroll * tile.vector * itemsize))
            if (itemsize, tile.unroll, threads) == (4, 16, 128):
                # Cap registers so that three blocks fit on an SM; prefetching would otherwise leave room for two.
                tile = tile._replace(resident_blocks=3)
        return tile

    def launches(self, shape: Sizes, block: Block, slots: int = 0) -> tuple[list[Launchable], int]:
        """One launch; or two, and the elements of workspace that each line output then needs.

        The first of two writes partial totals in place of the line outputs. The second takes those, then the
        line outputs, then the length of a line.
        """
        sizes, reduced, kept = tuple([shape[d] for d in self._order]), self._reduced, 1 - self._reduced
        tile = self._tile(sizes, block)
        extents = tile.across * tile.vector, tile.down * tile.unroll
        chunks = max(1, ceil_div(sizes[reduced], extents[reduced]))
        grid = [ceil_div(sizes[kept], extents[kept]), 1, *sizes[2:]]
        if not self._batch_invariant and self._work.out is not None:
            per_block = max(MIN_CHUNKS, ceil_div(chunks, ceil_div(ENOUGH_BLOCKS, math.prod(grid))))
            grid[1], chunks = ceil_div(chunks, per_block), min(chunks, per_block)
        if math.prod(grid) > self._target.max_blocks:
            raise Unsupported(f"a grid cannot hold {math.prod(grid)} blocks; split the batch")

        finishing: list[Launchable] = []
        space, workspace = self._space, 0
        if is_segmented := grid[1] > 1:
            space, finishing, workspace = self._segmented(sizes, grid[1], block)
        strides = (space if is_segmented else self._unpooled).strides
        bounds = sizes[0], sizes[1], chunks, slots, space.axes[-1][A]
        is_even = sizes[reduced] == grid[1] * chunks * extents[reduced] and sizes[kept] == grid[0] * extents[kept]
        is_long = max(map(abs, itertools.chain(bounds, *strides))) >= 1 << 31
        key = tile, is_even, is_long, is_segmented
        variant = self._variants.get(key) or self._variants.setdefault(key, self._variant(space, *key))
        geometry = Geometry(math.prod(grid), bounds, tuple(map(divisor, grid)), strides)
        return [Launchable(variant, geometry), *finishing], workspace

    def _operands(self, space: Space, tile: _Tile) -> list[Slot]:
        operands = space.tiled_slots(tile.vector, tile.packed, ragged=False)
        for k in self._work.line_outputs:  # written an element at a time, and always masked
            operands[k] = Slot(operands[k].dtype, tuple(range(len(space.axes))), by_lane=True, by_turn=True)
        return operands

    def _variant(self, space: Space, tile: _Tile, even: bool, long: bool, is_segmented: bool) -> Variant:
        work, rank, operands = self._work, len(space.axes), self._operands(space, tile)
        work = replace(work, program=without_finish(work.program)) if is_segmented else work
        return work.variant(
            operands, walk="lines", rank=rank, reduced=self._reduced, even=even, long=long, **tile._asdict()
        )

    def _segmented(self, sizes: Sizes, segments: int, block: Block) -> tuple[Space, list[Launchable], int]:
        """The space with partial totals as its line outputs, the launch that finishes those, and how many there are."""
        space, outputs, reduced = self._space, self._work.line_outputs, self._reduced
        partial = Operand(shape=(), strides=(), dtype=self._work.real)
        count, steps = segments, []  # a line's partial totals are neighbours
        for d, size in enumerate(sizes):
            steps.append(1 if d == reduced else count)
            count *= 1 if d == reduced else size

        by_axis = list(zip(space.axes, steps, strict=True))
        writing = Space(
            tuple(tuple(step if k in outputs else stride for k, stride in enumerate(axis)) for axis, step in by_axis),
            tuple(partial if k in outputs else operand for k, operand in enumerate(space.operands)),
            space.origins,
        )
        axes = [(*[step] * len(outputs), *(axis[k] for k in outputs), 0) for axis, step in by_axis]
        axes.append(axes.pop(reduced))
        operands = (*[partial] * len(outputs), *(space.operands[k] for k in outputs), None)
        shape = (*sizes[:reduced], *sizes[reduced + 1 :], segments)
        finals = tuple(range(len(outputs), 2 * len(outputs)))
        work = Work(self._work.real, only_finish(self._work.program, len(operands) - 1), None, finals)
        finishing = Lines(Space(tuple(axes), operands, (0,) * len(operands)), shape, work, self._target)
        # A multiple of 4 starts each output's share of the workspace on a 16-byte boundary.
        return writing, finishing.launches(shape, block)[0], ceil_div(count, 4) * 4
