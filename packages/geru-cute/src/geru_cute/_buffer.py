"""The `buffer` family: appending an update to a deferred matrix's buffer, and reading a line of its value.

A thread has one lane, which is one element of every pending vector. `BufferSpec` describes the two kernels.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Boolean, Int32, Int64, const_expr, cute
from cutlass.cute import TensorSSA

from geru.toolkit import APPEND_AT, READ_AT, BufferSpec, Formula
from geru_cute._fragment import Gather
from geru_cute._kernel import Arguments, BaseKernel, each
from geru_cute._primitives import evaluate
from geru_cute._types import TYPES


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

    def count(self, k: int) -> Int32:
        return self.element(k, 0, Boolean(True)).load([k])[k][0]

    def set_count(self, k: int, count: Int32) -> None:
        self.element(k, 0, Boolean(True)).store(k, [cute.full((1, 1), count, Int32)])

    def evaluate(self, formula: Formula, update: Any = 0, carried: Sequence[TensorSSA] = ()) -> list[TensorSSA]:
        inputs = {k: self.element(k, update, Boolean(True)).load([k])[k] for k in self.spec.inputs_of(formula)}
        return evaluate(self.spec, formula, inputs, carried)

    def store(self, positions: Sequence[int], update: Any, results: Sequence[TensorSSA]) -> None:
        """Each operand takes as many results as it has parts. The first lane writes those that have no lanes."""
        for k in positions:
            parts = self.spec.tensors[k].parts
            self.element(k, update, self.number == 0).store(k, results[:parts])
            results = results[parts:]


def lane_of(spec: BufferSpec, args: Arguments) -> Lane:
    m, n, capacity = map(Int64, args.bounds)
    tile, *batch = map(Int64, args.coordinates(cute.arch.block_idx()[0]))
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
        earlier = Int32(cutlass.max(lane.count(at.row_counts), lane.count(at.column_counts)))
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
        for update in cutlass.range(lane.count(READ_AT.counts), unroll=8):
            # value = decays[update] * value + factors[update] * vectors[update]
            value = lane.evaluate(program.loop, update, value)
        lane.store([READ_AT.result], 0, lane.evaluate(program.finish, 0, value))
