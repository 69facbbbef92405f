"""The dispatches that cover one piece of a launch, and the sizes that each is given."""

import math
from typing import NamedTuple

from geru.toolkit import Geometry, Variant
from geru_wgpu._pieces import Box

RIM_THREADS = 64


class Grid(NamedTuple):
    #: Whether it takes what the vectors of a ragged walk leave out.
    is_rim: bool
    blocks: int
    #: The sizes by which the kernel takes a number apart, finest first.
    divisors: list[int]
    #: What else its walk needs.
    fields: dict[str, int]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def grids_of(v: Variant, geometry: Geometry, box: Box) -> list[Grid]:
    sizes = list(map(len, box))
    (columns, rows), batch, count = sizes[:2] if v.rank > 1 else (sizes[0], 1), sizes[2 : v.rank], math.prod(sizes)
    fields = {f"size{d}": size for d, size in enumerate(sizes)}
    width, height = v.across * v.vector, v.down * v.unroll

    if v.walk == "lines":
        chunks, slots = geometry.bounds[2:4]
        kept, along, chunk = (
            (ceil_div(columns, width), rows, height) if v.reduced else (ceil_div(rows, height), columns, width)
        )
        grid = [kept, max(1, ceil_div(along, chunks * chunk)), *batch]
        fields |= {"chunks": chunks, "slots": slots} | {f"first_slot{d}": box[d].start for d in range(v.rank, len(box))}
        return [Grid(False, math.prod(grid), grid, fields)]

    if v.walk == "flat":
        body = Grid(False, ceil_div(count // v.vector, v.across * v.unroll), sizes, {"count": count})
        rim = Grid(True, 1, sizes, {"count": count})
    else:
        tiles = ceil_div(columns // v.vector * v.vector if v.packed else columns, width)
        in_panel, period = min(max(tiles, 1), geometry.divisors[0][0]), geometry.divisors[1][0]
        grid = [in_panel, period, ceil_div(rows, period * height), ceil_div(tiles, in_panel), *batch]
        body, rims = Grid(False, math.prod(grid), grid, fields), [2 * v.vector, *sizes[1:]]
        rim = Grid(True, ceil_div(math.prod(rims), RIM_THREADS), rims, fields | {"count": math.prod(rims)})
    return [body] * (body.blocks > 0) + [rim] * v.ragged


def division_fields(divisors: list[int]) -> dict[str, int]:
    """With these, `n // size` is the upper word of `2 * n * multiplier`, shifted (Granlund and Montgomery, 1994)."""
    fields: dict[str, int] = {}
    for d, size in enumerate(divisors[:-1]):
        shift = (size - 1).bit_length()
        fields |= {f"divisor{d}": size, f"multiplier{d}": ceil_div(1 << (31 + shift), size), f"shift{d}": shift}
    return fields
