"""Benchmarks of the `wgpu` backend. Without a GPU behind it they are skipped."""

import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import geru

from .cases import ALPHA, Arrays, Case, Step, Update
from .measured import Figures, Measured, in_rounds
from .products import RankK


@dataclass(frozen=True)
class Scan(Step):
    """Several tokens of the delta rule. Its arrays come only from `arrays_of`."""

    tokens: int = 8

    @property
    def name(self) -> str:
        return f"{self.tokens} tokens of the {super().name}"

    def run(self, backend: str | None, **arrays: Any) -> tuple[Any, ...]:
        return arrays["S"], geru.scan(**arrays, probe=arrays["y"], backend=backend)

    def as_steps(self, backend: str, S: Any, **arrays: Any) -> Callable[[], object]:
        """The same work, with a call for each token."""
        tokens = [{name: array[t] for name, array in arrays.items()} for t in range(self.tokens)]
        return lambda: [geru.step(S, **own, probe=own["y"], backend=backend) for own in tokens]


LAYOUTS: tuple[Any, ...] = "row", "column"
CASES: list[Case] = [
    *(
        Update((16384, 16384), dtype, layout)
        for dtype in ("float32", "complex64", "float16", "bfloat16")
        for layout in LAYOUTS
    ),
    *(Step((256, 32, 128, 128), layout=layout) for layout in LAYOUTS),
    Update((8191, 8193), "bfloat16"),
    Update((8191, 8191), layout="view"),
    Update((1 << 23, 7)),
    RankK((16384, 16384), k=16),
    Scan((256, 32, 128, 128)),
]
HOST_CALLS = ("geru", "geru, odd width", "plan", "step")
#: The calls in each submit of a round. The first is short, as the card idles while the host prepares it.
SUBMITS = (2, 6, 24, 96, 128)


def adapter_info() -> Any:
    """What WebGPU says of the adapter on which geru makes arrays."""
    from geru_wgpu import asarray

    return asarray([0.0]).device.adapter.info


def is_software() -> bool:
    return adapter_info()["adapter_type"] == "CPU"


def arrays_of(case: Case) -> Arrays:
    """Arrays like `case.arrays`, on the WebGPU device. The matrix is filled there, which is much quicker."""
    from geru_wgpu import asarray

    generator, (*batch, m, n) = np.random.default_rng(0), case.shape

    def random(*shape: int, dtype: str = case.dtype, scale: float = 1) -> Any:
        re, im = scale * generator.standard_normal((2, *shape), np.float32)
        return asarray(re + 1j * im if "complex" in dtype else re, dtype)

    x, y = random(*batch, m), random(*batch, n)
    stored = (*batch, *{"row": (m, n), "column": (n, m), "view": (m + 1, n + 1)}[case.layout])
    A = asarray(np.zeros(stored, x.dtype))
    A = A.mT if case.layout == "column" else A[..., 1:, 1:] if case.layout == "view" else A
    geru.geru(A, random(*batch, m), random(*batch, n), beta=0.0)
    if isinstance(case, RankK):
        X, Y = (
            random(case.k, size).mT if name in case.transposed else random(size, case.k)
            for name, size in [("X", m), ("Y", n)]
        )
        return {"A": A, "X": X, "Y": Y}
    if not isinstance(case, Step):
        return {"A": A, "x": x, "y": y}
    if isinstance(case, Scan):
        batch = [case.tokens, *batch]
    x, y, query = (random(*batch, size, dtype="bfloat16", scale=size**-0.5) for size in (m, n, n))
    alpha, decay = (asarray(generator.random(shape, np.float32)) for shape in (batch, (*batch, 1, 1)))
    arrays = {"S": A, "x": x, "y": y, "query": query, "alpha": alpha, "decay": decay}
    # A scan's outputs are too large for the buffers that are kept for reuse, so each call would make a new one.
    return arrays | {"out": random(*batch, m, dtype="bfloat16")} if isinstance(case, Scan) else arrays


def traffic(case: Case, arrays: Arrays) -> int:
    """As `Case.traffic`."""
    return case.size + sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays.values())


def device_seconds(call: Callable[[], object], submits: tuple[int, ...] = SUBMITS) -> float:
    """The time of one call by the host's clock, in the median of three rounds, with submits and the last wait."""
    from geru_wgpu import flush

    rounds = []
    for _ in range(4):  # the first is not counted
        flush(wait=True)
        start = time.perf_counter()
        for count in submits:
            for _ in range(count):
                call()
            flush()
        flush(wait=True)
        rounds.append((time.perf_counter() - start) / sum(submits))
    return statistics.median(rounds[1:])


def host_seconds(count: int = 2000) -> Figures:
    """The median time per call of a loop, with all of its submits. Each update has a new alpha."""
    from geru_wgpu import flush

    even, odd, step = map(arrays_of, [Update((64, 64)), Update((63, 63)), Step((1, 4, 64, 64))])
    (A, x, y), (B, u, v), (S, value, key, query, beta, decay) = even.values(), odd.values(), step.values()
    plan, alphas = geru.plan(A, x, y, ALPHA), itertools.count(ALPHA)
    calls: list[Callable[[], object]] = [
        lambda: geru.geru(A, x, y, next(alphas)),
        lambda: geru.geru(B, u, v, next(alphas)),
        lambda: plan(A, x, y, next(alphas)),
        lambda: geru.step(S, value, key, beta, decay=decay, probe=key, query=query),
    ]
    times: dict[str, list[float]] = {name: [] for name in HOST_CALLS}
    for _, (name, call) in itertools.product(range(6), zip(HOST_CALLS, calls, strict=True)):
        flush(wait=True)
        start = time.perf_counter()
        for _ in range(count):
            call()
        flush()
        times[name].append((time.perf_counter() - start) / count)
    return {name: statistics.median(samples[1:]) for name, samples in times.items()}  # the first compiles


def _has_a_gpu() -> bool:
    info = geru.backends().get("wgpu")
    return info is not None and info.available and not is_software()


class Device(Measured):
    params = ([case.name for case in CASES],)
    param_names = ("case",)

    def setup_cache(self) -> Figures:
        if not _has_a_gpu():
            return {}
        return {case.name: device_seconds(functools.partial(case.run, "wgpu", **arrays_of(case))) for case in CASES}

    def track_call(self, figures: Figures, case: str) -> float:
        return figures[case]


class Host(Measured):
    params = (list(HOST_CALLS),)
    param_names = ("call",)

    def setup_cache(self) -> Figures:
        return host_seconds() if _has_a_gpu() else {}

    @in_rounds
    def track_call(self, figures: Figures, call: str) -> float:
        return figures[call]
