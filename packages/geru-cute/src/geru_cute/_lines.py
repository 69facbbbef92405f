"""The "lines" walk. A block owns some lines of the matrix: it can sum along them, use the sums, and sum again."""

from collections.abc import Callable, Sequence
from typing import Any

from cutlass import Boolean, Int32, Int64, cute

from geru.toolkit import Formula, Slot, Variant
from geru_cute._memory import Coord, Results
from geru_cute._primitives import PART_TYPES, TABLE, evaluate
from geru_cute._tile import Tile
from geru_cute._walk import Walk, repeat, unravel, when

WARP = 32
COMBINE = {"sum": TABLE["add"], "max": TABLE["max"], "min": TABLE["min"]}


def sharers(v: Variant) -> tuple[int, int]:
    """`(first, end)`: threads share a line if their numbers differ only in the bits from `first` up to below `end`."""
    return (v.across, v.threads) if v.reduced else (1, v.across)


def pairwise(combine: Callable[[Any, Any], Any], values: list[Any]) -> Any:
    """Neighbours first, as the shuffles do. The order then does not depend on where one warp ends."""
    half = len(values) // 2
    return combine(pairwise(combine, values[:half]), pairwise(combine, values[half:])) if half else values[0]


class Pass:
    """One pass along a block's lines, with a total for each line that the thread has a part in."""

    def __init__(self, v: Variant, formula: Formula, reductions: Sequence[str], lines: int) -> None:
        self.v, self.formula, self.reductions, self.lines = v, formula, reductions, range(lines)
        self.totals = cute.make_rmem_tensor((lines, max(1, len(reductions))), PART_TYPES[v.real])
        for k, op in enumerate(reductions):
            self.totals[None, k].fill(v.program.identity(op))

    def of_line(self, line: int) -> list[Any]:
        return [self.totals[line, k] for k in range(len(self.reductions))]

    def reader(self) -> Callable[[Coord, int], Any]:
        """What gives the totals, as they are now, for the line through an element."""
        values = [self.of_line(line) for line in self.lines]
        return lambda coord, k: values[coord[1 - self.v.reduced]][k]

    def visit(self, band: "Band", tile: Tile, read: Any, norms: Sequence[Any], probed: "Pass | None") -> None:
        """Evaluate one tile, store it if this pass does, and add its terms, the last results, to the totals."""
        v = self.v
        coords = [coord for coord in tile.coords if coord[1 - v.reduced] in self.lines]
        results = evaluate(self.formula, v.real, coords, read, probed.reader() if probed else None, norms)
        stored = len(self.formula.results) - 2 * len(self.reductions)
        if stored:
            band.store(tile, results)
        for coord, values in results.items():
            line, inside = coord[1 - v.reduced], (tile.has_element, tile.has_turn)[v.reduced][coord[v.reduced]]
            for k, op in enumerate(self.reductions):
                total = self.totals[line, k]
                term, factor = values[stored + 2 * k :][:2]
                more = TABLE["fma"](term, factor, total) if op == "sum" else COMBINE[op](total, term)
                self.totals[line, k] = TABLE["where"](inside, more, total)

    def share(self, memory: cute.Pointer, thread: Int32) -> None:
        """Leave each total in all the threads that share its line. They add in the same order, and so agree."""
        board = cute.make_tensor(memory, cute.make_layout((len(self.lines), self.v.threads)))
        first, end = sharers(self.v)
        step = max(first, WARP)
        for k, op in enumerate(self.reductions):
            totals = self.totals[None, k]
            for bit in (1 << level for level in range(5) if first <= 1 << level < end):
                for line in self.lines:
                    totals[line] = COMBINE[op](totals[line], cute.arch.shuffle_sync_bfly(totals[line], bit))
            if end > step:  # a shuffle stays within a warp, so warps exchange totals through shared memory
                cute.arch.sync_threads()  # other warps may still be reading the previous totals from the board
                cute.autovec_copy(totals, board[None, thread])
                cute.arch.sync_threads()
                leader = thread & ~(end - step)
                for line in self.lines:
                    totals[line] = pairwise(COMBINE[op], [board[line, leader + w] for w in range(0, end, step)])


class Ends(Tile):
    """Where a thread's lines end up in the line outputs."""

    def __init__(self, v: Variant, matrices: Sequence[Any], size: Any, tile: Any, thread: Int32) -> None:
        super().__init__(v, matrices, size, tile, thread)
        self.elements, self.turns = (v.vector, 1) if v.reduced else (1, v.unroll)

    def has(self, operand: Slot, coord: Coord) -> Boolean:
        return self.has_element[coord[0]] if self.variant.reduced else self.has_turn[coord[1]]


