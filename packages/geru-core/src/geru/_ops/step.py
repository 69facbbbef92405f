"""The recurrent step."""

from collections.abc import Sequence
from typing import Any

from geru._base.positions import ALPHA, OUT, X, Y
from geru._base.types import INDICES
from geru._math.functions import add_outer
from geru._math.lowering import Lowering, Number
from geru._ops.operation import FRESH, Call, Operation, Parameter, Parts

_ALWAYS = (
    Parameter("S", ("m", "n")),
    Parameter("x", ("m",)),
    Parameter("y", ("n",)),
    Parameter("alpha", may_be_number=True),
    Parameter("decay", ("m", "n"), may_be_number=True, factor="decay"),
    Parameter("S", ("m", "n"), types=None, written=True),
)
#: What each part adds, in this order.
_OPTIONAL = {
    "probe": [Parameter("probe", ("n",), sums_rows=True)],
    "query": [Parameter("query", ("n",), sums_rows=True), Parameter("out", ("m",), written=True)],
    "index": [Parameter("index", types=tuple(INDICES), is_index=True)],
}


def step_arguments(
    S: Any,
    x: Any,
    y: Any,
    alpha: Any = 1.0,
    *,
    decay: Any = None,
    probe: Any = None,
    query: Any = None,
    index: Any = None,
    out: Any = None,
    backend: str | None = None,
) -> Call:
    recipe, operands = "step", [S, x, y, alpha, 1.0 if decay is None else decay, None]
    if probe is not None:
        recipe += " probe"
        operands.append(probe)
    if query is not None:
        recipe += " query"
        operands += [query, FRESH if out is None else out]
    elif out is not None:
        raise ValueError("out is for the result of a query; pass query too, or drop out")
    if index is not None:
        recipe += " index"
        operands.append(index)
    return recipe, backend, operands


class Step(Operation):
    batch_invariant = True

    def parameters(self, parts: Parts) -> Sequence[Parameter] | None:
        if parts != tuple(part for part in _OPTIONAL if part in parts):
            return None
        return [*_ALWAYS, *(parameter for part in parts for parameter in _OPTIONAL[part])]

    def features(self, parts: Parts) -> dict[str, str]:
        return {"step": "the recurrent step"}

    def lower(self, call: Lowering, parts: Parts) -> Number:
        at = {parameter.name: k for k, parameter in enumerate(self.parameters(parts) or ()) if k > OUT}
        state, x = call.scaled_matrix(), call.read(X)
        if "probe" in parts:
            x = x - call.row_sum(state, call.read(at["probe"]))
        state = add_outer(state, call.read(ALPHA), x, call.read(Y))
        if "query" in parts:
            call.reduce("sum", state, call.read(at["query"]), at["out"])
        return state

    def formula(self, parts: Parts) -> str:
        state, x = "S[index]" if "index" in parts else "S", "(x - T @ probe)" if "probe" in parts else "x"
        return f"T = decay*{state}; T += alpha * {x} yᵀ; {state} = T" + "; return T @ query" * ("query" in parts)


STEP = Step("step", step_arguments)
