"""Tiles for lines that are not whole vectors, on a backend that has `Target.fits_tiles`.

Such a line moves an element at a time, and then instructions are the limit, and not memory. So few threads share a
line, which saves shuffles, and the tile is no larger than it must be, which saves idle threads and masks. A thread
takes as many lines as its registers hold, because it spends a few hundred instructions on finding its place.

The numbers here come from sweeps over the atlas's calls on an H200.
"""

from typing import NamedTuple

from geru._schedule.holdings import Holdings
from geru._schedule.pieces import Sizes
from geru._schedule.space import ceil_div, power_of_two
from geru._schedule.work import Block, LineTile, blocks_that_fit

#: The best guess.
BLOCK = Block(128, 4)
#: A thread's operands may take this many registers for each of `Block.unroll`.
REGISTERS_OF_A_TURN = 22
#: In complex128 the vectors alone take half of those, and a thread would have too few lines to share them.
REGISTERS_OF_A_TURN_IN_COMPLEX128 = 31
#: More lines than this for each thread gained nothing.
MOST_LINES = 12
#: The most threads that share a line that runs along memory.
MOST_SHARERS = 256
#: Lines that run down the tile stand up to this many abreast, as long as the block has at most so many threads. A
#: larger block would have a multiprocessor to itself, which then loads nothing while it sums.
MOST_ABREAST, MOST_THREADS = 16, 256
SECTOR_BYTES = 32


class Arrangement(NamedTuple):
    """What the choice needs to know of how a matrix lies in memory."""

    itemsize: int
    #: The kernel's axis along which the lines run.
    reduced: int
    #: Whether no two elements of a matrix are near each other.
    is_scattered: bool
    #: Whether neighbours in memory belong to different matrices.
    is_interleaved: bool


def sharers_of(length: int, lies: Arrangement, holds: Holdings) -> int:
    """How many threads share a line. That decides the order of its sum, so the batch must have no part in it."""

    def with_at_most(registers: int) -> int:
        return min(MOST_SHARERS, power_of_two(ceil_div(length, ceil_div(registers, holds.words))))

    if lies.is_scattered:
        return min(with_at_most(20 if holds.along <= 4 else 10), 128)
    if lies.reduced:  # more than 32 leave few threads abreast, and are only better than spilling
        return max(min(with_at_most(16), 32), with_at_most(36))
    # Each store of a line's threads should fill two sectors. If a line has sums or many vectors, each more thread costs
    # too much, and one sector or eight threads must do.
    sectors = 1 if holds.sums or holds.along > 3 else 2
    abreast = min(sectors * SECTOR_BYTES // lies.itemsize, power_of_two(length))
    return max(with_at_most(10), min(abreast, 8) if holds.sums else abreast)


def snug_tile(
    sizes: Sizes, lies: Arrangement, holds: Holdings, block: Block, is_large: bool, may_stack: bool
) -> LineTile:
    """Only a large call gets a tile of its exact size. The others share a few kernels, and have the same bits."""
    length, lines = max(1, sizes[lies.reduced]), sizes[1 - lies.reduced]
    sharers, is_interleaved = sharers_of(length, lies, holds), lies.is_interleaved and may_stack and is_large
    along = ceil_div(length, sharers) if is_large else power_of_two(ceil_div(length, sharers))
    of_a_turn = REGISTERS_OF_A_TURN_IN_COMPLEX128 if lies.itemsize == 16 else REGISTERS_OF_A_TURN
    most_lines = max(1, min(MOST_LINES, holds.lines_within(block.unroll * of_a_turn, along)))

    # Threads that are neighbours in a warp should hold neighbours in memory.
    enough = power_of_two(ceil_div(lines, most_lines))
    if lies.reduced and not lies.is_scattered:
        enough = max(enough, min(8, power_of_two(lines)))
    neighbours = 32 if is_interleaved else min(MOST_ABREAST, MOST_THREADS // sharers, enough) if lies.reduced else 1
    threads = min(512, max(block.threads, sharers * neighbours))
    abreast = min(threads // sharers, enough)
    if is_interleaved:
        abreast = min(abreast, max(1, threads // sharers // neighbours))
    if not may_stack:
        abreast = max(abreast, 32 // sharers)
        threads = sharers * abreast
    own = ceil_div(lines, abreast * ceil_div(lines, abreast * most_lines))
    own = own if is_large else min(power_of_two(own), power_of_two(most_lines + 1) // 2)

    # A cap on registers that makes a thread spill costs far more than a block less on each multiprocessor.
    cap = 128 if holds.registers(along, own) <= BLOCK.unroll * REGISTERS_OF_A_TURN or threads > 128 else 168
    shape = (abreast, sharers, along, own) if lies.reduced else (sharers, abreast, own, along)
    return LineTile(
        *shape,
        packed=False,
        stack=threads // (sharers * abreast),
        interleaved=is_interleaved,
        snug=is_large and sizes[lies.reduced] > 0,
        resident_blocks=blocks_that_fit(threads, cap),
    )
