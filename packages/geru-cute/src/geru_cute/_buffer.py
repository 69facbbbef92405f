"""The `buffer` family: appending an update to a deferred matrix's buffer, reading a line of its value, and
accepting drafts.

A thread has one lane, which is one element of every pending vector. `BufferSpec` describes the kernels.
"""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Boolean, Int32, Int64, const_expr, cute
from cutlass.cute import TensorSSA

from geru.toolkit import ACCEPT_AT, APPEND_AT, DRAFT, READ_AT, BufferSpec, Formula
from geru_cute._fragment import Gather
from geru_cute._kernel import Arguments, BaseKernel, each, pending_of
from geru_cute._primitives import evaluate
from geru_cute._types import TYPES, widened

DRAFTS_AT_ONCE = 4


@dataclass(frozen=True)
class Lane:
    """A thread's elements of the operands, which are each `(updates, lanes)`."""

    spec: BufferSpec
    mXs: list[Any]
    number: Int64
    #: Whether the matrix has a row of that number, and whether it has such a column.
    has_row: Boolean
    has_column: Boolean

    def element(self, k: int, update: Any, otherwise: Boolean) -> Gather:
        """That of operand `k`. If the operand has no lanes, `otherwise` says whether to access it."""
        spec = self.spec
        inside = self.has_row if k in spec.of_rows else self.has_column if k in spec.of_columns else otherwise
        return Gather(spec, self.mXs, (1, 1), lambda *_: ((Int64(update), self.number), inside))

    def load(self, k: int, update: Any = 0) -> cute.Tensor:
        return self.element(k, update, Boolean(True)).load([k])[k]

    def count(self, *positions: int) -> Int32:
        """A lane that has no row or no column reads 0 for that count."""
        return functools.reduce(operator.or_, [self.load(k)[0] for k in positions])

    def set_count(self, k: int, count: Int32) -> None:
        self.element(k, 0, Boolean(True)).store(k, [cute.full((1, 1), count, Int32)])

    def evaluate(self, formula: Formula, update: Any = 0, carried: Sequence[TensorSSA] = ()) -> list[TensorSSA]:
        inputs = {k: self.load(k, update) for k in self.spec.inputs_of(formula)}
        return evaluate(self.spec, formula, inputs, carried)

    def store(self, positions: Sequence[int], update: Any, results: Sequence[TensorSSA]) -> None:
        """Each operand takes as many results as it has parts. The first lane writes those that have no lanes."""
        for k in positions:
            parts = self.spec.tensors[k].parts
            self.element(k, update, self.number == 0).store(k, results[:parts])
            results = results[parts:]


def lane_of(spec: BufferSpec, args: Arguments, slot: Int64 | None = None) -> Lane:
    """A slot takes the place of the block's coordinate on the first batch axis."""
    m, n, capacity = map(Int64, args.bounds[:3])
    tile, *batch = map(Int64, args.coordinates(cute.arch.block_idx()[0]))
    batch = batch if slot is None else [slot, *batch[1:]]
    mXs = args.tensors((capacity, Int64(cutlass.max(m, n)), *map(Int64, args.sizes[1:])))  # (updates, lanes, *batch)
    number = tile * spec.threads + Int64(cute.arch.thread_idx()[0])
    return Lane(spec, each(mXs, lambda mX: mX[(None, None, *batch)]), number, number < m, number < n)


def constant(spec: BufferSpec, real: float, parts: int) -> list[TensorSSA]:
    return [cute.full((1, 1), value, TYPES[spec.real]) for value in (real, 0.0)[:parts]]


