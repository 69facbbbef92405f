"""The shapes of block for the walk "product". They come from sweeps at 8192², on an H200.

With a small k, memory is the limit, and many small blocks keep it busiest. As k grows, so does the cost of loading the
factor of the columns, and a block takes more tiles to spread that over.
"""

from typing import NamedTuple


class Strip(NamedTuple):
    """A block takes up to `tiles` tiles, one below the other. Tuning varies the first four fields."""

    threads: int
    width: int
    height: int
    tiles: int
    #: The most that a thread may have.
    registers: int = 128
    #: Whether it asks L2 for its next tile. That takes registers too.
    prefetches: bool = True


#: For the bytes of an element of the matrix, and of a factor as it is multiplied: the strip up to each k. The last
#: is for any longer k too.
Table = dict[tuple[int, int], dict[int, Strip]]

BY_FMAS: Table = {
    (2, 4): {16: Strip(128, 128, 32, 4)},
    (4, 4): {16: Strip(128, 64, 32, 1), 17: Strip(128, 128, 32, 1)},
    (8, 4): {16: Strip(128, 32, 32, 1)},
    (8, 8): {4: Strip(128, 32, 32, 1), 16: Strip(128, 64, 32, 1)},
    (16, 8): {4: Strip(128, 32, 32, 1), 16: Strip(128, 32, 64, 1, 256)},
}

_FLOAT32 = {
    16: Strip(128, 64, 64, 1),
    32: Strip(128, 64, 32, 8),
    64: Strip(128, 128, 16, 32, 256),
    65: Strip(128, 64, 64, 1),
}
ON_TENSOR_CORES: Table = {
    (2, 2): {
        32: Strip(128, 128, 32, 4),
        64: Strip(128, 128, 32, 16),
        128: Strip(128, 128, 32, 32, 256),
        129: Strip(256, 128, 64, 1),
    },
    (4, 2): {
        32: Strip(128, 64, 32, 4),
        64: Strip(256, 128, 32, 4),
        128: Strip(256, 128, 32, 32),
        129: Strip(256, 128, 64, 1),
    },
    (2, 4): _FLOAT32,
    (4, 4): _FLOAT32,
    (8, 4): {32: Strip(128, 32, 32, 8)},
    (8, 8): {16: Strip(128, 64, 32, 1), 32: Strip(128, 64, 16, 4), 64: Strip(256, 64, 32, 32, prefetches=False)},
    (16, 8): {16: Strip(128, 32, 32, 1)},
}

_FLOAT32_BY_64 = {16: Strip(128, 64, 64, 1), 64: Strip(128, 64, 64, 32, 256), 65: Strip(128, 64, 64, 1)}
#: For a backend whose largest instruction makes 64 rows.
BY_64_ROWS: Table = {
    (2, 2): {64: Strip(128, 128, 32, 4), 128: Strip(256, 128, 64, 32, 256), 129: Strip(256, 128, 64, 1)},
    (4, 2): {
        32: Strip(128, 64, 32, 1),
        64: Strip(128, 128, 32, 4),
        128: Strip(128, 128, 32, 32, 256),
        129: Strip(256, 128, 64, 1),
    },
    (2, 4): _FLOAT32_BY_64,
    (4, 4): _FLOAT32_BY_64,
    (8, 4): {32: Strip(128, 64, 32, 32, 256)},
    (8, 8): {16: Strip(128, 64, 32, 1), 32: Strip(128, 64, 32, 4, 168, False), 64: Strip(128, 64, 32, 32, 256)},
    (16, 8): {16: Strip(128, 32, 64, 1, 256)},
}

#: For a real matrix that moves an element at a time, and a k up to 32. Each element in flight then takes a register.
PIECEMEAL = Strip(128, 64, 32, 4)


def best_strip(table: Table, itemsizes: tuple[int, int], k: int) -> Strip:
    by_k = table[itemsizes]
    return by_k[min((most for most in by_k if k <= most), default=max(by_k))]


def variations(best: Strip) -> list[Strip]:
    """What tuning tries, with that one first."""
    taller = best._replace(width=best.width // 2, height=best.height * 2)
    others = (strip._replace(tiles=tiles) for strip in (best, taller) for tiles in (1, 4, 16))
    return list(dict.fromkeys([best, *others]))
