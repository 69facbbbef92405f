"""The calls in plain torch operations. In float64 they give the right answers, and compiled they are the peer."""

import torch
from torch import Tensor
from torch.nn import functional

from asv_bench.suite.cases import ALPHA, FP8_SCALE, Arrays
from asv_bench.suite.ordinary import QUERY_SCALE, Call, StepCall, UpdateCall

FP8_MAX = torch.finfo(torch.float8_e4m3fn).max


def results(call: Call, arrays: Arrays, real: torch.dtype) -> Arrays:
    """What each array that the call writes should hold, unrounded. `real` is the type of the arithmetic."""

    def widened(array: Tensor) -> Tensor:
        if array.is_complex():
            return array.to(torch.promote_types(real, torch.complex64))
        return array.to(real) if array.is_floating_point() else array

    inputs = {name: widened(array) for name, array in arrays.items() if name not in ("out", "totals")}
    if isinstance(call, StepCall):
        return _steps(call, inputs)
    assert isinstance(call, UpdateCall)
    return _update(call, inputs)


def _alpha(inputs: Arrays) -> Tensor | float:
    """In a shape that broadcasts to `x`."""
    return inputs["alpha"][..., None] if "alpha" in inputs else ALPHA


def _update(call: UpdateCall, inputs: Arrays) -> Arrays:
    x, y = inputs["x"], inputs["x" if call.is_symmetric else "y"]
    y = y.conj() if call.op in ("gerc", "her") else y
    # Term by term, a product of so few is one pass for torch.compile, where a matmul would be a kernel of its own.
    terms = zip(x.unbind(-1), y.unbind(-1), strict=True) if call.op == "rank_k" else [(x, y)]
    v = call.beta * inputs["A"]
    for column, row in terms:
        v = v + (_alpha(inputs) * column)[..., :, None] * row[..., None, :]
    found = {}
    for step in call.epilogue:
        if step in ("bias", "residual"):
            v = v + inputs[step]
        elif step == "scale":
            v = v * inputs[step]
        elif step in ("sum", "mean", "max"):
            found["totals"] = v.amax(-1) if step == "max" else getattr(v, step)(-1)
        elif step == "quantize":
            v = (v / FP8_SCALE).clamp(-FP8_MAX, FP8_MAX)
        else:
            v = getattr(functional, step)(v)
    return found | {"out" if call.out else "A": v}


def _l2norm(vector: Tensor) -> Tensor:
    return vector * (vector.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


_LAZY = {
    "y": _l2norm,
    "probe": _l2norm,
    "query": lambda value: _l2norm(value) * QUERY_SCALE,
    "alpha": torch.sigmoid,
    "decay": lambda value: (-functional.softplus(value)).exp(),
    "gate": functional.silu,
}


def token_inputs(call: StepCall, inputs: Arrays) -> list[Arrays]:
    """The vectors and gates of each token, with any lazy arithmetic done."""
    if call.is_lazy:
        inputs = {name: _LAZY[name](array) if name in _LAZY else array for name, array in inputs.items()}
    if call.op == "step":
        return [inputs]
    shared = ["y"] * call.shares_y + ["decay"] * (call.decay == "element")
    return [{name: array if name in shared else array[t] for name, array in inputs.items()} for t in range(call.tokens)]


def _steps(call: StepCall, inputs: Arrays) -> Arrays:
    """With an index, the states are in the order of its entries, and not of the pool."""
    state, index = inputs.pop("S"), inputs.pop("index", None)
    state, outputs = state if index is None else state[index], []
    for own in token_inputs(call, inputs):
        state, output = _step(call, state, own)
        outputs += [] if output is None else [output]
    if not outputs:
        return {"S": state}
    return {"S": state, "out": outputs[0] if call.op == "step" else torch.stack(outputs)}


def _step(call: StepCall, state: Tensor, inputs: Arrays) -> tuple[Tensor, Tensor | None]:
    x, y = inputs["x"], inputs["y"]
    if call.decay:
        state = inputs["decay"] * state
    if call.probe:
        x = x - (state * inputs["y" if call.probe == "y" else "probe"][..., None, :]).sum(-1)
    state = state + (_alpha(inputs) * x)[..., :, None] * y[..., None, :]
    if not call.has_query:
        return state, None
    output = (state * inputs["query"][..., None, :]).sum(-1)
    return state, (output + inputs["skip"]) * inputs["gate"] if call.has_skip_and_gate else output
