"""What a user would call on a CPU in geru's place. Each does the same work, in place, in its best form."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy.linalg import blas

from asv_bench.suite.cpu_cases import ALPHA, BLAS_TYPES, Arrays, CpuCase

Peers = dict[str, Callable[[], Any]]
_PREFIXES = dict(zip(BLAS_TYPES, "sdcz", strict=True))


def as_tensor(array: Any) -> torch.Tensor:
    """A tensor on the same memory."""
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array)


def blas_ger(dtype: str) -> Callable[..., Any]:
    return getattr(blas, f"{_PREFIXES[dtype]}ger{'u' * ('complex' in dtype)}")


def peers_of(case: CpuCase, arrays: Arrays) -> Peers:
    """By name. The one called "NumPy" is the plain formula."""
    if case.op in ("step", "scan"):
        return {"NumPy": lambda: (_step if case.op == "step" else _scan)(**arrays)}
    A, x, y = arrays.values()
    if case.is_column_major:  # the transpose of an update is an update too
        A, x, y = A.mT, y, x
    return _of_update(case, A, x, y) if case.op == "geru" else _of_rank_k(case, A, x, y)


def _of_update(case: CpuCase, A: Any, x: Any, y: Any) -> Peers:
    a, u, v = map(as_tensor, (A, x, y))
    if case.group == "small":  # alpha is left out of the time, as in `A += np.outer(x, y)`
        scaled = ALPHA * x
        return {"NumPy": lambda: A.__iadd__(np.outer(scaled, y))}
    peers: Peers = {"NumPy": lambda: A.__iadd__((x.dtype.type(ALPHA) * x)[..., None] * y[..., None, :])}
    u_column, v_row = u[..., None], v[..., None, :]
    peers["addcmul_"] = lambda: a.addcmul_(u_column, v_row, value=ALPHA)
    if A.ndim > 2:
        return peers | {"baddbmm_": lambda: a.baddbmm_(u_column, v_row, alpha=ALPHA)}
    peers["addr_"] = lambda: a.addr_(u, v, alpha=ALPHA)
    if case.dtype in BLAS_TYPES:
        ger = blas_ger(case.dtype)
        peers["BLAS"] = lambda: ger(ALPHA, y, x, a=A.T, overwrite_a=True)
    return peers


def _of_rank_k(case: CpuCase, A: Any, X: Any, Y: Any) -> Peers:
    gemm, (a, x, y) = getattr(blas, f"{_PREFIXES[case.dtype]}gemm"), map(as_tensor, (A, X, Y))
    return {
        "NumPy": lambda: A.__iadd__((X.dtype.type(ALPHA) * X) @ Y.T),
        "BLAS": lambda: gemm(ALPHA, Y.T, X.T, 1.0, A.T, trans_a=True, overwrite_c=True),
        "addmm_": lambda: a.addmm_(x, y.T, alpha=ALPHA),
    }


def _step(S: Any, x: Any, y: Any, decay: Any, probe: Any, query: Any) -> Any:
    S *= decay
    error = (x - (S @ probe[..., None])[..., 0]) * S.dtype.type(ALPHA)
    if S.flags.c_contiguous:
        S += error[..., None] * y[..., None, :]
    else:
        S.mT.__iadd__(y[..., None] * error[..., None, :])
    return (S @ query[..., None])[..., 0]


def _scan(S: Any, **tokens: Any) -> Any:
    return np.stack([_step(S, *token) for token in zip(*tokens.values(), strict=True)])
