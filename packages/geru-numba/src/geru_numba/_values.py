"""The arrays of a call, and the values that are worked out from them, as a graph that knows what varies where."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from geru.toolkit import Formula
from geru_numba import _words as w

#: The two axes of a block. Either may be the inner loop.
ROWS, COLUMNS = 0, 1
#: A pass may also go along the pending updates of a deferred matrix.
UPDATES = 2


class Array(NamedTuple):
    """An operand or a buffer. Its strides are in bytes."""

    dtype: str
    itemsize: int
    #: The word of the frame that has the address which `offset` and `strides` start from.
    origin: int
    offset: int = 0
    #: Along each of the frame's coordinates.
    strides: tuple[int, ...] = (0,) * w.COORDINATES
    #: From one row of a block to the next, from one column to the next, and from one update to the next.
    steps: tuple[int, int, int] = (0, 0, 0)


@dataclass(frozen=True, eq=False)
class Value:
    """An instruction, and those that it uses."""

    name: str
    uses: tuple["Value", ...] = ()
    #: For an "input", an array and one of its parts. For a "const", the number.
    data: tuple[Any, ...] = ()
    #: The axes along which it varies.
    axes: frozenset[int] = frozenset()
    is_never_zero: bool = False


#: `values(formula, totals, given)` gives the results of a call's formula. `given` stands in for operands, by position.
Evaluate = Callable[..., Iterator[Value]]
#: Conditions that are known. No pass ever sees one.
_TRUE, _FALSE = Value("true"), Value("false")


def axis_of(vector: Array) -> int | None:
    return ROWS if vector.steps[ROWS] else COLUMNS if vector.steps[COLUMNS] else None


def read(array: Array, part: int = 0) -> Value:
    return Value("input", data=(array, part), axes=frozenset(axis for axis in (ROWS, COLUMNS) if array.steps[axis]))


def parts(array: Array) -> list[Value]:
    return [read(array, part) for part in range(1 + array.dtype.startswith("complex"))]


def constant(number: float) -> Value:
    return Value("const", data=(number,))


def applied(name: str, *uses: Value) -> Value:
    """The value of a primitive. If that is known to the last bit, no instruction is made for it."""
    match name, uses:
        case "eq", (Value("const") as p, Value("const") as q):
            return _TRUE if p.data == q.data else _FALSE
        case "eq", (Value(is_never_zero=True), Value("const", data=(0,))):
            return _FALSE
        case "and", (Value("false"), _) | (_, Value("false")):
            return _FALSE
        case ("and", (_, Value("true"))):
            return uses[0]
        case ("and", (Value("true"), _)) | ("mul", (Value("const", data=(1,)), _)) | ("where", (Value("true"), _, _)):
            return uses[1]
        case "where", (Value("false"), _, _):
            return uses[2]
    return Value(name, uses, axes=frozenset().union(*(value.axes for value in uses)))


def values_of(formula: Formula, **leaves: Callable[..., Value]) -> list[Value]:
    table: dict[str, Any] = {name: functools.partial(applied, name) for name, *_ in formula.instructions}
    return formula.evaluate({**table, "const": constant, **leaves})


def in_order(results: Sequence[Value], leaves: Mapping[Value, Value]) -> list[Value]:
    """Every value that they need, each after those that it uses. Nothing under `leaves` is visited."""
    found: dict[Value, None] = {}
    stack = list(reversed(results))
    while stack:
        value = stack[-1]
        waiting = [] if value in leaves else [used for used in value.uses if used not in found]
        stack += reversed(waiting)
        if not waiting:
            found[stack.pop()] = None
    return list(found)
