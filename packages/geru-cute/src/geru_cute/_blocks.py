"""Which rows a block of a recurrent or a chunk kernel works on; and in a scan, which tokens and which slot."""

import functools
import operator
from typing import Any

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from geru.toolkit import Tokens
from geru_cute._kernel import BaseKernel, unravel, when
from geru_cute._primitives import TABLE


class Group:
    """The threads that work on one tile along with this thread. Most blocks are just one group."""

    def __init__(self, block: Int32, divisors: Any, threads: int, groups_per_block: int = 1) -> None:
        """`threads` is the size of a group. If a block has several groups, that is a power of two."""
        #: The thread's number within its group.
        self.thread = cute.arch.thread_idx()[0]
        #: Groups past the end repeat the last one with their accesses masked, so that every thread reaches a barrier.
        self.exists, number = Boolean(True), Int32(0)
        if groups_per_block > 1:
            self.thread, own = self.thread & (threads - 1), self.thread >> (threads.bit_length() - 1)
            groups = functools.reduce(operator.mul, (size for size, _, _ in divisors))
            count = Int32(cutlass.min(groups - block * groups_per_block, Int32(groups_per_block)))
            number, self.exists = Int32(cutlass.min(own, count - 1)), own < count
        #: Which row tile it has, which split of those rows, and of which matrix.
        self.row_tile, self.split, *self.batch = map(Int64, unravel(block * groups_per_block + number, divisors))


def _integer(integers: cute.Tensor, exists: Boolean, otherwise: Int64) -> Int64:
    """The first of the integers if it exists. If not, nothing is loaded."""
    value = cute.make_rmem_tensor(1, Int64)
    value[0] = otherwise
    when(exists, lambda: value.__setitem__(0, Int64(integers[0, 0])))
    return value[0]


class Entry:
    """A group's entry of a scan: its `count` tokens, and the `slot` of the pool that has its state."""

    def __init__(
        self,
        kernel: BaseKernel[Any],
        tokens: Tokens,
        group: Group,
        arguments: Any,
        bounds: Any,
        divisors: Any,
        strides: Any,
    ) -> None:
        self.tokens, self.group, self._kernel, self._given = tokens, group, kernel, (arguments, divisors, strides)
        *self._batch, entry, _ = group.batch
        *self._size, _, slots, _, token_count, entries = map(Int64, bounds)
        first, end = Int64(0), token_count
        if tokens.offsets is not None:
            entry -= 1
            first = _integer(self._matrices(entry, Int64(0))[tokens.offsets], entry >= 0, first)
            end = _integer(self._matrices(entry + 1, Int64(0))[tokens.offsets], entry < entries, end)
            first = Int64(cutlass.max(Int64(0), cutlass.min(first, token_count)))
            end = Int64(cutlass.max(first, cutlass.min(end, token_count)))
        slot = TABLE["where"]((entry >= 0) & (entry < entries), entry, Int64(-1))
        if tokens.index is not None:
            slot = _integer(self._matrices(entry, Int64(0))[tokens.index], slot >= 0, slot)
        self._entry, self._first, self.count, self.slot = entry, first, Int32(end - first), slot
        #: Whether it has tokens and a state. The outputs of any other tokens are zeros.
        self.is_used = (slot >= 0) & (slot < slots) & (first < end)

    def _matrices(self, entry: Int64, token: Int64) -> list[Any]:
        arguments, divisors, strides = self._given
        return self._kernel.matrices(arguments, self._size, [*self._batch, entry, token], divisors, strides)

    def tensors(self) -> list[Any]:
        """Each operand with the entry's own tokens as a third axis."""
        arguments, divisors, strides = self._given
        shape = (*self._size, *(Int64(count) for count, _, _ in divisors[2:]))
        each = zip(self._kernel.tensors(arguments, shape, strides), self._kernel.spec.tensors, strict=True)
        own = (None, None, *self._batch, self._entry, None)
        return [cute.domain_offset((0, 0, self._first), t[own]) if operand.dtype else t for t, operand in each]

    def matrices(self, token: Any) -> list[Any]:
        """Each operand at the entry's own token of that number."""
        return self._matrices(self._entry, self._first + Int64(token))
