"""The features of a call, and a small set of calls in which every pair of their values meets."""

import itertools
import random
from collections.abc import Iterator

from geru_conformance._arrays import LAYOUTS
from geru_conformance._rig import OF_ONE_VECTOR, SYMMETRIC, TYPES

#: A value for each feature. `_calls.py` turns that into a call.
Choices = dict[str, str]
Choice = tuple[str, str]

_SCALARS = ("number", "zero", "0-d", "one for each entry")
_NEVER_SQUARE = ("long rows", "narrow", "one column")
_COMMON = {
    "layout": tuple(LAYOUTS),
    "type": TYPES,
    "size": ("tiny", "odd", "whole vectors", *_NEVER_SQUARE),
    "batch": ("none", "one axis", "broadcast axes"),
    "operand types": ("same", "real", "mixed"),
    "operand layout": ("row", "offset", "stepped", "reversed", "inside the matrix"),
    "alpha": _SCALARS,
    "lazy bit": ("none", "conj", "neg"),
    "via": ("call", "plan"),
}
_OF_UPDATES = _COMMON | {
    "beta": ("one", *_SCALARS),
    "out": ("in place", "same layout", "other layout", "the matrix again"),
    "epilogue": ("none", "elementwise", "reduce", "quantize", "reduce, quantize"),
}
_OF_STEPS = _COMMON | {
    "index": ("none", "int32", "int64"),
    "decay": ("none", *_SCALARS, "one for each row", "one for each column", "one for each element"),
    "probe": ("none", "y", "its own"),
    "result": ("none", "new", "out"),
    "skip and gate": ("none", "numbers", "arrays"),
    "store": ("in place", "nowhere", "other slots"),
    "lazy values": ("none", "elementwise", "with norms"),
}
FEATURES = {
    "update": _OF_UPDATES | {"op": ("geru", "gerc", *SYMMETRIC), "query": ("none", "an array")},
    "rank_k": _OF_UPDATES
    | {
        "operand layout": (*_COMMON["operand layout"], "column"),
        "k": ("0 or 1", "small", "odd", "whole vectors", "long"),
        "conjugate": ("no", "yes"),
    },
    "step": _OF_STEPS,
    "scan": _OF_STEPS | {"tokens": ("side by side", "packed")},
}


def conflict(first: Choice, second: Choice) -> bool:
    """Whether no valid call has both."""
    both = dict([first, second])
    is_complex = both.get("type", "").startswith("complex")
    conjugated, epilogue = both.get("lazy bit") == "conj", both.get("epilogue", "none")
    has_query = both.get("query", "none") != "none"
    is_symmetric = has_query or both.get("op") in SYMMETRIC
    return (
        (epilogue != "none" and (is_complex or conjugated))
        or (is_symmetric and (epilogue != "none" or both.get("size") in _NEVER_SQUARE))
        or (has_query and "op" in both and both["op"] not in OF_ONE_VECTOR)
        or (both.get("lazy values", "none") != "none" and (is_complex or conjugated))
        or (both.get("skip and gate", "none") != "none" and both.get("result") == "none")
        or (both.get("store") == "other slots" and "none" in (both.get("index"), both.get("batch")))
        or (both.get("tokens") == "packed" and both.get("batch") == "none")
        or (conjugated and "type" in both and not is_complex)
        or ("quantize" in epilogue and both.get("out") in ("in place", "the matrix again"))
        or (both.get("index", "none") != "none" and both.get("batch") == "none")
    )


def pairs_of(choices: Choices) -> set[frozenset[Choice]]:
    return set(map(frozenset, itertools.combinations(choices.items(), 2)))


def valid_pairs(kind: str) -> Iterator[frozenset[Choice]]:
    every = [(name, value) for name, values in FEATURES[kind].items() for value in values]
    for first, second in itertools.combinations(every, 2):
        if first[0] != second[0] and not conflict(first, second):
            yield frozenset((first, second))


def completed(kind: str, start: Choices, wanted: set[frozenset[Choice]], generator: random.Random) -> Choices:
    """With a value for each remaining feature: a random one of those that make the most of the wanted pairs."""
    choices = dict(start)
    for name in (name for name in FEATURES[kind] if name not in start):
        gains = {
            value: sum(frozenset(((name, value), earlier)) in wanted for earlier in choices.items())
            for value in FEATURES[kind][name]
            if not any(conflict((name, value), earlier) for earlier in choices.items())
        }
        choices[name] = generator.choice([value for value, gain in gains.items() if gain == max(gains.values())])
    return {name: choices[name] for name in FEATURES[kind]}


def covering(kind: str) -> list[Choices]:
    """The same set on every run."""
    calls, wanted, generator = [], set(valid_pairs(kind)), random.Random(0)
    for pair in valid_pairs(kind):
        if pair in wanted:
            calls.append(completed(kind, dict(sorted(pair)), wanted, generator))
            wanted -= pairs_of(calls[-1])
    return calls
