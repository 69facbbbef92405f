"""Tiles for lines that are not whole vectors, on a backend that has `Target.fits_tiles`.

Such a line moves an element at a time, and then instructions are the limit, and not memory. So few threads share a
line, which saves shuffles, and the tile is no larger than it must be, which saves idle threads and masks.

The numbers here come from counts of instructions and registers on sm_90.
"""

from typing import NamedTuple

from geru._schedule.pieces import Sizes
from geru._schedule.space import ceil_div, power_of_two
from geru._schedule.work import REGISTERS, Block, LineTile

#: The best guess. A thread holds up to 8 registers of the matrix for each of `Block.unroll`.
BLOCK = Block(128, 4)
MOST_REGISTERS = 128
SECTOR_BYTES = 32


class Arrangement(NamedTuple):
    """What the choice needs to know of how a matrix lies in memory."""

    itemsize: int
    #: The kernel's axis along which the lines run.
    reduced: int
    #: Whether each matrix is one run of memory, which a block can stage.
    is_dense: bool
    #: Whether neighbours in memory belong to different matrices.
    is_interleaved: bool


def sharers_of(length: int, lies: Arrangement) -> int:
    """How many threads share a line. That decides the order of its sum, so the batch must have no part in it."""
    words = ceil_div(lies.itemsize, 4)
    most = ceil_div(16 if lies.reduced else 10, words)
    sharers = power_of_two(ceil_div(length, most))
    if not lies.reduced and not lies.is_dense:  # each access of a line's threads should fill a sector
        sharers = max(sharers, min(SECTOR_BYTES // lies.itemsize, power_of_two(length) // 2))
    return min(sharers, 64 if lies.reduced else 128)


def snug_tile(sizes: Sizes, lies: Arrangement, block: Block, is_large: bool, may_stack: bool) -> LineTile:
    """Only a large call gets a tile of its exact size. The others share a few kernels, and have the same bits."""
    length, lines = max(1, sizes[lies.reduced]), sizes[1 - lies.reduced]
    sharers = sharers_of(length, lies)
    along = ceil_div(length, sharers) if is_large else power_of_two(ceil_div(length, sharers))
    most_lines = max(1, round(8 * block.unroll / ceil_div(lies.itemsize, 4) / along))

    # Threads that are neighbours in a warp should hold neighbours in memory.
    is_interleaved = lies.is_interleaved and may_stack and is_large
    neighbours = 32 if is_interleaved else 16 if lies.reduced and lines > 64 else 1
    threads = min(512, max(block.threads, sharers * neighbours))
    abreast = min(threads // sharers, power_of_two(ceil_div(lines, most_lines)))
    if is_interleaved:
        abreast = min(abreast, max(1, threads // sharers // neighbours))
    if not may_stack:
        abreast = max(abreast, 32 // sharers)
        threads = sharers * abreast
    own = ceil_div(lines, abreast * ceil_div(lines, abreast * most_lines))
    own = own if is_large else min(power_of_two(own), power_of_two(most_lines + 1) // 2)

    shape = (abreast, sharers, along, own) if lies.reduced else (sharers, abreast, own, along)
    return LineTile(
        *shape,
        packed=False,
        stack=threads // (sharers * abreast),
        interleaved=is_interleaved,
        snug=is_large and sizes[lies.reduced] > 0,
        resident_blocks=max(1, REGISTERS // (MOST_REGISTERS * threads)),
    )
