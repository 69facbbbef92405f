"""The jobs that the tutorials' rungs do: how a rung is called, on which cases, and beside what."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

import geru
from asv_bench.peers import addmm
from asv_bench.suite.cases import ALPHA, Arrays, Case, Fused, Step, Update, on_host
from asv_bench.suite.products import RankK

Rung = Callable[..., None]
#: It takes the arrays of a case by name, and returns the outputs.
Call = Callable[..., tuple[Any, ...]]


class PlainStep(Step):
    """Its vectors are float32, like its state."""

    def arrays(self) -> Arrays:
        return {name: array.float() for name, array in super().arrays().items()}


def update(rung: Rung, A: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor]:
    rung(A, x, y, ALPHA)
    return (A,)


def row_sum(rung: Rung, A: Tensor, x: Tensor, y: Tensor, totals: Tensor) -> tuple[Tensor, Tensor]:
    rung(A, x, y, totals, ALPHA)
    return A, totals


def two_passes(A: Tensor, x: Tensor, y: Tensor, totals: Tensor) -> tuple[Tensor, Tensor]:
    return geru.geru(A, x, y, ALPHA), torch.sum(A, 1, dtype=totals.dtype, out=totals)


def step(rung: Rung, S: Tensor, x: Tensor, y: Tensor, query: Tensor, alpha: Tensor, decay: Tensor) -> tuple[Any, ...]:
    out = torch.empty_like(x)
    rung(S, x, y, query, alpha, decay.view(-1), out)
    return S, out


def three_passes(S: Tensor, x: Tensor, y: Tensor, query: Tensor, alpha: Tensor, decay: Tensor) -> tuple[Any, ...]:
    error = x - decay[..., 0] * (S @ y[..., None])[..., 0]
    geru.geru(S, error, y, alpha, beta=decay.view(-1))
    return S, (S @ query[..., None])[..., 0]


def rank_k(rung: Rung, A: Tensor, X: Tensor, Y: Tensor) -> tuple[Tensor]:
    rung(A, X, Y, ALPHA)
    return (A,)


@dataclass(frozen=True)
class Job:
    #: It takes a rung and then the arrays of a case.
    call: Call
    #: Small cases, of which every element is checked.
    checked: Sequence[Case]
    timed: Sequence[Case]
    #: How the job is done without a kernel of its own.
    peers: dict[str, Call] = field(default_factory=dict)


_TYPES = "float32", "float16"
_SMALL = [(shape, dtype) for shape in [(5, 2568), (9, 2571), (9, 3)] for dtype in _TYPES]
JOBS = {
    "update": Job(
        update,
        [Update(*case) for case in _SMALL],
        [Update((16384, 16384)), Update((16384, 16384), "float16"), Update((8191, 8193), "float16")],
    ),
    "row sum": Job(
        row_sum,
        [Fused(*case, chain="sum") for case in _SMALL],
        [
            Fused(shape, dtype, chain="sum")
            for shape, dtype in [((8192, 8192), "float32"), ((8192, 8192), "float16"), ((32, 1 << 21), "float32")]
        ],
        {"two passes": two_passes},
    ),
    "step": Job(
        step,
        [PlainStep((3, 32, 128)), PlainStep((2, 21, 75))],
        [PlainStep((8192, 128, 128))],
        {"three passes": three_passes},
    ),
    "rank k": Job(
        rank_k,
        [
            RankK(shape, "float16", k=k, transposed="")
            for shape, k in [((128, 256), 16), ((64, 128), 48), ((67, 131), 5)]
        ],
        [RankK((8192, 8192), "float16", k=k, transposed="") for k in (16, 64)],
        {"addmm_": addmm},
    ),
}


def check(case: Case, outputs: Sequence[Any], expected: Sequence[Any]) -> None:
    tolerance = 2e-3 if case.dtype == "float16" else 1e-5
    for got, wanted in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance * np.abs(wanted).mean())


def takes(call: Call, case: Case) -> bool:
    """Whether the call accepts the case. If it does, it must be right in up to 128 rows or entries."""
    torch.manual_seed(0)
    arrays, count = case.arrays(), case.shape[0]
    picks = np.linspace(0, count - 1, min(count, 128)).round().astype(int).tolist()
    expected = case.expected(arrays, picks)
    try:
        outputs = call(**arrays)
    except ValueError as error:
        if str(error).startswith("this rung needs"):
            return False
        raise
    check(case, [on_host(output[picks]) for output in outputs], expected)
    return True


def judge(call: Call, job: Job) -> None:
    accepted = [takes(call, case) for case in job.checked]
    if not any(accepted):
        raise ValueError("it accepted no case, and so was not checked")
