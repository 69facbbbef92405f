"""Benchmarks that run on any machine."""

import importlib.util
import os
import subprocess
import sys
import tempfile
import tracemalloc
from typing import Any

import numpy as np

import geru

from .cpu_cases import CPU_CASES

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


def first_calls() -> dict[str, list[float]]:
    """Samples of a first call on `numba`, with all that it imports."""
    samples: dict[str, list[float]] = {"cold": [], "from disk": []}
    for _ in range(3):
        with tempfile.TemporaryDirectory() as cache:
            for times in samples.values():
                times.append(_printed_by(_FIRST_CALL, GERU_CACHE_DIR=cache))
    return samples


def extra_memory(backend: str) -> float:
    """What an update and a step of 1 GiB add to the peak of the process, once their code is loaded from disk."""
    return [_printed_by(_EXTRA_MEMORY, backend) for _ in range(2)][-1]


def _skip_without_numba() -> None:
    if "numba" not in geru.backends() or not geru.backends()["numba"].available:
        raise NotImplementedError("the numba backend is not available")


class Numba:
    params = ([case.name for case in CPU_CASES],)
    param_names = ("case",)

    def setup(self, name: str) -> None:
        _skip_without_numba()
        case = next(case for case in CPU_CASES if case.name == name)
        self.call = case.call(case.arrays(), "numba")
        self.call()

    def time_call(self, name: str) -> None:
        self.call()


class NumbaFirstCall:
    params = (["cold", "from disk"],)
    param_names = ("kind",)
    unit = "seconds"

    def setup(self, kind: str) -> None:
        _skip_without_numba()

    def track_first_call(self, kind: str) -> float:
        return min(first_calls()[kind])


class Update:
    params = ([64, 2048], ["numpy", "torch"])
    param_names = ("size", "backend")

    def setup(self, size: int, backend: str) -> None:
        values = np.random.default_rng(0).standard_normal((size + 2, size), np.float32)
        self.operands: list[Any] = [values[2:], values[0], values[1]]
        if backend == "torch":
            if not importlib.util.find_spec("torch"):
                raise NotImplementedError("torch is not installed")
            import torch

            torch.set_num_threads(1)
            self.operands = list(map(torch.from_numpy, self.operands))
        geru.geru(*self.operands, backend=backend)

    def time_call(self, size: int, backend: str) -> None:
        geru.geru(*self.operands, backend=backend)


class Memory:
    unit = "bytes"

    def track_numpy_beyond_a_gibibyte_matrix(self) -> int:
        A, x = np.zeros((16384, 16384), np.float32), np.ones(16384, np.float32)
        tracemalloc.start()
        geru.geru(A, x, x, 0.5, beta=0.5, backend="numpy")
        return tracemalloc.get_traced_memory()[1]


def timeraw_import() -> tuple[str, str]:
    """What `import geru` costs beyond NumPy."""
    return "import geru", "import numpy"
