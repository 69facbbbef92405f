"""The calls that are timed on a CPU, by asv and by `compare-cpu`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy the name "bfloat16")
import numpy as np

import geru

ALPHA = 0.01
#: An array repeats so many values, since drawing them all would take longer than timing the call.
RANDOM_VALUES = 10_007
BLAS_TYPES = ("float32", "float64", "complex64", "complex128")
Arrays = dict[str, Any]


@dataclass(frozen=True)
class CpuCase:
    #: The table that it stands in.
    group: str
    #: "geru", "rank_k", "step" or "scan".
    op: str
    shape: tuple[int, ...]
    dtype: str = "float32"
    is_column_major: bool = False
    #: The k of `rank_k`, or the tokens of a scan.
    count: int = 0

    @property
    def name(self) -> str:
        op = {"geru": "", "rank_k": f"rank {self.count}: ", "step": "step: ", "scan": f"{self.count} tokens: "}[self.op]
        return f"{op}{'×'.join(map(str, self.shape))} {self.dtype}{', column-major' * self.is_column_major}"

    def arrays(self) -> Arrays:
        """By the names of the arguments, with the matrix first. They are the same each time."""
        generator, (*batch, m, n) = np.random.default_rng(0), self.shape

        def random(*shape: int) -> Any:
            re, im = generator.random((2, RANDOM_VALUES), np.float32) - 0.5
            return np.resize((re + 1j * im if "complex" in self.dtype else re).astype(self.dtype), shape)

        matrix = random(*batch, n, m).mT if self.is_column_major else random(*self.shape)
        if self.op == "geru":
            return {"A": matrix, "x": random(*batch, m), "y": random(*batch, n)}
        if self.op == "rank_k":
            return {"A": matrix, "X": random(*batch, m, self.count), "Y": random(*batch, n, self.count)}
        batch = [self.count, *batch] if self.op == "scan" else batch
        key, decay = random(*batch, n), random(*batch, 1, 1) * 0.1 + 0.9
        return {"S": matrix, "x": random(*batch, m), "y": key, "decay": decay, "probe": key, "query": random(*batch, n)}

    def call(self, arrays: Arrays, backend: str) -> Callable[[], Any]:
        first, rest = list(arrays.values())[:3], dict(list(arrays.items())[3:])
        return functools.partial(getattr(geru, self.op), *first, ALPHA, **rest, backend=backend)


CPU_CASES = [
    *(
        CpuCase("large", "geru", (size, size), dtype, is_column_major)
        for size in (1024, 4096)
        for dtype in BLAS_TYPES
        for is_column_major in (False, True)
    ),
    *(CpuCase("other", "geru", (4096, 4096), dtype) for dtype in ("float16", "bfloat16")),
    *(CpuCase("other", "geru", shape) for shape in [(1024, 128, 128), (65536, 8, 8), (3001, 4099), (1000003, 7)]),
    CpuCase("other", "geru", (1024, 128, 128), "bfloat16"),
    *(CpuCase("small", "geru", (size, size), "float64") for size in (16, 32, 64)),
    *(
        CpuCase("step", "step", (batch, 128, 128), "float32", across)
        for batch in (32, 1024)
        for across in (False, True)
    ),
    CpuCase("step", "scan", (256, 128, 128), count=8),
    *(CpuCase("rank k", "rank_k", (4096, 4096), dtype, count=k) for dtype in BLAS_TYPES for k in (2, 4, 8)),
    CpuCase("rank k", "rank_k", (4096, 4096), "float32", True, count=8),
    CpuCase("rank k", "rank_k", (4096, 4096), count=64),
]
