"""The passes along a block's lines, which sum along them, use the sums, and sum again."""

from collections.abc import Callable, Sequence
from typing import Any

from cutlass import Boolean, Int32, Int64, cute

from geru.toolkit import Formula, Slot, Variant
from geru_cute._crosswise import CrosswiseTile
from geru_cute._groups import Group, sharers
from geru_cute._memory import Coord, Results
from geru_cute._primitives import PART_TYPES, TABLE, evaluate
from geru_cute._shared import Shared
from geru_cute._staged import StagedTile
from geru_cute._tile import Tile, peel
from geru_cute._walk import WARP, repeat, when

COMBINE = {"sum": TABLE["add"], "max": TABLE["max"], "min": TABLE["min"]}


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

    def share(self, shared: Shared) -> None:
        """Leave each total in all the threads that share its line. They add in the same order, and so agree."""
        (first, end), thread = sharers(self.v), cute.arch.thread_idx()[0]
        step = max(first, WARP)
        for k, op in enumerate(self.reductions):
            totals = self.totals[None, k]
            for bit in (1 << level for level in range(5) if first <= 1 << level < end):
                for line in self.lines:
                    totals[line] = COMBINE[op](totals[line], cute.arch.shuffle_sync_bfly(totals[line], bit))
            if end > step:  # a shuffle stays within a warp, so warps exchange totals through shared memory
                board = cute.make_tensor(shared.board, cute.make_layout((len(self.lines), self.v.threads)))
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
    """The lines of one group of threads: a band of one matrix, one tile thick."""

    def __init__(self, v: Variant, matrices: list[Any], bounds: Any, group: Group, shared: Shared) -> None:
        self.v, self.matrices, self.group, self.shared = v, matrices, group, shared
        *self._bounds, self.chunks, self.pool, self.pool_stride = map(Int64, bounds[:5])  # offsets need 64 bits here
        #: What the index says of the group's entry, if the variant has one.
        self.is_used = self.is_stored = Boolean(True)

    def _size(self, has_lines: Boolean) -> list[Int64]:
        """The columns and the rows. A spare group or a padding entry has no lines, and so touches no state."""
        size, kept = list(self._bounds), 1 - self.v.reduced
        size[kept] = TABLE["where"](has_lines & self.group.exists, size[kept], Int64(0))
        return size

    def at_slot(self, slot: Int64) -> tuple[cute.Tensor, Boolean]:
        """The state in that slot of the pool, and whether there is such a slot."""
        state = self.matrices[0]
        start = state.iterator + slot * self.pool_stride * self.v.slots[0].parts
        return cute.make_tensor(start, state.layout), (slot >= 0) & (slot < self.pool)

    def _position(self, along: Any) -> tuple[Any, Any]:
        return (self.group.band, along) if self.v.reduced else (along, self.group.band)

    def _place(self, chunk: Any) -> tuple[list[Int64], tuple[Any, Any]]:
        """The size of the matrix, and the position in it of that tile."""
        return self._size(self.is_used), self._position(self.group.segment * self.chunks + chunk)

    def tile(self, chunk: Any, is_whole: bool = False) -> Tile:
        if any(operand.staged for operand in self.v.slots):
            return StagedTile(self.v, self.matrices, *self._place(chunk), self.group, self.shared.stage)
        return CrosswiseTile(self.v, self.matrices, *self._place(chunk), self.group.member, is_whole, self.shared)

    def load(self, chunk: Any, is_whole: bool = False) -> tuple[Tile, Any]:
        tile = self.tile(chunk, is_whole)
        return tile, tile.fetch(self.v.inputs)

    def store(self, tile: Tile, results: Results) -> None:
        out = self.v.out
        assert out is not None
        if self.v.store is None:
            tile.store(out, results)
        else:
            when(self.is_stored, lambda: tile.store(out, results))

    def all_passes(self, held: tuple[Tile, Any] | None) -> None:
        """`held` is the one tile and its inputs, unless the variant is looped."""
        v, program = self.v, self.v.program
        lines = v.vector if v.reduced else v.unroll

        def run(sweep: Pass, norms: Sequence[Any] = (), probed: Pass | None = None) -> Pass:
            def visit(chunk: Int64) -> None:
                peel(v, *self._place(chunk), lambda whole: sweep.visit(self, *self.load(chunk, whole), norms, probed))

            if held:
                sweep.visit(self, *held, norms, probed)
            else:
                repeat(Int32(self.chunks), lambda chunk: visit(Int64(chunk)))
            sweep.share(self.shared)
            return sweep

        # A norm is the same for every line, so a thread works it out for just one.
        norms = run(Pass(v, program.norms, program.norm_reductions, 1)).of_line(0) if program.norms.results else ()
        probed = run(Pass(v, program.probe, program.probe_reductions, lines), norms) if program.probe.results else None
        last = run(Pass(v, program.main, program.reductions, lines), norms, probed)

        def finish(ends: Ends) -> Results:
            read = held[1] if held else ends.fetch(v.finish_inputs)
            results = evaluate(program.finish, v.real, ends.coords, read, last.reader())
            zero = PART_TYPES[v.real](0)
            return {coord: [TABLE["where"](self.is_used, r, zero) for r in own] for coord, own in results.items()}

        self.write_lines(finish)

    def write_lines(self, values: Callable[[Ends], Results]) -> None:
        """Write those values to the line outputs. The first thread of each line does it."""
        v, (first, end) = self.v, sharers(self.v)

        def write() -> None:
            at = (0, self.group.segment) if v.reduced else (self.group.segment, 0)
            matrices = [cute.domain_offset(at, m) if k in v.line_outputs else m for k, m in enumerate(self.matrices)]
            ends = Ends(v, matrices, self._size(Boolean(True)), self._position(Int64(0)), self.group.member)
            results = values(ends)
            for number, k in enumerate(v.line_outputs):
                ends.store(k, results, number)

        when(cute.arch.thread_idx()[0] & (end - first) == 0, write)
