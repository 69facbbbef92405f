"""Benchmarks that run on any machine."""

import functools
import itertools
import os
import subprocess
import sys
import tempfile
import tracemalloc
from collections.abc import Callable
from statistics import median
from typing import Any

import numpy as np

import geru

from . import sweeps
from .cpu_cases import CPU_CASES
from .measured import ROUNDS, Figures, Measured, in_rounds
from .timing import sample

SWEEPS = [sweeps.SweepCase("cpu", size, "float64") for size in (256, 2048)]
_FIRST_CALL = """
import time, numpy, geru
A, x = numpy.zeros((1024, 1024)), numpy.ones(1024)
start = time.perf_counter()
geru.geru(A, x, x, backend="numba")
print(time.perf_counter() - start)
"""
#: The small call loads the code. Linux gives the peak in KiB.
_EXTRA_MEMORY = """
import resource, sys, numpy, geru
A, x = numpy.ones((16384, 16384), "float32"), numpy.ones(16384, "float32")
def work(size):
    geru.geru(A[:size, :size], x[:size], x[:size], 0.5, beta=0.5, backend=sys.argv[1])
    geru.step(A[:size, :size], x[:size], x[:size], probe=x[:size], query=x[:size], backend=sys.argv[1])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
print(-work(64) + work(16384))
"""


def _printed_by(script: str, *arguments: str, **env: str) -> float:
    return float(subprocess.check_output([sys.executable, "-c", script, *arguments], env=os.environ | env))


def first_calls(repeats: int) -> Figures:
    """The median time of a first call on `numba`, with all that it imports."""
    samples: dict[str, list[float]] = {"cold": [], "from disk": []}
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as cache:
            for times in samples.values():
                times.append(_printed_by(_FIRST_CALL, GERU_CACHE_DIR=cache))
    return {kind: median(times) for kind, times in samples.items()}


def extra_memory(backend: str) -> float:
    """What an update and a step of 1 GiB add to the peak of the process, once their code is loaded from disk."""
    return [_printed_by(_EXTRA_MEMORY, backend) for _ in range(2)][-1]


def _has(backend: str) -> bool:
    return backend in geru.backends() and geru.backends()[backend].available


def _seconds(call: Callable[[], Any]) -> float:
    call()  # it may compile
    return min(sample(call), sample(call))


class Numba(Measured):
    params = ([case.name for case in CPU_CASES],)
    param_names = ("case",)

    def setup_cache(self) -> Figures:
        return {case.name: _seconds(case.call(case.arrays(), "numba")) for case in CPU_CASES} if _has("numba") else {}

    @in_rounds
    def track_call(self, figures: Figures, name: str) -> float:
        return figures[name]


class NumbaFirstCall(Measured):
    params = (["cold", "from disk"],)
    param_names = ("kind",)

    def setup_cache(self) -> Figures:
        return first_calls(repeats=1) if _has("numba") else {}

    @in_rounds
    def track_first_call(self, figures: Figures, kind: str) -> float:
        return figures[kind]


class Update(Measured):
    params = ([64, 2048], ["numpy", "torch"])
    param_names = ("size", "backend")

    def setup_cache(self) -> Figures:
        converters: dict[str, Callable[[Any], Any]] = {"numpy": np.asarray}
        if _has("torch"):
            import torch

            torch.set_num_threads(1)
            converters["torch"] = torch.from_numpy

        def measure(size: int, backend: str) -> float:
            values = converters[backend](np.random.default_rng(0).standard_normal((size + 2, size), np.float32))
            return _seconds(functools.partial(geru.geru, values[2:], values[0], values[1], backend=backend))

        cases = itertools.product(self.params[0], converters)
        return {f"{size} {backend}": measure(size, backend) for size, backend in cases}

    @in_rounds
    def track_call(self, figures: Figures, size: int, backend: str) -> float:
        return figures[f"{size} {backend}"]


class Sweep(Measured):
    """The time for each update of a `Deferred`, with its reads and its share of the folds."""

    params = ([case.name for case in SWEEPS],)
    param_names = ("case",)

    def setup_cache(self) -> Figures:
        return sweeps.tracked(SWEEPS) if _has("numba") else {}

    @in_rounds
    def track_update(self, figures: Figures, name: str) -> float:
        return figures[name]


class Memory:
    unit = "bytes"

    def track_numpy_beyond_a_gibibyte_matrix(self) -> int:
        A, x = np.zeros((16384, 16384), np.float32), np.ones(16384, np.float32)
        tracemalloc.start()
        geru.geru(A, x, x, 0.5, beta=0.5, backend="numpy")
        return tracemalloc.get_traced_memory()[1]


class Import:
    """What `import geru` costs beyond NumPy. It too takes one sample in each round."""

    rounds, repeat = ROUNDS, 1

    def timeraw_import(self) -> tuple[str, str]:
        return "import geru", "import numpy"
