"""Which tokens of a scan are a program's, and which slots of the pool it reads and writes."""

import triton
import triton.language as tl

from geru_triton._grid import unravel_int64


@triton.jit
def sequence_of(
    operands: tl.tuple, bounds: tl.tuple, divisors: tl.tuple, strides: tl.tuple, TOKENS: tl.constexpr
) -> tl.tuple:
    """The program's coordinates but for the token; the start and end of its tokens; and the slot it reads, or -1.

    `TOKENS` is the kernel's `geru.toolkit.Tokens`.
    """
    AXIS: tl.constexpr = len(divisors) - 2  # the axis of the entries
    block = unravel_int64(tl.program_id(0), divisors)
    slots, tokens, entries = bounds[3], bounds[5].to(tl.int64), bounds[6]
    entry, first, end = block[AXIS], tl.full((), 0, tl.int64), tokens
    if TOKENS.offsets is not None:
        offsets, stride = operands[TOKENS.offsets], strides[TOKENS.offsets][AXIS]
        entry -= 1
        first = tl.load(offsets + entry * stride, entry >= 0, 0).to(tl.int64)
        end = tl.where(entry < entries, tl.load(offsets + (entry + 1) * stride, entry < entries, 0).to(tl.int64), end)
        first, end = tl.maximum(0, tl.minimum(first, tokens)), tl.minimum(end, tokens)
    slot, is_entry = entry, (entry >= 0) & (entry < entries)
    if TOKENS.index is not None:
        slot = tl.load(operands[TOKENS.index] + entry * strides[TOKENS.index][AXIS], is_entry, 0)
        slot = slot.to(tl.int64)
    return block[:AXIS] + (entry,), first, end, tl.where(is_entry & (slot >= 0) & (slot < slots), slot, -1)


@triton.jit
def slot_to_write(
    operands: tl.tuple, strides: tl.tuple, entry: tl.tuple, token: tl.tensor, STORE: tl.constexpr
) -> tl.tensor:
    """The slot that takes the state after a token.

    `entry` is the coordinates that `sequence_of` gives, and `STORE` the position of the operand that lists the slots.
    """
    AXIS: tl.constexpr = len(entry) - 1
    own = strides[STORE]
    return tl.load(operands[STORE] + entry[AXIS] * own[AXIS] + token * own[AXIS + 1]).to(tl.int64)
