"""The calls as one would write them for speed in eager torch: in place, in the matrix's own type, with fused calls."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from asv_bench.atlas.formulas import FP8_MAX, token_inputs
from asv_bench.suite.cases import ALPHA, FP8_SCALE, Arrays
from asv_bench.suite.ordinary import Call, StepCall, UpdateCall

NAME = "eager torch"


def run(call: Call, **arrays: Tensor) -> None:
    """It rounds after each pass, so it does less than geru does, and its results are not checked."""
    if isinstance(call, StepCall):
        return _steps(call, arrays)
    assert isinstance(call, UpdateCall)
    _update(call, arrays)


def _update(call: UpdateCall, arrays: Arrays) -> None:
    A, x, y = arrays["A"], arrays["x"], arrays["x" if call.is_symmetric else "y"]
    x, y = x.to(A.dtype), (y.conj() if call.op in ("gerc", "her") else y).to(A.dtype)
    x = x * (arrays["alpha"][(..., *[None] * (1 + (call.op == "rank_k")))] if "alpha" in arrays else ALPHA)
    v: Any = torch.empty_like(A) if "quantize" in call.epilogue else arrays.get("out", A)
    old = A if call.beta == 1 else torch.mul(A, call.beta, out=v)
    if call.op == "rank_k":
        torch.add(old, x.to(A.dtype) @ y.mT, out=v)
    else:
        torch.addcmul(old, x[..., :, None], y[..., None, :], out=v)
    for step in call.epilogue:
        if step in ("bias", "residual", "scale"):
            (v.mul_ if step == "scale" else v.add_)(arrays[step])
        elif step in ("sum", "mean", "max"):
            arrays["totals"].copy_(v.amax(-1) if step == "max" else getattr(v, step)(-1))
        elif step == "quantize":
            arrays["out"].copy_(v.div_(FP8_SCALE).clamp_(-FP8_MAX, FP8_MAX))
        elif step == "gelu":
            torch.ops.aten.gelu_(v)
        else:
            getattr(functional, step)(v, inplace=True)


def _steps(call: StepCall, arrays: Arrays) -> None:
    pool, index, out = arrays.pop("S"), arrays.pop("index", None), arrays.pop("out", None)
    state = pool if index is None else pool[index]
    for token, inputs in enumerate(token_inputs(call, {name: array.to(pool.dtype) for name, array in arrays.items()})):
        x, y = inputs["x"], inputs["y"]
        if call.decay:
            state.mul_(inputs["decay"])
        if call.probe:
            x = x - (state @ inputs["y" if call.probe == "y" else "probe"][..., None])[..., 0]
        x = x * (inputs["alpha"][..., None] if "alpha" in inputs else ALPHA)
        state.addcmul_(x[..., :, None], y[..., None, :])
        if out is not None:
            output = (state @ inputs["query"][..., None])[..., 0]
            output = (output + inputs["skip"]) * inputs["gate"] if call.has_skip_and_gate else output
            (out if call.op == "step" else out[token]).copy_(output)
    if index is not None:
        pool[index] = state
