"""The recurrent step for each of several tokens, with the state kept unrounded in between."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from geru._base.types import INDICES
from geru._ops.engine_slots import ACCEPTED, STORE_LAST, STORE_TABLE, EngineSlots
from geru._ops.operation import Call, Parameter, Parts
from geru._ops.step import Step, flattened, plain_operands

#: The axes of a table of `EngineSlots`.
TABLE = ("token", "entry")
#: What each part that a step lacks adds, in this order. A kernel is given the width of a table as a number.
_OPTIONAL = {
    "offsets": [Parameter("offsets", ("bound",), types=tuple(INDICES), is_index=True)],
    ACCEPTED: [
        Parameter("accepted", types=tuple(INDICES), is_index=True),
        Parameter("index_width", types=(), may_be_number=True),
    ],
    STORE_TABLE: [Parameter("store_width", types=(), may_be_number=True)],
    STORE_LAST: [],
}


def scan_arguments(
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
    offsets: Any = None,
    out: Any = None,
    backend: str | None = None,
) -> Call:
    recipe, operands = plain_operands("scan", S, x, y, alpha, decay, probe, query, skip, gate, index, store, out)
    if offsets is not None:
        recipe += " offsets"
        operands.append(offsets)
    if isinstance(index, EngineSlots):
        if index.accepted is not None:
            recipe += f" {ACCEPTED}"
            operands += [index.accepted, len(index.index)]
        if store is not None and store is not False:
            recipe += f" {STORE_TABLE if store.ndim == 2 else STORE_LAST}"
            operands += [len(store)] if store.ndim == 2 else []
    return flattened(recipe, operands), backend, operands


class Scan(Step):
    """Its arithmetic is that of a step. So are its first parts, and "offsets" follows if the sequences are packed."""

    has_tokens = True

    def parameters(self, parts: Parts) -> Sequence[Parameter] | None:
        own = tuple(part for part in _OPTIONAL if part in parts)
        first = len(parts) - len(own)
        of_step = super().parameters(parts[:first]) if parts[first:] == own else None
        if of_step is None:
            return None
        by_entry = {"first_axis": int("offsets" not in own)}
        changes: dict[str, dict[str, Any]] = {
            "index": {"axes": TABLE} if ACCEPTED in own else by_entry,
            "store": by_entry if STORE_LAST in own else {"axes": TABLE if STORE_TABLE in own else ("token",)},
            "accepted": by_entry,
        }
        found = [*of_step, *(parameter for part in own for parameter in _OPTIONAL[part])]
        return [replace(parameter, **changes.get(parameter.name, {})) for parameter in found]

    def features(self, parts: Parts) -> dict[str, str]:
        return super().features(parts) | {"scan": "several tokens in one call"}

    def formula(self, parts: Parts) -> str:
        state, tokens = "S[index]" if "index" in parts else "S", "packed token" if "offsets" in parts else "token"
        each = ["T = decay*T", self.update_in_words(parts)] + ["S[store] = T"] * ("store" in parts)
        each += [f"yield {self.result_in_words(parts)}"] * ("query" in parts)
        last = "" if "store" in parts or "unstored" in parts else f"; {state} = T"
        return f"T = {state}; for each {tokens} {{{'; '.join(each)}}}{last}"


SCAN = Scan("scan", scan_arguments)
