"""The shapes of block for the walk "lines".

The order of a sum follows from which thread holds which element. For a step, that depends on the shape and
strides of one matrix alone: never on the batch, nor on alignment, which only decides how wide accesses are.

The block shapes and register caps here come from sweeps on an H100 and an H200.
"""

import math

from geru._base.positions import OUT, A
from geru._math.program import inputs_of, primitives_of
from geru._protocol.target import Target
from geru._schedule import crosswise, loops, snug
from geru._schedule.holdings import Holdings
from geru._schedule.pieces import Sizes
from geru._schedule.space import VECTOR_BYTES, Space, ceil_div, power_of_two
from geru._schedule.variant import Tokens
from geru._schedule.work import Block, LineTile, Work, blocks_that_fit

#: A line of up to this many elements stays in registers, and is read once.
RESIDENT = 1024
#: Lines that run down the tile stay there only up to this length, if their elements have 8 bytes or more, or if they
#: are this many and of single 16-bit elements. Longer ones would take so many registers that few blocks fit.
RESIDENT_DOWN, MANY_LINES = 256, 48
#: If such a line has more bytes than this, even reading it twice is faster than spilling it from registers.
BYTES_RESIDENT_DOWN = 8 << 10
#: An H200 starts about one block in a nanosecond, and in that time its memory moves 4 KiB. A block that reads and
#: writes this much of the matrix leaves a margin of two.
LEAST_BLOCK_BYTES = 4 << 10
#: A block grows to reach `LEAST_BLOCK_BYTES`, up to this many threads.
MOST_THREADS = 256
#: A block takes at least this many lines that run along memory. With fewer it would load more of the vectors than of
#: the matrix.
LEAST_LINES = 4
CACHE_LINE_BYTES = 128
#: With a probe a longer line would be read twice, so it stays in registers if a thread's operands need no more than
#: this many. The compiler does not hold them all at once.
REGISTERS_OF_A_LONG_LINE = 160
#: A tile of whole vectors is a power of two long. If a line fills less of it than this, a snug tile is faster.
LEAST_FILL = 0.65
#: An element with no neighbour within this many elements is scattered.
NEAR = 4


