"""Which rows a block of a recurrent or a chunk kernel works on; and in a scan, which tokens and which slot."""

import functools
import operator
from typing import Any

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from geru.toolkit import DRAFT, ChunkSpec, Deferral, RecurrentSpec, Tokens
from geru_cute import _memory
from geru_cute._kernel import Arguments, each, pending_of


class Group:
    """The threads that work on one tile along with this thread. Most blocks are just one group."""

    def __init__(self, spec: RecurrentSpec | ChunkSpec, args: Arguments, block: Int32) -> None:
        groups, is_column_major = spec.threads // spec.tile.threads, spec.reduced_axis == 1
        #: The thread's number within its group.
        self.thread = cute.arch.thread_idx()[0]
        #: Groups past the end repeat the last one with their accesses masked, so that every thread reaches a barrier.
        self.exists, number = Boolean(True), block
        if groups > 1:
            self.thread, own = cute.idx2crd(self.thread, (spec.tile.threads, groups))
            last = functools.reduce(operator.mul, args.sizes) - 1
            number, self.exists = Int32(cutlass.min(block * groups + own, last)), block * groups + own <= last
        #: Which row tile it has, which split of those rows, and of which matrix.
        self.row_tile, self.split, *self.batch = map(Int64, args.coordinates(number))

        finest, coarser, self.iterations, self.slots, self._pool_stride = map(Int64, args.bounds[:5])
        self._null_slot = spec.null_slot
        #: The rows and the columns of the caller's matrix.
        self.size = (finest, coarser) if is_column_major else (coarser, finest)
        #: The operands, each `(rows, columns, *batch)` with 64-bit offsets.
        self.tensors = args.tensors((*self.size, *map(Int64, args.sizes[2:])), is_column_major)

    def in_pool(self, slot: Int64) -> Boolean:
        is_inside = (slot >= 0) & (slot < self.slots)
        return is_inside if self._null_slot is None else is_inside & (slot != self._null_slot)

    def at_slot(self, state: cute.Tensor, slot: Int64) -> cute.Tensor:
        """The state that lies so many slots further on in its pool."""
        return cute.make_tensor(state.iterator + slot * self._pool_stride, state.layout)


@cute.jit
def _integer(integers: cute.Tensor, entry: Int64, exists: Boolean, otherwise: Int64) -> Int64:
    value = otherwise
    if exists:
        value = Int64(integers[0, 0, entry, 0])
    return value


def _is_before(place: Int64, width: Any) -> Boolean:
    """A width comes as a real number. Rounding keeps the order, so no place past the true width passes."""
    return type(width)(place) < width


class Entry:
    """A group's entry of a scan: its `count` tokens, and the `slot` of the pool that has its state."""

    def __init__(self, tokens: Tokens, args: Arguments, group: Group) -> None:
        (*batch, entry, _), (token_count, entries) = group.batch, map(Int64, args.bounds[5:])
        mXs = each(group.tensors, lambda mX: mX[(None, None, *batch, None, None)])  # (M, N, entries, tokens)
        self.tokens, self._mXs = tokens, mXs
        first, end = Int64(0), Int64(1) if tokens.deferral and tokens.deferral.is_step else token_count
        if tokens.offsets is not None:
            entry -= 1
            first = _integer(mXs[tokens.offsets], entry, entry >= 0, first)
            end = _integer(mXs[tokens.offsets], entry + 1, entry < entries, end)
            first = Int64(cutlass.max(Int64(0), cutlass.min(first, token_count)))
            end = Int64(cutlass.max(first, cutlass.min(end, token_count)))
        slot = Int64(cutlass.select_((entry >= 0) & (entry < entries), entry, Int64(-1)))
        if tokens.accepted is not None:
            assert tokens.index is not None
            assert tokens.index_width is not None
            place = Int64(cutlass.max(_integer(mXs[tokens.accepted], entry, slot >= 0, slot), Int64(1))) - 1
            exists = (slot >= 0) & _is_before(place, mXs[tokens.index_width])
            slot = _integer(cute.domain_offset((0, 0, 0, place), mXs[tokens.index]), entry, exists, Int64(-1))
        elif tokens.index is not None:
            slot = _integer(mXs[tokens.index], entry, slot >= 0, slot)
        self.count, self.slot = Int32(end - first), slot
        #: Whether it has tokens and a state. The outputs of any other tokens are zeros.
        self.is_used = group.in_pool(slot) & (first < end)
        #: The operands, each `(rows, columns, the entry's own tokens)`.
        self.tensors: list[Any] = each(mXs, lambda mX: cute.domain_offset((0, 0, first), mX[None, None, entry, None]))
        if tokens.store is not None and tokens.store_width is not None:  # a table starts at the entry's own first token
            self.tensors[tokens.store] = mXs[tokens.store][None, None, entry, None]

    @property
    def deferral(self) -> Deferral:
        assert self.tokens.deferral is not None
        return self.tokens.deferral

    def buffer_at(self, slot: Int64) -> dict[int, cute.Tensor]:
        """By position, the arrays of a deferred matrix's buffer, each `(rows, columns, updates)`."""
        at = self.deferral.at
        positions = *at.pending, at.row_counts, at.column_counts, *(at.new or ())
        return {k: self._mXs[k][None, None, slot, None] for k in positions}

    def buffer_count(self, place: tuple[Any, Any], wanted: Boolean) -> Int32:
        """One row's copy of the count, which is `pending + DRAFT * drafts`."""
        counts, count = self.buffer_at(self.slot)[self.deferral.at.row_counts], cute.make_rmem_tensor(1, Int32)
        memory = _memory.run(cute.domain_offset((*place, 0), counts).iterator, 1)
        _memory.load(memory, _memory.run(count.iterator, 1), wanted)
        return count[0]

    def is_due(self, pending: Int32) -> Boolean:
        """Whether the state is stored, with so many updates pending."""
        total, capacity = pending + self.count, self.deferral.capacity
        rules = {"append": total >= capacity, "draft": (pending > 0) & (total > capacity), "fold": pending > 0}
        return rules.get(self.deferral.kind, Boolean(self.deferral.kind == "write"))

    def next_count(self, count: Int32) -> Int32:
        pending, kind = pending_of(count), self.deferral.kind
        if kind == "fold":
            return count - pending
        kept = Int32(cutlass.select_(self.is_due(pending), Int32(0), pending + self.count * (kind == "append")))
        return kept + DRAFT * Int32(cutlass.min(self.count, self.deferral.capacity)) if kind == "draft" else kept


def slot_after(tokens: Tokens, entry: Entry, token: Int32) -> Int64 | None:
    """The slot that takes the state after that token of the entry's own, or None if the call has no `store`."""
    if tokens.store is None:
        return None
    slots, place = entry.tensors[tokens.store], Int64(token)
    if tokens.store_width is not None:
        exists = _is_before(place, entry.tensors[tokens.store_width])
    elif tokens.stores_last:
        exists = token == entry.count - 1
    else:
        return Int64(slots[0, 0, place])
    # Loading the first slot in the place of one that does not exist needs no branch.
    slot = Int64(slots[0, 0, Int64(cutlass.select_(exists, place, Int64(0)))])
    return Int64(cutlass.select_(exists, slot, Int64(-1)))
