"""Reducing rows: within a thread, then by shuffles within a warp, and then through shared memory.

Neighbours are combined first, at every level. The order of a sum thus does not depend on where one warp ends, and a
state has the same bits whichever tile its batch gets. `cute.arch.warp_reduction` begins with the farthest threads, and
cannot serve a column-major matrix, in which those that share a row are not neighbours.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import cutlass
from cutlass import Boolean, Int32, cute
from cutlass.cute import TensorSSA

from geru.toolkit import RecurrentSpec, Tile
from geru_cute._kernel import WARP
from geru_cute._partition import Partition
from geru_cute._primitives import PRIMITIVES
from geru_cute._types import TYPES

COMBINE = {"sum": PRIMITIVES["add"], "max": PRIMITIVES["max"], "min": PRIMITIVES["min"]}


def reduce_columns(
    ops: Sequence[str], partials: Sequence[TensorSSA], terms: Sequence[TensorSSA], has_column: Sequence[Boolean]
) -> list[TensorSSA]:
    """Add a thread's own columns to its partial totals, in their order. `terms` has a term and a factor for each."""
    totals = []
    for op, total, term, factor in zip(ops, partials, terms[::2], terms[1::2], strict=True):
        shape = total.shape[0], len(has_column)
        term, factor = term.broadcast_to(shape), factor.broadcast_to(shape)
        for j, inside in enumerate(has_column):
            p, q = term[None, j].reshape(total.shape), factor[None, j].reshape(total.shape)
            more = PRIMITIVES["fma"](p, q, total) if op == "sum" else COMBINE[op](total, p)
            total = cute.where(cute.full(total.shape, inside, Boolean), more, total)
        totals.append(total)
    return totals


class RowReducer:
    """Its values are `(rows, 1)`, with an element for each of the rows that a thread has.

    A scan has many rows in a thread, and so does a reduce-scatter: two threads that add their totals each keep every
    second row. That takes fewer shuffles, and leaves each of `width` threads with few rows to finish.
    """

    def __init__(self, spec: RecurrentSpec) -> None:
        tile, self._spec, self._width = spec.tile, spec, spec.reduce_scatter_width
        #: Threads share a row if their numbers differ only in bits `b` with `first <= b < end`.
        self._first, self._end = (tile.threads_n, tile.threads) if spec.reduced_axis else (1, tile.threads_n)
        self._rows = tile.vector if spec.reduced_axis else tile.rows_per_thread
        self._buffer = None
        if self._end > max(self._first, WARP):
            self._buffer = cute.arch.alloc_smem(TYPES[spec.real], self._rows * spec.threads, alignment=16)

    def reduce(self, partial: TensorSSA, op: str) -> TensorSSA:
        """The totals of the rows that the thread is left with. `output_partition` says which those are."""
        thread = cute.arch.thread_idx()[0]
        for bit in (1 << level for level in range(5) if self._first <= 1 << level < self._end):
            kept, given = _scattered(partial, thread & bit != 0) if self._width > 1 else (partial, partial)
            received = [cute.arch.shuffle_sync_bfly(given[i], bit) for i in range(given.shape[0])]
            partial = COMBINE[op](kept, _column(received))
        return partial if self._buffer is None else self._among_warps(partial, COMBINE[op], thread)

    def all_reduce(self, partial: TensorSSA, op: str) -> TensorSSA:
        """The totals of all the thread's rows."""
        totals, rows, width = self.reduce(partial, op), range(partial.shape[0]), self._width
        if width == 1 or len(rows) == 1:
            return totals
        first = cute.arch.lane_idx() & -width
        return _column([cute.arch.shuffle_sync(totals[i // width], first + i % width) for i in rows])

    def _among_warps(self, partial: TensorSSA, combine: Callable[..., TensorSSA], thread: Int32) -> TensorSSA:
        step, registers = max(self._first, WARP), cute.make_rmem_tensor(partial.shape, partial.dtype)
        shared = cute.make_tensor(self._buffer, cute.make_layout((*partial.shape, self._spec.threads)))
        registers.store(partial)
        cute.arch.sync_threads()  # other warps may still be reading the previous totals from the buffer
        cute.autovec_copy(registers, shared[None, None, thread])
        cute.arch.sync_threads()
        leader, of_warps = thread & ~(self._end - step), []
        for distance in range(0, self._end, step):
            cute.autovec_copy(shared[None, None, leader + distance], registers)
            of_warps.append(registers.load())
        return _pairwise(combine, of_warps)

    def output_partition(self, thread: Int32) -> tuple[Partition, Boolean]:
        """Which rows of a tile `reduce` leaves a thread with, and whether it is the first thread that has them."""
        tile, width = self._spec.tile, self._width
        thread_n, thread_m = cute.idx2crd(thread, (tile.threads_n, tile.threads_m))
        if self._spec.reduced_axis:
            one_column = replace(tile, threads_m=1, rows_per_thread=1)
            return Partition(one_column, thread_n, is_column_major=True), thread_m == 0
        one_column = Tile(1, tile.threads_m * width, cute.ceil_div(tile.rows_per_thread, width), 1, vectorized=False)
        return Partition(one_column, thread_m + tile.threads_m * (thread_n & (width - 1))), thread_n < width


def _column(values: Sequence[Any]) -> TensorSSA:
    registers = cute.make_rmem_tensor((len(values), 1), type(values[0]))
    for i, value in enumerate(values):
        registers[i] = value
    return registers.load()


def _scattered(totals: TensorSSA, keeps_odd: Boolean) -> tuple[TensorSSA, TensorSSA]:
    """One step of a reduce-scatter: of each two rows, the total that a thread keeps and the one that it hands over.

    The last of an odd number of rows is in both.
    """
    last = totals.shape[0] - 1
    pairs = [(totals[i], totals[min(i + 1, last)]) for i in range(0, last + 1, 2)]
    kept = [totals.dtype(cutlass.select_(keeps_odd, odd, even)) for even, odd in pairs]
    return _column(kept), _column([totals.dtype(cutlass.select_(keeps_odd, even, odd)) for even, odd in pairs])


def _pairwise(combine: Callable[..., TensorSSA], values: list[TensorSSA]) -> TensorSSA:
    half = len(values) // 2
    return combine(_pairwise(combine, values[:half]), _pairwise(combine, values[half:])) if half else values[0]