class Band:
    """The lines of one block: a strip of one matrix, one tile thick."""

    def __init__(self, walk: Walk, block: Int32, arguments: Any, bounds: Any, divisors: Any, strides: Any) -> None:
        self.v = walk.variant
        self.thread = cute.arch.thread_idx()[0]
        self.strip, self.segment, *batch = map(Int64, unravel(block, divisors))
        *self.size, self.chunks, self.pool, self.pool_stride = map(Int64, bounds)  # offsets need 64 bits here
        self.matrices = walk.matrices(arguments, self.size, batch, divisors, strides)

    def _slot(self, index: int) -> tuple[cute.Tensor, Boolean]:
        """The state in the slot of the pool that this operand names, and whether there is such a slot."""
        picked, state = Int64(self.matrices[index][0, 0]), self.matrices[0]
        start = state.iterator + picked * self.pool_stride * self.v.slots[0].parts
        return cute.make_tensor(start, state.layout), (picked >= 0) & (picked < self.pool)

    def pick(self) -> None:
        """Move to the slots of the pool that are read and written, if there is an index."""
        v = self.v
        if v.index is not None:
            state, self.is_used = self._slot(v.index)
            if v.out is not None and v.store is not None:
                self.matrices[v.out], self.is_stored = self._slot(v.store)
            elif v.out is not None:
                self.matrices[v.out] = state
            self.matrices[0] = state
            # The lines of a padding entry are empty: it touches no state, and its sums are zero.
            self.size[v.reduced] = TABLE["where"](self.is_used, self.size[v.reduced], Int64(0))

    def position(self, chunk: Any) -> tuple[Any, Any]:
        return (self.strip, chunk) if self.v.reduced else (chunk, self.strip)

    def tile(self, chunk: Any) -> Tile:
        return Tile(self.v, self.matrices, self.size, self.position(self.segment * self.chunks + chunk), self.thread)

    def load(self, chunk: Any) -> tuple[Tile, Any]:
        tile = self.tile(chunk)
        return tile, tile.fetch(self.v.inputs)

    def store(self, tile: Tile, results: Results) -> None:
        out = self.v.out
        assert out is not None
        if self.v.store is None:
            tile.store(out, results)
        else:
            when(self.is_stored, lambda: tile.store(out, results))

    def finish(self, last: Pass, read: Any) -> None:
        """`read` gives the inputs if they are in registers still."""
        v = self.v
        at = (0, self.segment) if v.reduced else (self.segment, 0)
        matrices = [cute.domain_offset(at, m) if k in v.line_outputs else m for k, m in enumerate(self.matrices)]
        ends = Ends(v, matrices, self.size, self.position(Int64(0)), self.thread)
        results = evaluate(v.program.finish, v.real, ends.coords, read or ends.fetch(v.finish_inputs), last.reader())
        if v.index is not None and v.finish_inputs:
            zero = PART_TYPES[v.real](0)
            results = {coord: [TABLE["where"](self.is_used, r, zero) for r in own] for coord, own in results.items()}
        for first, k in enumerate(v.line_outputs):
            ends.store(k, results, first)


class Lines(Walk):
    @cute.kernel
    def kernel(self, arguments: Any, bounds: Any, divisors: Any, strides: Any) -> None:
        self.all_passes(arguments, bounds, divisors, strides)

    def all_passes(self, *given: Any) -> None:
        v, program, block = self.variant, self.variant.program, cute.arch.block_idx()[0]
        lines = v.vector if v.reduced else v.unroll
        board = cute.arch.alloc_smem(PART_TYPES[v.real], lines * v.threads, alignment=16)

        band = Band(self, block, *given)
        self.wait_for_previous_kernel()
        band.pick()
        held = None if v.looped else band.load(0)  # a short line is loaded once, and stays in registers
        if v.ahead:
            exists = cute.arch.grid_dim()[0] - block > v.ahead
            later = Band(self, block + Int32(exists) * v.ahead, *given)
            later.pick()
            later.tile(0).prefetch(exists)

        def run(sweep: Pass, norms: Sequence[Any] = (), probed: Pass | None = None) -> Pass:
            if held:
                sweep.visit(band, *held, norms, probed)
            else:
                repeat(Int32(band.chunks), lambda chunk: sweep.visit(band, *band.load(Int64(chunk)), norms, probed))
            sweep.share(board, band.thread)
            return sweep

        # A norm is the same for every line, so a thread works it out for just one.
        norms = run(Pass(v, program.norms, program.norm_reductions, 1)).of_line(0) if program.norms.results else ()
        probed = run(Pass(v, program.probe, program.probe_reductions, lines), norms) if program.probe.results else None
        last, (first, end) = run(Pass(v, program.main, program.reductions, lines), norms, probed), sharers(v)
        # The first thread of each line writes.
        when(band.thread & (end - first) == 0, lambda: band.finish(last, held and held[1]))
