"""The groups of threads in a block's stack. Each has lines of its own, and most blocks are just one group."""

import functools
import operator
from typing import Any

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from geru.toolkit import Variant
from geru_cute._walk import WARP, unravel


def sharers(v: Variant) -> tuple[int, int]:
    """`(first, end)`: threads share a line if their numbers differ only in the bits from `first` up to below `end`."""
    first = (v.across if v.reduced else 1) * (v.stack if v.interleaved else 1)
    return first, first * (v.down if v.reduced else v.across)


def spread(v: Variant) -> int:
    """Among how many neighbouring threads a sum leaves their lines, so that each has every so many."""
    return min(v.across, WARP) if v.halving else 1


def _split(thread: Int32, finest: int) -> tuple[Int32, Int32]:
    """The remainder and the quotient by a power of two."""
    return thread & (finest - 1), thread >> (finest.bit_length() - 1)


class Group:
    """The group of this thread, in the block of that number."""

    def __init__(self, v: Variant, block: Int32, divisors: Any) -> None:
        #: The thread's number within its group.
        self.member = cute.arch.thread_idx()[0]
        #: Groups past the end repeat the last one with their accesses masked, so that every thread reaches a barrier.
        self.exists, place = Boolean(True), Int32(0)
        if v.stack > 1:
            if v.interleaved:
                own, self.member = _split(self.member, v.stack)
            else:
                self.member, own = _split(self.member, v.across * v.down)
            groups = functools.reduce(operator.mul, (size for size, _, _ in divisors))
            count = Int32(cutlass.min(groups - block * v.stack, Int32(v.stack)))
            place, self.exists = Int32(cutlass.min(own, count - 1)), own < count
        found = [Int64(coordinate) for coordinate in unravel(block * v.stack + place, divisors)]
        #: Which band of which matrix it has, and which segment of its lines.
        self.band, self.segment, *self.batch = [*found[-2:], *found[:-2]] if v.interleaved else found