class LineTiles:
    """For a space in the kernel's order, of which axis `reduced` is summed."""

    def __init__(
        self, space: Space, reduced: int, work: Work, target: Target, batch_invariant: bool, tokens: Tokens | None
    ) -> None:
        self._space, self._reduced, self._target, self._batch_invariant = space, reduced, target, batch_invariant
        program, self._holds = work.program, Holdings.of(space, reduced, work)
        #: Whether it is a step with gates or norms. Each thread then has much to do before it can touch its elements.
        self._has_gates = batch_invariant and not primitives_of(program).isdisjoint({"exp2", "rsqrt"})
        self._crosswise = () if batch_invariant or work.out is None else crosswise.crosswise_operands(space, work)
        (columns, rows), matrices = space.axes[:2], [A] if work.out is None else [A, OUT]
        self._crosswise_block = crosswise.best_block(space, self._crosswise, work, target)
        #: The longest vector with which every row starts.
        self._widest = space.widest_vector(matrices)
        if batch_invariant:  # complex elements are wide enough singly, and then alignment changes nothing at all
            is_real = not any(operand and operand.is_complex for operand in space.operands)
            may_pack = is_real and all(columns[k] == 1 for k in matrices)
            self._widest = math.gcd(space.width, *(rows[k] for k in matrices)) if may_pack else 1
        # A scan is limited by arithmetic, so it is snug unless it fills a tile of vectors. Other calls on 16-bit
        # elements are too slow without vectors.
        self._least_fill = 1 if tokens else LEAST_FILL if space.itemsize > 2 else 0

        has_runs = target.fits_tiles and columns[A] == 1
        is_one_pass = not (program.probe.results or program.norms.results) and A in inputs_of(program.main)
        self._may_prefetch_in_a_loop = has_runs and is_one_pass and target.prefetch_bytes > 0
        #: Whether a block passes twice along lines that are runs of memory.
        self._rereads = has_runs and bool(program.probe.results) and not reduced
        has_sums = bool(program.reductions or program.probe_reductions)
        is_summed_down = has_runs and has_sums and reduced == 1 and not tokens and not self._crosswise
        self._is_summed_singly_down = is_summed_down and space.itemsize == 2 and self._widest == 1
        self._longest_resident = RESIDENT
        if is_summed_down and space.itemsize > 4:  # the limit is higher if a loop would read the line twice
            self._longest_resident = RESIDENT_DOWN if is_one_pass else BYTES_RESIDENT_DOWN // space.itemsize
        if self._rereads and space.itemsize > 2:
            in_a_thread = REGISTERS_OF_A_LONG_LINE // (self._holds.words * (self._holds.full + self._holds.along))
            self._longest_resident = max(RESIDENT, snug.MOST_SHARERS * min(in_a_thread, 32 // self._holds.words))

    def is_looped(self, sizes: Sizes) -> bool:
        """Whether a line is too long to stay in registers."""
        if self._is_summed_singly_down and sizes[0] >= MANY_LINES:
            return sizes[1] > RESIDENT_DOWN
        return sizes[self._reduced] > self._longest_resident

    def _has_long_lines(self, sizes: Sizes) -> bool:
        return sizes[self._reduced] * self._space.itemsize >= loops.LONG_LINE_BYTES

    def best_block(self, sizes: Sizes) -> Block:
        """The best guess. A loop spreads a thread's set-up over many elements; without one, more turns must."""
        if self.is_snug(sizes):
            return snug.BLOCK
        if self.crosswise(sizes, self._crosswise_block):
            return self._crosswise_block
        if self.is_looped(sizes):
            if self._rereads and not self._has_long_lines(sizes):
                # With fewer lines under way at once, more are still in L2 the second time.
                return Block(256, 4 if self._space.itemsize == 2 else 2)
            return Block(128, LEAST_LINES if self._batch_invariant else 2)
        if self._has_gates and self._widest == self._space.width and self._space.itemsize <= 4:
            # Gates that vary along the line are worked out for each turn if it runs down the tile, and else just once.
            return Block(128, 8 // self._space.itemsize) if self._reduced else Block(32, 8)
        return Block(128, 4) if self._reduced else Block(64, 4)

    def is_snug(self, sizes: Sizes) -> bool:
        """Whether `snug.py` shapes the tile: if lines stay in registers, and whole vectors cannot serve them well."""
        length = sizes[self._reduced]
        if not self._target.fits_tiles or self.is_looped(sizes):
            return False
        if self._crosswise:
            return min(sizes[:2]) < crosswise.LEAST_SIDE
        if length > RESIDENT or length < self._least_fill * power_of_two(length):
            return True
        return math.gcd(self._widest, sizes[0]) < max(2, self._space.width)

    def _snug_tile(self, sizes: Sizes, block: Block, may_stack: bool = True) -> LineTile:
        columns, rows, *batch = (abs(stride) for stride in self._space.strides[self._space.matrices[-1]])
        finest = min((stride for stride in (columns, rows) if stride), default=1)
        lies = snug.Arrangement(
            self._space.itemsize,
            self._reduced,
            is_scattered=finest > NEAR,
            is_interleaved=bool(batch) and 0 < batch[0] < finest,
        )
        return snug.snug_tile(sizes, lies, self._holds, block, self._space.is_large(sizes), may_stack)

    def crosswise(self, sizes: Sizes, block: Block) -> tuple[int, ...]:
        """The positions of the operands that a tile of this block loads crosswise."""
        is_used = crosswise.crosswise_tile(self._space, self._crosswise, sizes, block, self._target.warp)
        return self._crosswise if is_used and not self.is_snug(sizes) else ()

    def tile(self, sizes: Sizes, block: Block) -> LineTile:
        if self.is_snug(sizes):
            return self._snug_tile(sizes, block)
        if square := crosswise.crosswise_tile(self._space, self._crosswise, sizes, block, self._target.warp):
            resident_blocks = crosswise.resident_blocks(square, self._target, is_looped=True)
            return LineTile(*square, looped=True, resident_blocks=resident_blocks)
        tile = self._fitted(sizes, block)
        if tile.looped:
            return self._in_a_loop(tile, sizes, block)
        tile = self._whole_warps(self._large_enough(tile, sizes))
        if tile.stack > 1 or not (self._batch_invariant if self._reduced else self._has_gates):
            return tile
        is_sparse = ceil_div(sizes[0], tile.extents[0]) * math.prod(sizes[2:]) <= self._target.processors
        may_narrow = self._reduced and tile.packed and tile.across * tile.down > self._target.warp and tile.across > 1
        if self._has_gates and is_sparse and may_narrow:
            # Some multiprocessors would idle. Narrower tiles share the work out, and leave every sum in its order.
            return tile._replace(across=tile.across // 2)
        return self._kept_busy(tile)

    def tile_of_a_scan(self, sizes: Sizes, block: Block, is_packed: bool) -> LineTile:
        """A scan's blocks last for many tokens, so small ones do no harm, as long as they fill a warp.

        Packed entries differ in their counts of tokens, and so cannot keep in step in a stack.
        """
        if self.is_snug(sizes):
            return self._snug_tile(sizes, block, may_stack=not is_packed)
        tile = self._fitted(sizes, block)
        if self._target.fits_tiles and not is_packed and tile.across * tile.down < self._target.warp:
            return tile._replace(stack=snug.BLOCK.threads // (tile.across * tile.down))
        return self._whole_warps(tile)

    def _in_a_loop(self, tile: LineTile, sizes: Sizes, block: Block) -> LineTile:
        itemsize = self._space.itemsize
        if self._target.fits_tiles and not tile.packed:
            has_many_vectors = self._holds.along > loops.MOST_VECTORS
            has_costly_columns = self._has_gates or has_many_vectors or self._has_long_lines(sizes)
            tile = loops.of_single_elements(tile, sizes, block, itemsize, self._reduced, has_costly_columns)
        return tile._replace(ahead=int(self._may_prefetch_in_a_loop and loops.gains_by_prefetching(tile, itemsize)))

    def _fitted(self, sizes: Sizes, block: Block) -> LineTile:
        """A tile that is no larger than the matrix needs, and so may have less than a warp of threads."""
        (columns, rows), (threads, unroll), warp = sizes[:2], block, self._target.warp
        width, itemsize, looped = self._space.width, self._space.itemsize, self.is_looped(sizes)
        singly = max(1, min(min(width, 4) if self._reduced else 4, power_of_two(columns) // warp))
        together = math.gcd(self._widest, columns)
        packed = together > 1 and (together == width or together >= singly)
        vector = together if packed else singly
        vectors, height = power_of_two(ceil_div(columns, vector)), power_of_two(rows)
        unroll = max(2, min(2 * unroll, unroll * VECTOR_BYTES // (vector * itemsize)))
        if self._reduced and not looped:
            # The line runs down the tile, and must fit in it. Summing across warps is what costs, so a thread takes
            # as much of the line as 64 registers hold.
            unroll = min(unroll * (4 if packed and itemsize == 4 else 2), 16)
        # Where rows are short, enough threads stand above each other for a turn to cover a line of the cache.
        unroll = min(unroll, height, max(2 if packed else 4, height * vectors * vector * itemsize // CACHE_LINE_BYTES))

        if self._reduced == 0:
            across = threads if looped else vectors
            down = max(threads // across, 1 if looped else min(LEAST_LINES // unroll, MOST_THREADS // across), 1)
            down = min(down, height // unroll)
        elif looped:
            across = min(warp, vectors)
            down = threads // across
        else:  # eight threads abreast read 128 bytes in a row
            down = height // unroll
            across = max(1, min(min(self._target.max_threads, max(threads, 8 * down)) // down, vectors))
        return LineTile(across, down, unroll, vector, packed, looped)

    def _large_enough(self, tile: LineTile, sizes: Sizes) -> LineTile:
        """Grow a tile to `LEAST_BLOCK_BYTES`, by more lines and then by more matrices. No sum changes its order."""
        kept, (width, height) = 1 - self._reduced, tile.extents
        least = LEAST_BLOCK_BYTES * (1 if sizes[0] % width == 0 else 2)  # up to half of the tile may not exist
        factor = max(
            1, min(least // (width * height * self._space.itemsize), MOST_THREADS // (tile.across * tile.down))
        )
        wider = max(1, min(factor, power_of_two(sizes[kept]) // tile.extents[kept]))
        return self._with_more_lines(tile, wider)._replace(stack=factor // wider if self._target.stacks else 1)

    def _whole_warps(self, tile: LineTile) -> LineTile:
        return self._with_more_lines(tile, max(1, self._target.warp // (tile.across * tile.down * tile.stack)))

    def _with_more_lines(self, tile: LineTile, factor: int) -> LineTile:
        return tile._replace(across=tile.across * factor) if self._reduced else tile._replace(down=tile.down * factor)

    def _kept_busy(self, tile: LineTile) -> LineTile:
        """Add register caps and prefetching, which keep memory busy.

        A step with gates, or whose lines run down the tile, computes for long with no load in flight.
        """
        itemsize, threads = self._space.itemsize, tile.across * tile.down
        if (itemsize == 2 or self._has_gates) and itemsize <= 4 and tile.unroll == 8:
            # Cap registers at 128. Left alone the compilers take up to 170, and too few blocks fit on an SM.
            tile = tile._replace(resident_blocks=blocks_that_fit(threads, 128))
        if self._reduced and tile.packed and self._target.prefetch_bytes:
            tile = tile._replace(ahead=self._target.prefetch_bytes // (threads * tile.unroll * tile.vector * itemsize))
            if (itemsize, tile.unroll, threads) == (4, 16, 128):
                # Cap registers so that three blocks fit on an SM; prefetching would otherwise leave room for two.
                tile = tile._replace(resident_blocks=3)
        return tile
