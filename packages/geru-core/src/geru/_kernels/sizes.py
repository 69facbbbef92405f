"""Arithmetic on sizes, which may be symbolic. What goes into a `KernelSpec` comes out as a plain int."""

import functools
import itertools
import operator
from collections.abc import Sequence

from geru._base.errors import Unsupported
from geru._base.symbolic import maximum
from geru._kernels.specs import DeviceInfo, LaunchArgs

#: The widest load or store.
VECTOR_BYTES = 16
CACHE_LINE_BYTES = 128
#: How many registers a multiprocessor has. Its threads share them.
REGISTERS = 1 << 16
#: A divisor is exact for numbers of up to this many bits.
DIVIDEND_BITS = 30


def ceil_div(a: int, b: int) -> int:
    return (a + (b - 1)) // b


def power_of_two(size: int, most: int = 0) -> int:
    """The least power of two that is no smaller than `size`; but no more than `most`, if that is given."""
    if most and size > most // 2:
        return most
    return 1 << int(maximum(size - 1, 0).bit_length())


def common_vector(most: int, *counts: int) -> int:
    """The longest vector, of up to `most` elements, that divides all the counts. Its length is a power of two."""
    bits = functools.reduce(operator.or_, counts, 0)
    while bits & (most - 1):
        most //= 2
    return most


def aligned_half(size: int) -> int:
    """Where to cut an axis in two. A multiple of 16, if it can be, leaves both halves as aligned as the whole."""
    return size // 32 * 16 if size >= 32 else size // 2


def divisors(sizes: Sequence[int]) -> tuple[tuple[int, int, int], ...]:
    """`LaunchArgs.divisors`, for division by multiplication (Granlund and Montgomery, 1994)."""

    def divisor(size: int) -> tuple[int, int, int]:
        shift = (size - 1).bit_length() + DIVIDEND_BITS
        return size, ceil_div(1 << shift, size), shift

    return *map(divisor, sizes[:-1]), (sizes[-1], 0, 0)


def blocks_that_fit(threads: int, registers: int) -> int:
    """The `min_blocks_per_sm` that caps each thread of a block at about so many registers."""
    return max(1, REGISTERS // (registers * threads))


def needs_64_bits(args: LaunchArgs) -> bool:
    return any(abs(value) >= 1 << 31 for value in itertools.chain(args.bounds, *args.strides))


def check_grid(blocks: int, device: DeviceInfo) -> None:
    if blocks > device.max_blocks:
        raise Unsupported(f"a grid cannot hold {blocks} blocks; split the batch")
