"""The recurrent step."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Number as PythonNumber
from typing import Any

from geru._base.positions import ALPHA, OUT, X, Y
from geru._base.types import INDICES
from geru._ir.functions import add_outer
from geru._ir.lowering import Lowering, Number
from geru._ops.engine_slots import NULL, EngineSlots, features_of
from geru._ops.flatten import flatten
from geru._ops.lazy import Node
from geru._ops.operation import FRESH, Call, Operation, Parameter, Parts

_ALWAYS = (
    Parameter("S", ("m", "n")),
    Parameter("x", ("m",), may_be_lazy=True),
    Parameter("y", ("n",), may_be_lazy=True),
    Parameter("alpha", may_be_number=True, may_be_lazy=True),
    Parameter("decay", ("m", "n"), may_be_number=True, may_be_lazy=True, scale="decay", may_be_full=True),
    Parameter("S", ("m", "n"), types=None, written=True),
)
#: What each part adds, in this order. "unstored" is `store=False`.
_OPTIONAL = {
    "probe": [Parameter("probe", ("n",), may_be_lazy=True, sums_rows=True)],
    "query": [Parameter("query", ("n",), may_be_lazy=True, sums_rows=True), Parameter("out", ("m",), written=True)],
    "skip": [Parameter("skip", ("m",), may_be_number=True, may_be_lazy=True, broadcasts=True)],
    "gate": [Parameter("gate", ("m",), may_be_number=True, may_be_lazy=True, broadcasts=True)],
    "index": [Parameter("index", types=tuple(INDICES), is_index=True)],
    "store": [Parameter("store", types=tuple(INDICES), is_index=True)],
    "unstored": [],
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
    skip: Any = None,
    gate: Any = None,
    index: Any = None,
    store: Any = None,
    out: Any = None,
    backend: str | None = None,
) -> Call:
    recipe, operands = plain_operands("step", S, x, y, alpha, decay, probe, query, skip, gate, index, store, out)
    return flattened(recipe, operands), backend, operands


def plain_operands(
    recipe: str,
    S: Any,
    x: Any,
    y: Any,
    alpha: Any,
    decay: Any,
    probe: Any,
    query: Any,
    skip: Any,
    gate: Any,
    index: Any,
    store: Any,
    out: Any,
) -> tuple[str, list[Any]]:
    """The recipe with a part for each argument that was given, and the operands. Lazy values are still whole."""
    operands = [S, x, y, alpha, 1.0 if decay is None else decay, None]
    if probe is not None:
        recipe += " probe"
        operands.append(probe)
    if query is not None:
        recipe += " query"
        operands += [query, FRESH if out is None else out]
    elif out is not None or skip is not None or gate is not None:
        name = "out" if out is not None else "skip" if skip is not None else "gate"
        raise ValueError(f"{name} is for the result of a query; pass query too, or drop {name}")
    if skip is not None:
        recipe += " skip"
        operands.append(skip)
    if gate is not None:
        recipe += " gate"
        operands.append(gate)
    if index is not None:
        recipe += " index"
        if isinstance(index, EngineSlots):
            if index.accepted is not None and recipe.startswith("step"):
                raise ValueError("only a scan takes counts of accepted tokens; make this step a scan of one token")
            recipe, index = recipe if index.null is None else f"{recipe} {NULL}{index.null:d}", index.index
        operands.append(index)
    if store is False:
        recipe += " unstored"
    elif store is not None:
        _check_store(store, index)
        recipe += " store"
        operands.append(store)
    return recipe, operands


def flattened(recipe: str, operands: list[Any]) -> str:
    """As `flatten`, but quick for a call with no lazy value."""
    for operand in operands:
        if isinstance(operand, Node):
            return flatten(recipe, operands)
    return recipe


def _check_store(store: Any, index: Any) -> None:
    if isinstance(store, PythonNumber):
        raise TypeError(f"store must be None to write in place, False, or an array of slots; not {store}")
    if index is None:
        raise ValueError("store names slots of a pool, so it needs index too; pass the slots to read as index")


class Step(Operation):
    batch_invariant = True

    def parameters(self, parts: Parts) -> Sequence[Parameter] | None:
        parts = tuple(part for part in parts if not part.startswith(NULL))  # a null slot adds no operand
        if parts != tuple(part for part in _OPTIONAL if part in parts):
            return None
        found = [*_ALWAYS, *(parameter for part in parts for parameter in _OPTIONAL[part])]
        found[OUT] = replace(found[OUT], written="unstored" not in parts)
        return found

    def features(self, parts: Parts) -> dict[str, str]:
        found = {"step": "the recurrent step"} | features_of(parts)
        if "skip" in parts or "gate" in parts:
            found["skip-and-gate"] = "a step's skip and gate"
        if "store" in parts or "unstored" in parts:
            found["store"] = "a step's store"
        return found

    def lower(self, call: Lowering, parts: Parts) -> Number:
        return self.one_token(call, parts)[0]

    def one_token(self, call: Lowering, parts: Parts) -> tuple[Number, Number]:
        """An element of the new state, and one of `x` less what the probe found."""
        at = {parameter.name: k for k, parameter in enumerate(self.parameters(parts) or ()) if k > OUT}
        state, x = call.scaled_matrix(is_carried=self.has_tokens), call.read(X)
        if "probe" in parts:
            x = x - call.row_sum(state, call.read(at["probe"]))
        state = add_outer(state, call.read(ALPHA), x, call.read(Y))
        if "query" in parts:
            result = call.reduce("sum", state, call.read(at["query"]))
            result = result + call.read(at["skip"]) if "skip" in parts else result
            call.write_row(at["out"], result * call.read(at["gate"]) if "gate" in parts else result)
        return state, x

    def formula(self, parts: Parts) -> str:
        state = "S[index]" if "index" in parts else "S"
        lines = [f"T = decay*{state}", self.update_in_words(parts)]
        if "unstored" not in parts:
            lines.append(f"{'S[store]' if 'store' in parts else state} = T")
        if "query" in parts:
            lines.append(f"return {self.result_in_words(parts)}")
        return "; ".join(lines)

    def update_in_words(self, parts: Parts) -> str:
        return f"T += alpha * {'(x - T @ probe)' if 'probe' in parts else 'x'} yᵀ"

    def result_in_words(self, parts: Parts) -> str:
        result = "T @ query" + " + skip" * ("skip" in parts)
        return f"({result}) * gate" if "gate" in parts else result

    def kept_by_plans(self, parts: Parts) -> dict[str, Any]:
        return {"store": False} if "unstored" in parts else {}


STEP = Step("step", step_arguments)
