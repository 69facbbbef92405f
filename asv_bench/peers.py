"""The same cases in other libraries. Each peer takes a case's arrays and returns its outputs."""

import ctypes
import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from asv_bench.suite.cases import ALPHA, FP8_SCALE, Case, Fused, Step

Peer = Callable[..., tuple[Any, ...]]

_BLAS = {"float32": "Sger", "float64": "Dger", "complex64": "Cgeru", "complex128": "Zgeru"}


@functools.cache
def _library() -> ctypes.CDLL:
    """The cuBLAS that torch has loaded."""
    return ctypes.CDLL(f"libcublas.so.{str(torch.version.cuda).partition('.')[0]}")


def cublas(A: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor]:
    matrix, x, y = (A.T, y, x) if A.stride(1) == 1 else (A, x, y)
    routine = getattr(_library(), f"cublas{_BLAS[str(A.dtype).removeprefix('torch.')]}_v2")
    alpha = ((ctypes.c_double if A.real.dtype == torch.float64 else ctypes.c_float) * 2)(ALPHA, 0)
    handle, *at = map(ctypes.c_void_p, (torch.cuda.current_blas_handle(), *(t.data_ptr() for t in (x, y, matrix))))
    if status := routine(handle, *matrix.shape, alpha, at[0], 1, at[1], 1, at[2], matrix.stride(1)):
        raise RuntimeError(f"cuBLAS returned status {status}")
    return (A,)


def addr(A: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor]:
    return (A.addr_(x, y, alpha=ALPHA) if A.ndim == 2 else A.baddbmm_(x[..., None], y[:, None], alpha=ALPHA),)


def update(A: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor]:
    return (A.add_(ALPHA * x[..., :, None] * y[..., None, :]),)


def fused(A: Tensor, x: Tensor, y: Tensor, bias: Any = None, totals: Any = None, out: Any = None) -> tuple[Tensor, ...]:
    v = torch.addr(A, x, y, alpha=ALPHA)
    if bias is None:
        return A.copy_(v), v.sum(1)
    if out is None:
        return (A.copy_((v + bias).relu()),)
    v = torch.nn.functional.gelu(v + bias, approximate="tanh")
    return (v / FP8_SCALE).clamp(-448, 448).to(out.dtype), v.amax(1)


def step(
    S: Tensor, x: Tensor, y: Tensor, query: Tensor, alpha: Tensor, decay: Tensor, index: Any = None
) -> tuple[Tensor, Tensor]:
    T, key = (S if index is None else S[index]).float() * decay, y.float()[..., None, :]
    T = T + (alpha[..., None] * (x - (T * key).sum(-1) if index is None else x))[..., None] * key
    S[... if index is None else index] = T.to(S.dtype)
    return S, (T * query.float()[..., None, :]).sum(-1).to(x.dtype)


def fla() -> Peer:
    """Its gated delta rule, out of place. It takes the decay's logarithm, which is made once, outside the timing."""
    from fla.ops.gated_delta_rule import fused_recurrent_gated_delta_rule

    logarithms: dict[int, Tensor] = {}

    def call(S: Tensor, x: Tensor, y: Tensor, query: Tensor, alpha: Tensor, decay: Tensor) -> tuple[Tensor, Tensor]:
        if not torch.cuda.is_current_stream_capturing():
            logarithms[0] = decay.log()[:, None, :, 0, 0].contiguous()
        v_first = S.stride(-1) == 1
        o, state = fused_recurrent_gated_delta_rule(
            *(vector[:, None] for vector in (query, y, x)),
            g=logarithms[0],
            beta=alpha[:, None],
            scale=1.0,
            initial_state=S if v_first else S.mT,
            output_final_state=True,
            state_v_first=v_first,
        )
        return state if v_first else state.mT, o[:, 0]

    return call


def peers_of(case: Case) -> dict[str, Peer]:
    """By name. What follows a colon tells apart the forms of one peer, of which the fastest counts."""
    formula: Peer = step if isinstance(case, Step) else fused if isinstance(case, Fused) else update
    torch.compiler.reset()
    peers: dict[str, Peer] = {"torch.compile": torch.compile(formula, dynamic=False)}
    if formula is update or (isinstance(case, Fused) and case.chain == "bias, relu"):
        # Its own tuning times each candidate together with a copy of the matrix, and at times picks the slower.
        peers["torch.compile: untuned"] = torch.compile(
            formula, dynamic=False, options={"triton.autotune_pointwise": False}
        )
    if formula is update:
        peers["addr_"] = addr
        if len(case.shape) == 2 and case.dtype in _BLAS:
            peers["cuBLAS"] = cublas
    elif isinstance(case, Step) and case.model == "delta rule" and importlib.util.find_spec("fla"):
        peers["fla"] = fla()
    return peers


def host_calls(A: Tensor, x: Tensor, y: Tensor) -> dict[str, Callable[[], Any]]:
    calls: dict[str, Callable[[], Any]] = {"addr_": lambda: A.addr_(x, y, alpha=ALPHA)}
    if importlib.util.find_spec("cupy"):
        import cupy
        import cupy.cublas

        matrix, column, row = map(cupy.asarray, (A.T, y, x))
        calls["cupy.cublas.ger"] = lambda: cupy.cublas.ger(ALPHA, column, row, matrix)
    return calls
