"""Benchmarks that run on any machine."""

import importlib.util
import tracemalloc
from typing import Any

import numpy as np

import geru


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
        geru.geru(A, x, x, 0.5, beta=0.5)
        return tracemalloc.get_traced_memory()[1]


def timeraw_import() -> tuple[str, str]:
    """What `import geru` costs beyond NumPy."""
    return "import geru", "import numpy"
