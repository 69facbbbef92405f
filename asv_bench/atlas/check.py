"""Whether a call wrote the right values, and nothing beside them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from asv_bench.atlas.formulas import results
from asv_bench.suite.cases import Arrays
from asv_bench.suite.operands import memory_of
from asv_bench.suite.ordinary import Call


class WrongResult(Exception):
    pass


def check(call: Call, run: Callable[..., Any], arrays: Arrays) -> None:
    """Run it once, and compare every element that it writes with the float64 answer."""
    expected = results(call, arrays, torch.float64)
    before = {name: memory_of(arrays[name]).clone() for name in expected}
    run(**arrays)
    for name, wanted in expected.items():
        got = arrays[name].to(wanted.dtype)
        if name == "S" and "index" in arrays:
            got = got[arrays["index"]]
        is_right = (got - wanted).abs() <= _tolerance(call, wanted, arrays[name].dtype)  # NaN is never right
        if not is_right.all():
            first = is_right.flatten().byte().argmin()
            at = tuple(int(k) for k in torch.unravel_index(first.cpu(), wanted.shape))
            raise WrongResult(f"{name}{list(at)} is {got[at].item():.9g}, and should be {wanted[at].item():.9g}")
        if not _has_same_gaps(arrays[name], before[name]):
            raise WrongResult(f"memory between the elements of {name} was written")


def _tolerance(call: Call, wanted: Tensor, stored: torch.dtype) -> Tensor:
    """The rounding to the stored type, and an allowance for the arithmetic that is wide enough for long sums.

    Terms may cancel, so that allowance also grows with the size of a typical element. A scan may use tensor cores.
    """
    allowance = 1e-11 if call.real == "float64" else 1e-3 if call.op == "scan" else 1e-4
    size, limits = wanted.abs(), torch.finfo(stored)
    return (limits.eps / 2 + allowance) * size + (allowance * size.square().mean().sqrt() + limits.eps * limits.tiny)


def _has_same_gaps(array: Tensor, old_memory: Tensor) -> bool:
    """Whether the array's memory is as it was, but for its own elements. `old_memory` is overwritten."""
    old_memory.as_strided(array.shape, array.stride(), array.storage_offset()).copy_(array)
    return torch.equal(old_memory.view(torch.uint8), memory_of(array).view(torch.uint8))
