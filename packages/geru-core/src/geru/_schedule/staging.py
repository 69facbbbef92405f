"""Which operands a block moves through shared memory.

A row of odd length starts at any address, so a thread can reach its elements only one at a time, and a warp's stores
end within sectors and cache lines. But the rows of a dense matrix follow each other. A block's part of it is then one
long run, which the block can move 16 bytes at a time.
"""

import math
from dataclasses import replace

from geru._schedule.pieces import Sizes
from geru._schedule.space import strides_of_a_run
from geru._schedule.variant import Slot
from geru._schedule.work import LineTile

#: Any kernel may have 48 KiB of shared memory, and its sums need up to a third as much as the run.
MOST_BYTES = 32 << 10


def fits(strides: tuple[int, ...], itemsize: int, sizes: Sizes, tile: LineTile, reduced: int) -> bool:
    """Whether an array can be staged. The axes are in the kernel's order."""
    has_room = tile.stack * math.prod(tile.extents) * itemsize <= MOST_BYTES
    return has_room and _is_one_run(strides, sizes, tile, reduced)


def _is_one_run(strides: tuple[int, ...], sizes: Sizes, tile: LineTile, reduced: int) -> bool:
    """Whether each block's part of the array is one run."""
    columns, rows = sizes[:2]
    of_rows, (down, along, *_) = strides_of_a_run(sizes), strides_of_a_run((rows, columns))
    by_lines, other_way = ((along, down), of_rows[:2]) if reduced else (of_rows[:2], (along, down))
    has_whole_matrices = sizes[1 - reduced] <= tile.extents[1 - reduced]
    if tile.stack > 1 and not (has_whole_matrices and strides[2 : len(sizes)] == of_rows[2:]):
        return False
    return strides[:2] == by_lines or (has_whole_matrices and strides[:2] == other_way)


def marked(slots: list[Slot], operands: tuple[int, ...]) -> list[Slot]:
    return [replace(slot, staged=True) if k in operands else slot for k, slot in enumerate(slots)]
