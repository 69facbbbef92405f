"""The dispatches that cover one piece of a launch, and the sizes that each is given."""

from typing import NamedTuple

from geru_wgpu._pieces import Box


class Grid(NamedTuple):
    #: Which of the family's kernels it runs.
    kernel: str
    blocks: int
    #: The sizes by which the kernel takes a number apart, finest first.
    divisors: list[int]
    #: What else that kernel needs.
    fields: dict[str, int]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def size_fields(box: Box) -> dict[str, int]:
    return {f"size{d}": len(own) for d, own in enumerate(box)}


def division_fields(divisors: list[int]) -> dict[str, int]:
    """With these, `n // size` is the upper word of `2 * n * multiplier`, shifted (Granlund and Montgomery, 1994)."""
    fields: dict[str, int] = {}
    for d, size in enumerate(divisors[:-1]):
        shift = (size - 1).bit_length()
        fields |= {f"divisor{d}": size, f"multiplier{d}": ceil_div(1 << (31 + shift), size), f"shift{d}": shift}
    return fields
