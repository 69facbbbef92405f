"""Which tokens of a scan are a block's, and which slot of the pool it reads."""

from typing import Any

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from geru_cute._groups import Group
from geru_cute._primitives import TABLE
from geru_cute._walk import Walk, when


def _integer(integers: cute.Tensor, exists: Boolean, otherwise: Int64) -> Int64:
    value = cute.make_rmem_tensor(1, Int64)
    value[0] = otherwise
    when(exists, lambda: value.__setitem__(0, Int64(integers[0, 0])))
    return value[0]


class Sequence:
    def __init__(self, walk: Walk, block: Int32, arguments: Any, bounds: Any, divisors: Any, strides: Any) -> None:
        tokens, self._walk, self._given = walk.variant.tokens, walk, (arguments, divisors, strides)
        assert tokens is not None
        self.group = Group(walk.variant, block, divisors)
        *self._batch, entry, _ = self.group.batch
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
        return self._walk.matrices(arguments, self._size, [*self._batch, entry, token], divisors, strides)

    def tensors(self) -> list[Any]:
        """Each operand with the sequence's own tokens as a third axis."""
        arguments, divisors, strides = self._given
        shape = (*self._size, *(Int64(count) for count, _, _ in divisors[2:]))
        each = zip(self._walk.tensors(arguments, shape, strides), self._walk.variant.slots, strict=True)
        own = (None, None, *self._batch, self._entry, None)
        return [cute.domain_offset((0, 0, self._first), whole[own]) if slot.dtype else whole for whole, slot in each]

    def matrices(self, token: Any) -> list[Any]:
        """Each operand at the sequence's own token of that number."""
        return self._matrices(self._entry, self._first + Int64(token))
