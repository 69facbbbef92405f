"""The recurrent step for each of several tokens, with the state kept unrounded in between."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from geru._base.types import INDICES
from geru._ops.operation import Call, Parameter, Parts
from geru._ops.step import Step, flattened, plain_operands

_OFFSETS = Parameter("offsets", ("bound",), types=tuple(INDICES), is_index=True)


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
    return flattened(recipe, operands), backend, operands


class Scan(Step):
    """Its parts are those of a step, and then "offsets" if the sequences are packed. So is its arithmetic."""

    has_tokens = True

    def parameters(self, parts: Parts) -> Sequence[Parameter] | None:
        is_packed = parts[-1:] == ("offsets",)
        of_step = super().parameters(parts[:-1] if is_packed else parts)
        if of_step is None:
            return None
        changes: dict[str, dict[str, Any]] = {
            "index": {"first_axis": int(not is_packed)},
            "store": {"axes": ("token",)},
        }
        return [replace(parameter, **changes.get(parameter.name, {})) for parameter in of_step] + [_OFFSETS] * is_packed

    def features(self, parts: Parts) -> dict[str, str]:
        return super().features(parts) | {"scan": "several tokens in one call"}

    def formula(self, parts: Parts) -> str:
        state, tokens = "S[index]" if "index" in parts else "S", "packed token" if "offsets" in parts else "token"
        each = ["T = decay*T", self.update_in_words(parts)] + ["S[store] = T"] * ("store" in parts)
        each += [f"yield {self.result_in_words(parts)}"] * ("query" in parts)
        last = "" if "store" in parts or "unstored" in parts else f"; {state} = T"
        return f"T = {state}; for each {tokens} {{{'; '.join(each)}}}{last}"


SCAN = Scan("scan", scan_arguments)
