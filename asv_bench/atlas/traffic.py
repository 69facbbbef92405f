"""The bytes that a call must move."""

import functools

import numpy as np

from asv_bench.suite.operands import Operand
from asv_bench.suite.ordinary import Call

#: The least that the memory bus moves at once.
SECTOR_BYTES = 32


def traffic(call: Call) -> int:
    """The bytes of every sector that is read, and again of every one that is written."""
    return sum(SECTOR_BYTES * sectors(o) * (o.is_read + o.is_written) for o in call.operands().values())


def sectors(operand: Operand) -> int:
    """How many sectors hold an element of the operand."""
    itemsize = np.dtype(operand.dtype).itemsize
    axes = [(stride * itemsize, size) for stride, size in zip(operand.strides, operand.shape, strict=True) if size > 1]
    return _sectors(tuple(sorted(axes, reverse=True)), operand.layout.offset * itemsize % SECTOR_BYTES)


@functools.cache
def _sectors(axes: tuple[tuple[int, int], ...], start: int) -> int:
    """Each axis is a stride in bytes and a size, outermost first. The first element is `start` bytes into a sector.

    Each slice along the outermost axis is counted, less a sector if it ends in the one where the next begins.
    Slices that are 32 apart lie alike in their sectors, so only the first 32 are looked at.
    """
    if not axes:
        return 1
    (stride, size), inner = axes[0], axes[1:]
    last, total = sum(step * (length - 1) for step, length in inner), 0
    for k in range(min(size, SECTOR_BYTES)):
        at = start + k * stride
        total += len(range(k, size, SECTOR_BYTES)) * _sectors(inner, at % SECTOR_BYTES)
        if (at + last) // SECTOR_BYTES == (at + stride) // SECTOR_BYTES:
            total -= len(range(k, size - 1, SECTOR_BYTES))
    return total
