"""The sweep that `geru.Deferred` is for: read a column and a row, and update the matrix with them, site after site."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import geru

from .cases import random
from .measured import Figures
from .timing import best_times

#: A whole sweep then changes the matrix by a fraction of its norm, so that no value overflows or dies away.
ALPHA = 0.01
#: Four times the largest capacity.
UPDATES = 256
#: One whole sweep over a matrix, in place.
Sweep = Callable[[], object]


@dataclass(frozen=True)
class SweepCase:
    #: "cuda" for a tensor, or "cpu" for a NumPy array.
    device: str
    size: int
    dtype: str

    @property
    def name(self) -> str:
        return f"{self.size}×{self.size} {self.dtype}"

    @property
    def sites(self) -> list[int]:
        return [k % self.size for k in range(UPDATES)]

    def matrix(self) -> Any:
        """Row-major, with normally distributed values."""
        if self.device == "cuda":
            return random(self.size, self.size, dtype=self.dtype)
        parts = 2 if "complex" in self.dtype else 1
        values = np.random.default_rng(0).standard_normal((self.size, parts * self.size), np.finfo(self.dtype).dtype)
        return values.view(self.dtype)

    def clock(self) -> float:
        """The time on the wall, once the device has finished its work."""
        if self.device == "cuda":
            import torch

            torch.cuda.synchronize()
        return time.perf_counter()


def cases_on(device: str) -> list[SweepCase]:
    sizes = [128, 256, 512, 1024, 2048, 4096, *[8192] * (device == "cuda")]
    return [SweepCase(device, size, dtype) for dtype in ("float32", "float64", "complex128") for size in sizes]


def deferred(A: Any, sites: Sequence[int]) -> Sweep:
    """At the default capacity. The buffer is made once, as a peer's vectors are."""
    D = geru.Deferred(A)

    def sweep() -> None:
        for i in sites:
            geru.geru(D, D[:, i], D[i, :], ALPHA)
        D.flush()

    return sweep


def seconds_an_update(case: SweepCase, sweep: Sweep) -> float:
    began = case.clock()
    sweep()
    return (case.clock() - began) / UPDATES


def _timer(case: SweepCase) -> Callable[[], float]:
    """It times a deferred sweep, each time from the same values."""
    A, start = case.matrix(), case.matrix()
    sweep = deferred(A, case.sites)

    def measure() -> float:
        A[...] = start
        return seconds_an_update(case, sweep)

    return measure


def tracked(cases: Sequence[SweepCase]) -> Figures:
    """For asv, which also measures commits that have no `Deferred`."""
    if not hasattr(geru, "Deferred"):
        return {}
    return best_times({case.name: _timer(case) for case in cases}, rounds=20)
