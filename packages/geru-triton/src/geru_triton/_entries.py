"""Which tokens of a scan are a program's, and which slots of the pool it reads and writes."""

import triton
import triton.language as tl

from geru_triton._kernels import wide_coordinates


@triton.jit
def sequence_of(
    arguments: tl.tuple, bounds: tl.tuple, divisors: tl.tuple, strides: tl.tuple, V: tl.constexpr
) -> tl.tuple:
    """The program's coordinates but for the token; the start and end of its tokens; and the slot it reads, or -1."""
    block = wide_coordinates(tl.program_id(0), divisors)
    slots, tokens, entries = bounds[3], bounds[5].to(tl.int64), bounds[6]
    entry, first, end = block[V.rank - 2], tl.full((), 0, tl.int64), tokens
    if V.tokens.offsets is not None:
        offsets, stride = arguments[V.tokens.offsets], strides[V.tokens.offsets][V.rank - 2]
        entry -= 1
        first = tl.load(offsets + entry * stride, entry >= 0, 0).to(tl.int64)
        end = tl.where(entry < entries, tl.load(offsets + (entry + 1) * stride, entry < entries, 0).to(tl.int64), end)
        first, end = tl.maximum(0, tl.minimum(first, tokens)), tl.minimum(end, tokens)
    slot, is_entry = entry, (entry >= 0) & (entry < entries)
    if V.tokens.index is not None:
        slot = tl.load(arguments[V.tokens.index] + entry * strides[V.tokens.index][V.rank - 2], is_entry, 0)
        slot = slot.to(tl.int64)
    return block[: V.rank - 2] + (entry,), first, end, tl.where(is_entry & (slot >= 0) & (slot < slots), slot, -1)


@triton.jit
def slot_to_write(
    arguments: tl.tuple, strides: tl.tuple, entry: tl.tensor, token: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """What the store says for a token."""
    own = strides[V.tokens.store]
    return tl.load(arguments[V.tokens.store] + entry * own[V.rank - 2] + token * own[V.rank - 1]).to(tl.int64)