class AppendKernel(BaseKernel[BufferSpec]):
    @cute.kernel
    def kernel(self, args: Arguments) -> None:
        spec, at, lane = self.spec, APPEND_AT, lane_of(self.spec, args)
        capacity, parts = Int32(args.bounds[2]), spec.tensors[at.decays].parts
        self.wait_for_previous_kernel()
        held = lane.count(at.row_counts, at.column_counts)
        earlier = pending_of(held)
        results = lane.evaluate(spec.program.main)

        if const_expr(spec.kind == "append"):
            # xs[earlier] = alpha * x, ys[earlier] = y, decays[earlier] = beta
            lane.store([at.xs, at.ys, at.decays], earlier, results)
            count, weight = earlier + 1, results[2 * parts :]
            is_due = count == capacity
        else:
            count, weight = earlier, constant(spec, 1.0, parts)
            is_due = (count > 0) & (results[0][0] != 0)

        if is_due:
            settle(lane, earlier, weight)
            for update in cutlass.range(count, capacity, unroll=1):
                lane.store([at.xs, at.ys], update, constant(spec, 0.0, parts) * 2)
            count = Int32(0)
        else:
            lane.store([at.due, at.scale], 0, constant(spec, 0.0, 1) + constant(spec, 1.0, parts))
        if const_expr(spec.kind == "settle"):
            count += held - earlier  # the drafts stay
        lane.set_count(at.row_counts, count)
        lane.set_count(at.column_counts, count)


@cute.jit
def settle(lane: Lane, count: Int32, weight: list[TensorSSA]) -> None:
    """Multiply each of the first updates by its weight, which is the product of the decays that came after it."""
    spec, at, parts = lane.spec, APPEND_AT, len(weight)
    for later in cutlass.range(count, unroll=1):
        update = count - 1 - later
        results = lane.evaluate(spec.program.loop, update, weight)
        lane.store([at.xs, at.ys], update, results)
        weight = results[2 * parts :]
    lane.store([at.due, at.scale], 0, constant(spec, 1.0, 1) + weight)


class ReadKernel(BaseKernel[BufferSpec]):
    @cute.kernel
    def kernel(self, args: Arguments) -> None:
        program, lane = self.spec.program, lane_of(self.spec, args)
        self.wait_for_previous_kernel()
        value = lane.evaluate(program.main)
        # The loads do not depend on the value, so unrolling puts those of several updates in flight together.
        for update in cutlass.range(pending_of(lane.count(READ_AT.counts)), unroll=8):
            # value = decays[update] * value + factors[update] * vectors[update]
            value = lane.evaluate(program.loop, update, value)
        lane.store([READ_AT.result], 0, lane.evaluate(program.finish, 0, value))


class AcceptKernel(BaseKernel[BufferSpec]):
    @cute.kernel
    def kernel(self, args: Arguments) -> None:
        spec, lane = self.spec, lane_of(self.spec, args)
        self.wait_for_previous_kernel()
        wanted = Int64(lane.load(ACCEPT_AT.counts)[0])
        if const_expr(spec.index is None):
            accept(lane, wanted)
        else:
            slot = Int64(lane.load(ACCEPT_AT.index)[0])
            if (slot >= 0) & (slot < args.bounds[3]):
                accept(lane_of(spec, args, slot), wanted)


@cute.jit
def accept(lane: Lane, wanted: Int64) -> None:
    at = ACCEPT_AT
    held = lane.count(at.row_counts, at.column_counts)
    pending, drafts = pending_of(held), held >> DRAFT.bit_length() - 1
    accepted = Int32(cutlass.max(Int64(0), cutlass.min(wanted, Int64(drafts))))
    for first in cutlass.range(0, accepted, DRAFTS_AT_ONCE, unroll=1):
        copy_drafts(lane, first, accepted, pending)
    lane.set_count(at.row_counts, pending + accepted)
    lane.set_count(at.column_counts, pending + accepted)


def copy_drafts(lane: Lane, first: Int32, accepted: Int32, pending: Int32) -> None:
    """All the loads come before the stores, so that they are in flight together. The last draft may be copied twice."""
    at, real = ACCEPT_AT, TYPES[lane.spec.real]
    pairs = {at.draft_xs: at.xs, at.draft_ys: at.ys, at.draft_decays: at.decays}
    drafts = [Int32(cutlass.min(first + k, accepted - 1)) for k in range(DRAFTS_AT_ONCE)]
    loaded = [(draft, pairs[k], lane.load(k, draft)) for draft in drafts for k in pairs]
    for draft, k, registers in loaded:
        lane.store([k], pending + draft, widened(registers, real))
