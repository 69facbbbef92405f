"""The "flat" walk. A block takes the next vectors in memory, whatever rows and matrices they fall in."""

import functools
from typing import Any

import cutlass
from cutlass import Boolean, Int32, cute

from geru.toolkit import Slot, Variant
from geru_cute._memory import Coord, Patch, Single
from geru_cute._walk import Walk, rim, unravel


class Stretch(Patch):
    def __init__(self, v: Variant, tensors: Any, divisors: Any, head: Int32, body: Int32) -> None:
        super().__init__(v, tensors)
        self.elements, self.turns = v.vector, v.unroll
        thread, block, blocks = cute.arch.thread_idx()[0], cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
        # (thread, turn, block) -> how far into the body a vector starts. In each turn a warp copies one run.
        step = v.across * v.vector
        numbering = cute.make_layout((v.across, v.unroll, blocks), stride=(v.vector, step, step * v.unroll))
        starts = [numbering((thread, turn, block)) for turn in range(v.unroll)]
        self._firsts, self._inside = [head + start for start in starts], [start < body for start in starts]
        self._coordinates = functools.cache(lambda element, turn: unravel(self._firsts[turn] + element, divisors))

    def pointer(self, k: int, coord: Coord) -> cute.Pointer:
        (element, turn), tensor, operand = coord, self.arguments[k], self.variant.slots[k]
        if operand.is_run:
            return tensor.iterator + (self._firsts[turn] + element) * operand.parts
        if not self.variant.ragged:
            column, *others = self._coordinates(0, turn)
            return cute.domain_offset((column + element, *others), tensor).iterator
        # A ragged vector may straddle rows, so each of its elements needs coordinates of its own.
        return cute.domain_offset(self._coordinates(element, turn), tensor).iterator

    def has(self, operand: Slot, coord: Coord) -> Boolean:
        return self._inside[coord[1]] if operand.by_turn else Boolean(True)


class Flat(Walk):
    @cute.kernel
    def kernel(self, arguments: Any, bounds: Any, divisors: Any, strides: Any) -> None:
        tensors = self.tensors(arguments, tuple(size for size, _, _ in divisors), strides)
        head, body = self.split(tensors[0].iterator, bounds[0])
        stretch = Stretch(self.variant, tensors, divisors, head, body)
        self.wait_for_previous_kernel()
        stretch.update()
        if cutlass.const_expr(self.variant.ragged):  # noqa: SIM102 (this condition is static, and the next is not)
            if cute.arch.block_idx()[0] == 0:
                self.update_rim(tensors, divisors, rim(cute.arch.thread_idx()[0], head, body), bounds[0])

    def update_rim(self, tensors: Any, divisors: Any, number: Int32, count: Int32) -> None:
        Single(self.variant, tensors, unravel(number, divisors), number < count).update()
