"""Tiles for lines that are too long for registers, on a backend that has `Target.fits_tiles`.

A block loops over such a line, and has loads in flight for only a part of each round. The numbers here come from sweeps
over the atlas's calls on an H200.
"""

from geru._schedule.pieces import Sizes
from geru._schedule.work import Block, LineTile, blocks_that_fit

#: Of a line that runs along memory, a thread takes up to this many single elements in a round, and this many bytes.
MOST_ELEMENTS = 16
MOST_BYTES = 64
#: With more vectors along its lines than this, a thread has no registers for so many elements of each.
MOST_VECTORS = 4
#: The vectors along a line of so many bytes do not stay in L1, so each tile should have several rows to share them.
LONG_LINE_BYTES = 1 << 20
#: From this many columns on, a tile of 16-bit elements whose lines run down it is made wider and less tall.
LEAST_COLUMNS_TO_WIDEN = 1024


def of_single_elements(
    tile: LineTile, sizes: Sizes, block: Block, itemsize: int, reduced: int, has_costly_columns: bool
) -> LineTile:
    """Reshape a tile that is not packed, so that a block touches long runs of memory.

    If each column costs much, in gates or in loads of vectors, the tile keeps its many rows, which share that cost.
    """
    if not reduced and not has_costly_columns:
        unroll = min(tile.unroll, max(1, block.unroll // 4))
        tile = tile._replace(unroll=unroll, vector=min(MOST_ELEMENTS, MOST_BYTES // itemsize))
    elif reduced and itemsize == 2 and sizes[0] >= LEAST_COLUMNS_TO_WIDEN:
        tile = tile._replace(unroll=max(1, tile.unroll // 2), vector=2 * tile.vector)
    elif reduced and itemsize == 2 and tile.vector == 1 and tile.across >= 8:
        # A thread with one column would load more elements of the vectors than of the matrix.
        tile = tile._replace(across=tile.across // 2, down=2 * tile.down, vector=2)
    return tile._replace(resident_blocks=blocks_that_fit(tile.across * tile.down, 128))


def gains_by_prefetching(tile: LineTile, itemsize: int) -> bool:
    """Whether to ask L2 for the next round's tile. Whole vectors of wider elements keep memory busy without that."""
    return not tile.packed or itemsize == 2
