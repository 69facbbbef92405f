"""Making sure that a call made of array operations will not run out of memory after it has begun to write."""

import math
import mmap
from collections.abc import Sequence
from typing import Any

from geru._base.positions import X, Y
from geru._base.types import ITEMSIZES
from geru._ops.deferred_step import DeferredStep
from geru._ops.problem import Problem
from geru._ops.recipe import parse

#: How many temporaries of a block's size are allowed for, with those inside the primitives.
_TEMPORARIES = 16
#: An allocator asks the system for somewhat more than it hands out.
_SLACK_BYTES = 2 << 20


def check_memory(problem: Problem, operands: Sequence[Any], limit: int) -> None:
    """Raise MemoryError unless the host has room for the temporaries of blocks of `limit` elements.

    The memory is mapped and never touched, which takes microseconds. A device needs no such check: its allocator keeps
    the first block's temporaries, which are made before the first write, for the later blocks.
    """
    if problem.device.kind != "cpu":
        return
    parsed = parse(problem.recipe)
    shape = parsed.shape_of([getattr(value, "shape", None) for value in operands])
    # A scan's blocks hold whole rows, for one token at a time.
    block = min(math.prod(shape[1:]), max(limit, shape[-1])) if parsed.has_tokens else min(math.prod(shape), limit)
    if isinstance(parsed.operation, DeferredStep):  # a block's pending vectors may be larger than its few rows
        pending = [operands[k].shape for k in parsed.operation.positions(len(operands)).pending]
        block = max(block, min(max(map(math.prod, pending)), max(limit, pending[0][0] * shape[-1])))
    elements = _TEMPORARIES * block
    if parsed.has_factors:
        elements += 2 * sum(min(math.prod(operands[k].shape), block * operands[k].shape[-1]) for k in (X, Y))
    size = elements * ITEMSIZES[problem.arithmetic] + _SLACK_BYTES
    try:
        mmap.mmap(-1, size, access=mmap.ACCESS_COPY).close()
    except OSError:
        raise MemoryError(f"geru needs {size >> 20} MiB for temporaries, and has written nothing") from None
