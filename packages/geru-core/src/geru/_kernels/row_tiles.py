"""The tiles of the `recurrent` family, which hold whole rows of the caller's matrix.

The order of a sum follows from which thread holds which element. For a step, that depends on the shape and strides of
one matrix alone: never on the batch, nor on alignment, which only decides how wide the accesses are.
The shapes and the register caps here come from sweeps on an H100 and an H200.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from geru._base.positions import OUT, A
from geru._ir.program import formulas_of, inputs_of, primitives_of
from geru._kernels.job import TUNED_BLOCKS, Job, KernelConfig
from geru._kernels.sizes import CACHE_LINE_BYTES, VECTOR_BYTES, blocks_that_fit, ceil_div, common_vector, power_of_two
from geru._kernels.specs import Tile
from geru._ops.recipe import parse

#: A row of up to this many elements stays in registers, and is read once.
LONGEST_IN_REGISTERS = 1024
#: An H200 starts about one block in a nanosecond, and in that time its memory moves 4 KiB. A block that reads and
#: writes this much of the matrix leaves a margin of two.
LEAST_BLOCK_BYTES = 4 << 10
#: A block grows to reach that, up to this many threads. No more than this share one row, either.
MOST_THREADS = 256
#: A block takes at least this many rows. With fewer it would load more of the vectors than of the matrix.
LEAST_ROWS = 4


@dataclass(frozen=True)
class RecurrentConfig(KernelConfig):
    family = "recurrent"
    #: A tile has fewer threads and rows than these if the matrix is small, and more if a row must fit in it.
    threads: int
    rows_per_thread: int
    #: Whether the tile is cut to a row's length, and not rounded up to a power of two.
    static_n: bool = False
    #: With `static_n`, whether it is cut to three times a power of two. Only such a tile keeps its vectors.
    threefold: bool = False


class Block(NamedTuple):
    """The fields of `RecurrentSpec` that say how a block works."""

    tile: Tile
    groups_per_block: int = 1
    looped: bool = False
    static_n: bool = False
    min_blocks_per_sm: int = 0
    prefetch_distance: int = 0


class RowTiles:
    """For a job whose axes are in the kernel's order. Rows are the caller's, and run along `reduced_axis`."""

    def __init__(self, job: Job, reduced_axis: int) -> None:
        space, parsed = job.space, parse(job.problem.recipe)
        self._job, self._space, self._is_column_major = job, space, reduced_axis == 1
        self._length, self._rows = space.shape[reduced_axis], space.shape[1 - reduced_axis]
        self._is_step, self._is_scan = parsed.operation.batch_invariant, parsed.has_tokens
        #: A packed scan's entries differ in their counts of tokens, and so cannot keep in step within a block.
        self._may_group = parsed.offsets is None
        #: Whether it is a step with gates or norms. Each thread then has much to do before it can touch its elements.
        self._has_gates = self._is_step and not primitives_of(job.program).isdisjoint({"exp2", "rsqrt"})

        matrices = [space.tensors[k] for k in ([A] if job.out is None else [A, OUT])]
        if not self._is_step:
            widest = space.widest_vector([A] if job.out is None else [A, OUT])
        elif any(t.is_complex for t in space.tensors) or any(t.strides[0] != 1 for t in matrices):
            widest = 1  # complex elements are wide enough as scalars, and then alignment changes nothing at all
        else:
            widest = common_vector(space.full_vector, *(t.strides[1] for t in matrices))
        #: The longest vector of which every run of memory has a whole number.
        self._vector = common_vector(max(1, widest), space.shape[0])

        # In a column-major matrix, longer rows of wide elements would take so many registers that few blocks fit.
        is_crowded = self._is_column_major and not self._is_scan and space.itemsize > 4
        self._is_looped = self._length > LONGEST_IN_REGISTERS * 4 // (space.itemsize if is_crowded else 4)

    def candidates(self) -> list[RecurrentConfig]:
        rounded = [RecurrentConfig(*block) for block in (*self._best_blocks(), *TUNED_BLOCKS)]
        # A scan's blocks last long. Small ones leave fewer multiprocessors idle at the end.
        blocks = [(32, 12)] * (self._is_scan and not self._is_looped) + [(128, 12), (128, 4), (256, 12)]
        static = [RecurrentConfig(*block, static_n=True) for block in blocks]
        if self._is_looped:
            return list(dict.fromkeys(static + rounded if self._is_worth_holding() else rounded))
        if not self._fills_vectors():
            return list(dict.fromkeys(static + rounded))
        # Cutting a row-major tile to three quarters halves each thread's rows, so the best starts with many.
        uncut = rounded if self._is_column_major else [RecurrentConfig(32, 8), *rounded]
        threefold = [replace(own, static_n=True, threefold=True) for own in uncut if self._can_be_threefold(own)]
        return list(dict.fromkeys(threefold + rounded + static))

    def block(self, config: RecurrentConfig) -> Block:
        if config.threefold:
            block = self.block(RecurrentConfig(config.threads, config.rows_per_thread))
            return block._replace(tile=self._threefold(block.tile), min_blocks_per_sm=block.min_blocks_per_sm * 4 // 3)
        if config.static_n:
            block = self._static(config)
        elif self._is_looped:
            tile = self._rounded(config)
            return Block(tile, looped=True, prefetch_distance=int(self._gains_by_prefetching(tile)))
        elif self._is_scan:  # its blocks last for many tokens, so small ones do no harm
            block = self._whole_warps(Block(self._rounded(config)))
        else:
            return self._kept_busy(self._whole_warps(self._large_enough(self._rounded(config))))
        return self._capped_for_a_scan(block)

    def _best_blocks(self) -> list[tuple[int, int]]:
        """Threads, and rows for each. A loop spreads a thread's set-up over many elements, and else its rows must."""
        space, itemsize = self._space, self._space.itemsize
        if self._is_looped:
            return [(128, LEAST_ROWS if self._is_step else 2)]
        if itemsize <= 4 and self._is_column_major:
            few_rows = (128, 8 // itemsize)  # each of a thread's rows repeats the work that a column has
            if self._is_scan:  # the second is for a backend that is slow to sum across warps
                return [few_rows, (32, 8)]
            if self._has_gates and self._vector == space.full_vector:
                return [few_rows]
        elif itemsize <= 4 and self._is_scan:  # many rows share that work
            fills_the_card = math.prod(space.shape[1:-1]) >= 64 * self._job.device.processors
            if not fills_the_card:
                return [(32, 4)]
            return [(32, 16), (32, 8)] if itemsize == 4 else [(32, 8)]
        return [(128, 4) if self._is_column_major else (64, 4)]

    def _fills_vectors(self) -> bool:
        """Whether a power of two of whole vectors suits the rows. A scan is limited by arithmetic, and must fill it."""
        if self._vector < max(2, self._space.full_vector):
            return False
        if self._is_scan:
            return self._length == power_of_two(self._length) and self._length * self._rows >= 256
        return self._space.itemsize == 2 or 100 * self._length >= 65 * power_of_two(self._length)

    def _can_be_threefold(self, config: RecurrentConfig) -> bool:
        """Instructions limit a 16-bit step, so it cannot afford idle threads and masks on rows of 96, 192 and so on."""
        if not self._is_step or self._is_scan or self._space.itemsize != 2:
            return False
        tile = self._rounded(config)
        can_shrink = tile.rows_per_thread % 4 == 0 and (self._is_column_major or tile.threads_n > 1)
        return can_shrink and 4 * self._length == 3 * power_of_two(self._length)

    def _threefold(self, tile: Tile) -> Tile:
        """The same threads, on the same rows of the caller's matrix, but on three quarters of the columns."""
        if self._is_column_major:
            return replace(tile, rows_per_thread=tile.rows_per_thread // 4 * 3)
        vector = tile.vector // 2 * 3  # three runs of half a vector
        return Tile(tile.threads_n // 2, tile.threads_m * 2, tile.rows_per_thread // 2, vector, True, runs=3)

    def _is_worth_holding(self) -> bool:
        """Whether a long row should stay in registers all the same. With a probe, a loop would read it twice."""
        itemsize, is_contiguous = self._space.itemsize, self._space.tensors[A].strides[0] == 1
        if not (self._job.program.probe.results and is_contiguous and itemsize > 2) or self._is_column_major:
            return False
        most = min(160 // self._registers(1, 1, with_totals=False), 128 // itemsize)
        return self._length <= MOST_THREADS * most

    def _registers(self, elements: int, rows: int, with_totals: bool = True) -> int:
        """An estimate of what a thread's operands take, if it holds so many elements in each of so many rows."""
        program, space, along = self._job.program, self._space, int(self._is_column_major)
        strides = [space.strides[k] for k in inputs_of(*formulas_of(program))]
        varies = [(bool(own[along]), bool(own[1 - along])) for own in strides]
        totals = ceil_div(len(program.probe_reductions + program.reductions), 1 + space.tensors[A].is_complex)
        in_a_row = max(1, varies.count((True, True))) * elements + (varies.count((False, True)) + totals) * with_totals
        return ceil_div(space.itemsize, 4) * (varies.count((True, False)) * elements + in_a_row * rows)

    def _static(self, config: RecurrentConfig) -> Block:
        """Scalar accesses make instructions the limit, and not memory.

        So few threads share a row, which saves shuffles, and each takes as many rows as its registers hold, which
        spreads its set-up. Only a large call gets a tile of its exact size. The others share a few kernels.
        """
        itemsize, is_large, length = self._space.itemsize, self._space.is_large, max(1, self._length)

        def threads_with(registers: int) -> int:
            return power_of_two(ceil_div(length, ceil_div(registers, ceil_div(itemsize, 4))), most=MOST_THREADS)

        if self._is_column_major:  # more than 32 leave few threads side by side, and are only better than spilling
            per_row = max(min(threads_with(16), 32), threads_with(36))
        else:  # each store of a row's threads should fill a sector of 32 bytes
            per_row = max(threads_with(10), power_of_two(length, most=min(8, 32 // itemsize)))
        elements = int(ceil_div(length, per_row)) if is_large else power_of_two(ceil_div(length, per_row))

        budget, most_rows = 124 if itemsize == 16 else 88, config.rows_per_thread
        while most_rows > 1 and self._registers(elements, most_rows) > budget:
            most_rows -= 1
        side_by_side = power_of_two(ceil_div(self._rows, most_rows), most=self._job.device.max_threads)
        if self._is_column_major:  # neighbouring threads should hold neighbours in memory
            side_by_side = max(side_by_side, power_of_two(self._rows, most=8))
        threads = max(
            config.threads, per_row * (min(16, MOST_THREADS // per_row, side_by_side) if self._is_column_major else 1)
        )
        side_by_side = min(threads // per_row, side_by_side)
        if not self._may_group:
            side_by_side = max(side_by_side, self._job.device.warp // per_row)
            threads = per_row * side_by_side
        rows = int(ceil_div(self._rows, side_by_side * ceil_div(self._rows, side_by_side * most_rows)))
        rows = rows if is_large else min(power_of_two(rows), power_of_two(most_rows + 1) // 2)

        shape = (
            (side_by_side, per_row, elements, rows)
            if self._is_column_major
            else (per_row, side_by_side, rows, elements)
        )
        # A cap on registers that makes a thread spill costs far more than a block less on each multiprocessor.
        cap = 128 if self._registers(elements, rows) <= 88 or threads > 128 else 168
        return Block(
            Tile(*shape, vectorized=False),
            groups_per_block=threads // (per_row * side_by_side),
            static_n=is_large and self._length > 0,
            min_blocks_per_sm=blocks_that_fit(threads, cap),
        )

    def _rounded(self, config: RecurrentConfig) -> Tile:
        """A tile of powers of two that is no larger than the matrix needs, and so may have less than a warp."""
        space, device, threads, looped = self._space, self._job.device, config.threads, self._is_looped
        columns, height = (power_of_two(size, most=1 << 12) for size in space.shape[:2])
        scalars = max(1, min(min(space.full_vector, 4) if self._is_column_major else 4, columns // device.warp))
        vectorized = self._vector > 1 and (self._vector == space.full_vector or self._vector >= scalars)
        if looped and space.itemsize == 2 and not self._is_column_major:
            scalars = device.max_scalars
        vector = self._vector if vectorized else scalars
        vectors, vector_bytes = max(1, columns // vector), vector * space.itemsize

        rows = max(2, min(2 * config.rows_per_thread, config.rows_per_thread * VECTOR_BYTES // vector_bytes))
        if self._is_column_major and not looped:
            # The sum runs down the tile, and must fit in it. Summing across warps is what costs, so a thread takes as
            # much of it as 64 registers hold, and in a scan up to twice that.
            rows = min(rows * (4 if vectorized and space.itemsize == 4 else 2), 32 if self._is_scan else 16)
        # Where runs of memory are short, enough threads stand above each other for a load to cover a cache line.
        rows = min(rows, height, max(2 if vectorized else 4, height * vectors * vector_bytes // CACHE_LINE_BYTES))
        if not self._is_column_major:
            threads_n = threads if looped else vectors
            least = 1 if looped else min(LEAST_ROWS // rows, MOST_THREADS // threads_n)
            threads_m = min(max(threads // threads_n, least, 1), height // rows)
        elif looped:
            threads_n = min(device.warp, vectors)
            threads_m = threads // threads_n
        else:  # eight threads side by side read a cache line
            threads_m = height // rows
            threads_n = max(1, min(min(device.max_threads, max(threads, 8 * threads_m)) // threads_m, vectors))
        return Tile(threads_n, threads_m, rows, vector, vectorized)

    def _with_more_rows(self, tile: Tile, factor: int) -> Tile:
        if self._is_column_major:
            return replace(tile, threads_n=tile.threads_n * factor)
        return replace(tile, threads_m=tile.threads_m * factor)

    def _large_enough(self, tile: Tile) -> Block:
        """Grow a block to `LEAST_BLOCK_BYTES`, by more rows and then by more matrices. No sum changes its order."""
        least = LEAST_BLOCK_BYTES * (1 if self._space.shape[0] % tile.n == 0 else 2)  # half of it may not exist
        factor = max(1, min(least // (tile.n * tile.m * self._space.itemsize), MOST_THREADS // tile.threads))
        rows = tile.n if self._is_column_major else tile.m
        more = max(1, power_of_two(self._rows, most=factor * rows) // rows)
        return Block(self._with_more_rows(tile, more), groups_per_block=factor // more)

    def _whole_warps(self, block: Block) -> Block:
        missing = self._job.device.warp // (block.tile.threads * block.groups_per_block)
        return block._replace(tile=self._with_more_rows(block.tile, max(1, missing)))

    def _kept_busy(self, block: Block) -> Block:
        """A step computes for long with no load in flight."""
        tile, space, device, itemsize = block.tile, self._space, self._job.device, self._space.itemsize
        if block.groups_per_block > 1 or not self._is_step:
            return block
        may_narrow = self._has_gates and self._is_column_major and tile.vectorized and tile.threads > device.warp
        blocks = ceil_div(space.shape[0], tile.n) * math.prod(space.shape[2:])
        if may_narrow and tile.threads_n > 1 and blocks <= device.processors:
            # Some multiprocessors would idle. Narrower tiles share the work out, and leave every sum in its order.
            return Block(replace(tile, threads_n=tile.threads_n // 2))
        if (itemsize == 2 or self._has_gates) and itemsize <= 4:
            block = block._replace(min_blocks_per_sm=self._blocks_of_a_step(tile))
        if self._is_column_major and tile.vectorized and device.prefetch_bytes:
            block = block._replace(prefetch_distance=device.prefetch_bytes // (tile.n * tile.m * itemsize))
            if (itemsize, tile.rows_per_thread, tile.threads) == (4, 16, 128):  # prefetching would leave room for two
                block = block._replace(min_blocks_per_sm=3)
        return block

    def _blocks_of_a_step(self, tile: Tile) -> int:
        """Its `min_blocks_per_sm`. Left alone the compilers take up to 170 registers, and too few blocks fit."""
        if tile.rows_per_thread == 8:
            return blocks_that_fit(tile.threads, 128)
        # A thread that needs about 64 is held to those, unless it has both gates and 16-bit elements, and would spill.
        would_spill = self._has_gates and self._space.itemsize == 2
        if self._is_column_major or not tile.vectorized or would_spill:
            return 0
        return blocks_that_fit(tile.threads, 64) if 48 < self._registers(tile.vector, tile.rows_per_thread) < 72 else 0

    def _gains_by_prefetching(self, tile: Tile) -> bool:
        """Whether a loop asks L2 for its next tile. Whole vectors of wider elements keep memory busy without that."""
        program, space = self._job.program, self._space
        is_one_pass = not (program.probe.results or program.norms.results) and A in inputs_of(program.main)
        may_prefetch = is_one_pass and self._job.device.prefetch_bytes > 0 and space.tensors[A].strides[0] == 1
        return may_prefetch and (space.itemsize == 2 or not tile.vectorized)

    def _capped_for_a_scan(self, block: Block) -> Block:
        """Each token waits for its loads and its sums, so many warps must fit. Uncapped, a thread takes 250."""
        tile, itemsize = block.tile, self._space.itemsize
        if block.min_blocks_per_sm or itemsize > 4 or tile.rows_per_thread * tile.vector > 64:
            return block
        # With 128 they would spill if a vector is of 16-bit elements, or if a thread has 16 rows and either stores
        # them after each token or applies pending updates to them.
        has_more_to_do = self._job.store is not None or bool(self._job.program.loop.results)
        is_crowded = has_more_to_do and not self._is_column_major and tile.rows_per_thread == 16
        registers = 168 if itemsize == 2 or is_crowded else 128
        return block._replace(min_blocks_per_sm=blocks_that_fit(tile.threads, registers))
