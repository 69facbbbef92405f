"""Which ranges of which buffers a dispatch binds.

WebGPU lets no buffer be both read-only and writable in a dispatch, and no two writable bindings overlap. So all the
operands in a buffer that is written are bound as writable, and those whose ranges meet share one binding.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from geru_wgpu._memory import OFFSET_BITS


class Binding(NamedTuple):
    #: Addresses. The end is on a 16-byte boundary, which may be past that of a user's buffer.
    start: int
    end: int
    #: The positions of its operands.
    members: tuple[int, ...]
    is_writable: bool


def bindings_of(spans: Mapping[int, tuple[int, int]], written: Collection[int], alignment: int) -> list[Binding]:
    """`spans` has each operand's lowest address, and one past its highest. The result is sorted by members."""
    writable = {spans[k][0] >> OFFSET_BITS for k in written}
    found: list[Binding] = []
    for k, (low, high) in sorted(spans.items(), key=lambda item: item[1]):
        own = Binding(low - low % alignment, high + -high % 16, (k,), low >> OFFSET_BITS in writable)
        if own.is_writable and found and own.start < found[-1].end:
            last = found.pop()
            own = Binding(last.start, max(last.end, own.end), tuple(sorted([*last.members, k])), is_writable=True)
        found.append(own)
    return sorted(found, key=lambda binding: binding.members)
