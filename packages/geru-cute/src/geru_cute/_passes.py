"""The passes along a block's lines, which sum along them, use the sums, and sum again."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from cutlass import Boolean, Int32, Int64, cute

from geru.toolkit import Formula, Slot, Variant
from geru_cute._crosswise import CrosswiseTile
from geru_cute._groups import Group, sharers, spread
from geru_cute._memory import Coord, Results
from geru_cute._primitives import PART_TYPES, TABLE, evaluate
from geru_cute._shared import Shared
from geru_cute._tile import Tile, moved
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
        #: After `share`, for each reduction, the totals of the lines that the thread is left with.
        self._combined: list[list[Any]] = []

    def of_own_lines(self, coord: Coord, k: int) -> Any:
        """A total, for an element of `Ends`."""
        return self._combined[k][coord[1 - self.v.reduced]]

    def of_all_lines(self) -> Callable[[Coord, int], Any]:
        """What gives a total for any element of the tile."""
        count, totals = spread(self.v), self._combined
        if count > 1 and len(self.lines) > 1:
            first = cute.arch.lane_idx() & -count
            totals = [
                [cute.arch.shuffle_sync(own[n // count], first + n % count) for n in self.lines] for own in totals
            ]
        return lambda coord, k: totals[k][coord[1 - self.v.reduced]]

    def visit(self, band: "Band", tile: Tile, read: Any, norms: Sequence[Any], probed: Any) -> None:
        """Evaluate one tile, store it if this pass does, and add its terms, the last results, to the totals."""
        v = self.v
        coords = [coord for coord in tile.coords if coord[1 - v.reduced] in self.lines]
        results = evaluate(self.formula, v.real, coords, read, probed, norms)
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
        """Combine the totals of the threads that share a line. They add in the same order, and so agree."""
        (first, end), thread = sharers(self.v), cute.arch.thread_idx()[0]
        step = max(first, WARP)
        for k, op in enumerate(self.reductions):
            totals = [self.totals[line, k] for line in self.lines]
            for bit in (1 << level for level in range(5) if first <= 1 << level < end):
                kept, given = _halves(totals, thread & bit != 0) if self.v.halving else (totals, totals)
                totals = [COMBINE[op](p, cute.arch.shuffle_sync_bfly(q, bit)) for p, q in zip(kept, given, strict=True)]
            if end > step:  # a shuffle stays within a warp, so warps exchange totals through shared memory
                board = cute.make_tensor(shared.board, cute.make_layout((len(totals), self.v.threads)))
                own, leader = cute.make_rmem_tensor(len(totals), board.element_type), thread & ~(end - step)
                for line, total in enumerate(totals):
                    own[line] = total
                cute.arch.sync_threads()  # other warps may still be reading the previous totals from the board
                cute.autovec_copy(own, board[None, thread])
                cute.arch.sync_threads()
                for line in range(len(totals)):
                    totals[line] = pairwise(COMBINE[op], [board[line, leader + w] for w in range(0, end, step)])
            self._combined.append(totals)


def _halves(totals: list[Any], keeps_odd: Boolean) -> tuple[list[Any], list[Any]]:
    """Of each two lines, the total that a thread keeps and the one that it hands over. A line left over is both."""
    pairs = [totals[k : k + 2] for k in range(0, len(totals), 2)]
    kept = [TABLE["where"](keeps_odd, pair[-1], pair[0]) for pair in pairs]
    return kept, [TABLE["where"](keeps_odd, pair[0], pair[-1]) for pair in pairs]


class Ends(Tile):
    """The lines that a thread finishes, and where they end up in the line outputs."""

    def __init__(self, v: Variant, matrices: Sequence[Any], size: Any, tile: Any, thread: Int32) -> None:
        self._spread, self._first_turn = spread(v), thread & (spread(v) - 1)
        if v.halving:
            rows = Int64(self._first_turn * v.down)
            matrices = moved(v, matrices, (0, rows))
            size, thread = [size[0], size[1] - rows], thread - self._first_turn
        super().__init__(v, matrices, size, tile, thread)
        self.elements, self.turns = (v.vector, 1) if v.reduced else (1, math.ceil(v.unroll / self._spread))

    def pointer(self, k: int, coord: Coord) -> cute.Pointer:
        return super().pointer(k, (coord[0], coord[1] * self._spread))

    def has(self, operand: Slot, coord: Coord) -> Boolean:
        v, turn = self.variant, coord[1] * self._spread
        if v.reduced:
            return self.has_element[coord[0]]
        return self.has_turn[turn] & (self._first_turn + turn < v.unroll) if v.halving else self.has_turn[turn]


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

    def at_slot(self, slot: Int64, pool: int = 0) -> tuple[cute.Tensor, Boolean]:
        """The state in that slot of the operand at position `pool`, and whether there is such a slot."""
        state = self.matrices[pool]
        start = state.iterator + slot * self.pool_stride * self.v.slots[0].parts
        return cute.make_tensor(start, state.layout), (slot >= 0) & (slot < self.pool)

    def _position(self, along: Any) -> tuple[Any, Any]:
        return (self.group.band, along) if self.v.reduced else (along, self.group.band)

    def tile(self, chunk: Any) -> Tile:
        size, position = self._size(self.is_used), self._position(self.group.segment * self.chunks + chunk)
        return CrosswiseTile(self.v, self.matrices, size, position, self.group.member, self.shared)

    def fetch(self, tile: Tile, inputs: tuple[int, ...]) -> Callable[[Coord, int, int], Any]:
        return tile.fetch(inputs)

    def hold(self) -> tuple[Tile, Any]:
        """The one tile of lines that are not looped, and what reads its inputs in every pass."""
        v, program, tile = self.v, self.v.program, self.tile(0)
        inputs = v.inputs_of(program.norms, program.probe, program.main) if v.halving else v.inputs
        return tile, self.fetch(tile, inputs)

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

        def run(sweep: Pass, norms: Sequence[Any] = (), probed: Any = None) -> Pass:
            def one_chunk(chunk: Int64) -> None:
                # Warps that drift apart would write their parts of a cache line at different times, at half the speed.
                if not v.packed:
                    cute.arch.sync_threads()
                if v.ahead:
                    later = self.tile(chunk + v.ahead)
                    later.prefetch_rows(later.is_wanted(0) & (chunk + v.ahead < self.chunks))
                tile = self.tile(chunk)
                sweep.visit(self, tile, self.fetch(tile, v.inputs_of(sweep.formula)), norms, probed)

            if held:
                sweep.visit(self, *held, norms, probed)
            else:
                repeat(Int32(self.chunks), lambda chunk: one_chunk(Int64(chunk)))
            sweep.share(self.shared)
            return sweep

        norms, probed = [], None
        if program.norms.results:  # a norm is the same for every line, so a thread works it out for just one
            of_norms = run(Pass(v, program.norms, program.norm_reductions, 1))
            norms = [of_norms.of_own_lines((0, 0), k) for k in range(len(of_norms.reductions))]
        if program.probe.results:
            probed = run(Pass(v, program.probe, program.probe_reductions, lines), norms).of_all_lines()
        last = run(Pass(v, program.main, program.reductions, lines), norms, probed)

        def finish(ends: Ends) -> Results:
            read = held[1] if held and not v.halving else ends.fetch(v.finish_inputs)
            results = evaluate(program.finish, v.real, ends.coords, read, last.of_own_lines)
            zero = PART_TYPES[v.real](0)
            return {coord: [TABLE["where"](self.is_used, r, zero) for r in own] for coord, own in results.items()}

        self.write_lines(finish)

    def write_lines(self, values: Callable[[Ends], Results]) -> None:
        """Write those values to the line outputs. The first of the threads that share a line do it."""
        v, (first, end) = self.v, sharers(self.v)

        def write() -> None:
            at = (0, self.group.segment) if v.reduced else (self.group.segment, 0)
            matrices = [cute.domain_offset(at, m) if k in v.line_outputs else m for k, m in enumerate(self.matrices)]
            ends = Ends(v, matrices, self._size(Boolean(True)), self._position(Int64(0)), self.group.member)
            results = values(ends)
            for number, k in enumerate(v.line_outputs):
                ends.store(k, results, number)

        when(cute.arch.thread_idx()[0] & (end - first * spread(v)) == 0, write)
