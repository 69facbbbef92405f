"""Whole jobs. Most are timed by the clock on the wall, so that the host's part counts too."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import geru
from asv_bench.suite.cases import ALPHA, random
from asv_bench.suite.timing import device_seconds

#: `update(A, x, y, alpha)`, in place.
UPDATES: dict[str, Callable[..., Tensor]] = {
    "geru": geru.geru,
    "addr_": lambda A, x, y, alpha: A.addr_(x, y, alpha=alpha),
}


def _seconds(work: Callable[[], object], repeats: int = 1) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def medians(works: dict[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """The median seconds of each work, over seven rounds in which they alternate."""
    rounds = [{name: _seconds(work, repeats) for name, work in works.items()} for _ in range(7)]
    return {name: statistics.median(times[name] for times in rounds) for name in works}


def training(dtype: str, in_a_graph: bool, n: int = 8192) -> dict[str, float]:
    """With gradients for the matrix and both vectors. A leaf cannot be updated, so it is cloned."""
    leaves = [random(*shape, dtype=dtype).requires_grad_() for shape in [(n, n), (n,), (n,)]]
    upstream = random(n, n, dtype=dtype)

    def both_passes(update: Callable[..., Tensor]) -> Callable[[], Any]:
        return lambda: torch.autograd.grad(update(leaves[0].clone(), *leaves[1:], ALPHA), leaves, upstream)

    works = {name: both_passes(update) for name, update in UPDATES.items()}
    for ours, theirs in zip(works["geru"](), works["addr_"](), strict=True):
        if not (ours - theirs).float().norm() <= 1e-2 * theirs.float().norm():
            raise ValueError("geru's gradients differ from those of addr_")
    return {name: device_seconds(work, [{}]) for name, work in works.items()} if in_a_graph else medians(works, 20)


def factorisation(dtype: str, n: int = 2048) -> dict[str, float]:
    """Unblocked LU, in which every update has another shape. Pivoting would cost both alike, and is left out."""
    original = random(n, n, dtype=dtype) + n * torch.eye(n, device="cuda")

    def lu(update: Callable[..., Tensor]) -> Tensor:
        A = original.clone()
        for k in range(n - 1):
            update(A[k + 1 :, k + 1 :], A[k + 1 :, k].div_(A[k, k]), A[k, k + 1 :], -1.0)
        return A

    torch.testing.assert_close(lu(UPDATES["geru"]), lu(UPDATES["addr_"]), rtol=1e-4, atol=1e-5)
    works: dict[str, Callable[[], object]] = {name: functools.partial(lu, update) for name, update in UPDATES.items()}
    return medians(works, 1)


def all_jobs() -> dict[str, dict[str, float]]:
    found = {}
    for dtype in ("bfloat16", "float32"):
        found[f"Forward and backward, 8192×8192 {dtype}, device time"] = training(dtype, in_a_graph=True)
        found[f"Forward and backward, 8192×8192 {dtype}, eager"] = training(dtype, in_a_graph=False)
    for dtype in ("float32", "float64"):
        found[f"LU of 2048×2048 {dtype}"] = factorisation(dtype)
    return found
