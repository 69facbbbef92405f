"""How the recurrent kernels reduce rows: within a thread, then by shuffles, and then through shared memory.

Rows here are the caller's, which run along `reduced_axis`. If that is 1, they are the columns of a fragment.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from cutlass import Boolean, Int32, Int64, cute

from geru.toolkit import RecurrentSpec, TensorSpec
from geru_cute._kernel import WARP
from geru_cute._memory import Coord, Results, prefetch
from geru_cute._primitives import PART_TYPES, TABLE
from geru_cute._tile import TileFragment, moved

SECTOR_BYTES = 32
COMBINE = {"sum": TABLE["add"], "max": TABLE["max"], "min": TABLE["min"]}


def rows_of_a_thread(spec: RecurrentSpec) -> int:
    """In how many rows a thread has elements."""
    return spec.tile.vector if spec.reduced_axis else spec.tile.rows_per_thread


def thread_bits(spec: RecurrentSpec) -> tuple[int, int]:
    """Two powers of two. Threads share a row if their numbers differ only in bits `b` with `first <= b < end`."""
    return (spec.tile.threads_n, spec.tile.threads) if spec.reduced_axis else (1, spec.tile.threads_n)


def reduction_buffer(spec: RecurrentSpec) -> cute.Pointer | None:
    """Allocate the shared memory in which warps exchange their totals, if several share a row. All passes use it."""
    first, end = thread_bits(spec)
    if end <= max(first, WARP):
        return None
    return cute.arch.alloc_smem(PART_TYPES[spec.real], rows_of_a_thread(spec) * spec.threads, alignment=16)


class RowFragment(TileFragment):
    """A fragment without the masks that `static_n` and `even` make needless."""

    spec: RecurrentSpec

    def __init__(self, spec: RecurrentSpec, matrices: Sequence[Any], size: Any, position: Any, thread: Int32) -> None:
        super().__init__(spec, matrices, size, position, thread)
        masks = self.has_element, self.has_row
        summed, kept = masks[spec.reduced_axis], masks[1 - spec.reduced_axis]
        if spec.static_n:
            summed[:-1] = [Boolean(True)] * (len(summed) - 1)
        if spec.even:  # then only the padding entries of an index need a mask: they have no rows
            has_rows = Boolean(True) if spec.index is None else size[1 - spec.reduced_axis] > 0
            summed[:], kept[:] = [Boolean(True)] * len(summed), [has_rows] * len(kept)

    def prefetch_tile(self, wanted: Boolean) -> None:
        """Ask L2 for the matrix, whose stride on axis 0 is 1. Each thread asks for contiguous parts of the tile."""
        tile, matrix = self.spec.tile, self.spec.tensors[0]
        if tile.vectorized:
            return self.prefetch(wanted)
        for row, start in itertools.product(range(self.rows), range(0, tile.vector, SECTOR_BYTES // matrix.itemsize)):
            column = self.first_column * tile.vector + start
            pointer = self.pointer(0, (0, row)) + (column - self.first_column) * matrix.parts
            prefetch(pointer, wanted & self.has_row[row] & (column < self.remaining[0]))


class OutputFragment(RowFragment):
    """One element for each row that a thread finishes, which is what it writes to the row outputs.

    After a reduce-scatter among `width` threads, each of them has every `width`-th of the rows that they share.
    """

    def __init__(self, spec: RecurrentSpec, matrices: Sequence[Any], size: Any, position: Any, thread: Int32) -> None:
        tile, width = spec.tile, spec.reduce_scatter_width
        self._first_row = thread & (width - 1)
        if width > 1:
            rows = Int64(self._first_row * tile.threads_m)
            matrices = moved(spec, matrices, (0, rows))
            size, thread = [size[0], size[1] - rows], thread - self._first_row
        super().__init__(spec, matrices, size, position, thread)
        self.elements, self.rows = (tile.vector, 1) if spec.reduced_axis else (1, math.ceil(self.rows / width))

    def pointer(self, k: int, coord: Coord) -> cute.Pointer:
        return super().pointer(k, (coord[0], coord[1] * self.spec.reduce_scatter_width))

    def has(self, operand: TensorSpec, coord: Coord) -> Boolean:
        spec, row = self.spec, coord[1] * self.spec.reduce_scatter_width
        if spec.reduced_axis:
            return self.has_element[coord[0]]
        if spec.reduce_scatter_width > 1:
            return self.has_row[row] & (self._first_row + row < spec.tile.rows_per_thread)
        return self.has_row[row]


class Totals:
    """The reductions of one pass, with a total for each of the thread's first so many rows."""

    def __init__(self, spec: RecurrentSpec, reductions: Sequence[str], rows: int) -> None:
        self.spec, self.reductions, self.rows = spec, reductions, range(rows)
        self._partial = cute.make_rmem_tensor((rows, max(1, len(reductions))), PART_TYPES[spec.real])
        for k, op in enumerate(reductions):
            self._partial[None, k].fill(spec.program.identity(op))
        #: After `combine`, for each reduction, the totals of the rows that the thread is left with.
        self._combined: list[list[Any]] = []

    def add(self, fragment: RowFragment, results: Results) -> None:
        """Add the terms of one fragment. Each element's results end with a term and a factor for each reduction."""
        axis = self.spec.reduced_axis
        for coord, values in results.items():
            row, inside = coord[1 - axis], (fragment.has_element, fragment.has_row)[axis][coord[axis]]
            first = len(values) - 2 * len(self.reductions)
            for k, op in enumerate(self.reductions):
                total = self._partial[row, k]
                term, factor = values[first + 2 * k :][:2]
                more = TABLE["fma"](term, factor, total) if op == "sum" else COMBINE[op](total, term)
                self._partial[row, k] = TABLE["where"](inside, more, total)

    def combine(self, buffer: cute.Pointer | None) -> None:
        """Combine the totals of the threads that share a row. They add in the same order, and so agree."""
        (first, end), thread = thread_bits(self.spec), cute.arch.thread_idx()[0]
        step, scatters = max(first, WARP), self.spec.reduce_scatter_width > 1
        for k, op in enumerate(self.reductions):
            totals = [self._partial[row, k] for row in self.rows]
            for bit in (1 << level for level in range(5) if first <= 1 << level < end):
                kept, given = _scattered(totals, thread & bit != 0) if scatters else (totals, totals)
                totals = [COMBINE[op](p, cute.arch.shuffle_sync_bfly(q, bit)) for p, q in zip(kept, given, strict=True)]
            if buffer is not None:  # a shuffle stays within a warp, so warps exchange totals through shared memory
                shared = cute.make_tensor(buffer, cute.make_layout((len(totals), self.spec.threads)))
                own, leader = cute.make_rmem_tensor(len(totals), shared.element_type), thread & ~(end - step)
                for row, total in enumerate(totals):
                    own[row] = total
                cute.arch.sync_threads()  # other warps may still be reading the previous totals from the buffer
                cute.autovec_copy(own, shared[None, thread])
                cute.arch.sync_threads()
                for row in range(len(totals)):
                    totals[row] = _pairwise(COMBINE[op], [shared[row, leader + w] for w in range(0, end, step)])
            self._combined.append(totals)

    def of_own_rows(self, coord: Coord, k: int) -> Any:
        """The total of reduction `k`, for an element of an `OutputFragment`."""
        return self._combined[k][coord[1 - self.spec.reduced_axis]]

    def of_all_rows(self) -> Callable[[Coord, int], Any]:
        """The same function for any element of a `RowFragment`. After a reduce-scatter, that takes an all-gather."""
        width, totals = self.spec.reduce_scatter_width, self._combined
        if width > 1 and len(self.rows) > 1:
            first = cute.arch.lane_idx() & -width
            totals = [[cute.arch.shuffle_sync(own[n // width], first + n % width) for n in self.rows] for own in totals]
        return lambda coord, k: totals[k][coord[1 - self.spec.reduced_axis]]


def _scattered(totals: list[Any], keeps_odd: Boolean) -> tuple[list[Any], list[Any]]:
    """One step of a reduce-scatter: of each two rows, the total that a thread keeps and the one that it hands over.

    The last of an odd number of rows is in both lists.
    """
    pairs = [totals[k : k + 2] for k in range(0, len(totals), 2)]
    kept = [TABLE["where"](keeps_odd, pair[-1], pair[0]) for pair in pairs]
    return kept, [TABLE["where"](keeps_odd, pair[0], pair[-1]) for pair in pairs]


def _pairwise(combine: Callable[[Any, Any], Any], values: list[Any]) -> Any:
    """Combine neighbours first, as the shuffles do. The order then does not depend on where one warp ends."""
    half = len(values) // 2
    return combine(_pairwise(combine, values[:half]), _pairwise(combine, values[half:])) if half else values[0]
