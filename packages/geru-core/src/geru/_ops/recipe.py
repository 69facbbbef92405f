"""Recipes. Inside core every call is a string, such as "geru bias relu", and a flat sequence of operands.

The string is a cheap key, and can pass through a compiler's graph. It is parsed once.
"""

import functools
from collections.abc import Sequence
from typing import TypeVar

from geru._base.positions import OUT
from geru._math.lowering import Lowering, Stored
from geru._math.program import Program
from geru._ops.operation import OPERATIONS, Parameter

T = TypeVar("T")
Shape = tuple[int, ...]


class Parsed:
    """All that a recipe says: its operation, and what each operand is."""

    def __init__(self, recipe: str) -> None:
        name, *parts = recipe.split(" ")
        parameters = OPERATIONS[name].parameters(tuple(parts)) if name in OPERATIONS else None
        if parameters is None:
            raise ValueError(f"{recipe!r} is not the recipe of any call")
        self.operation, self.parts, self.parameters = OPERATIONS[name], tuple(parts), tuple(parameters)
        self.roles = tuple(parameter.role for parameter in parameters)
        #: The positions of the outputs: `OUT`, and then those with a value for each row.
        self.written = tuple(k for k, parameter in enumerate(parameters) if parameter.written)
        self.row_outputs = tuple(k for k in self.written if k != OUT)
        #: The position of the index, if there is one.
        self.index = next((k for k, parameter in enumerate(parameters) if parameter.is_index), None)

    def shape_of(self, matrix: Sequence[int], index: Sequence[int] | None) -> Shape:
        """`(..., m, n)`, to which all operands broadcast. An index gives the first axis its own length."""
        return tuple(matrix) if index is None else (*index, *matrix[1:])


parse = functools.lru_cache(maxsize=1024)(Parsed)


@functools.lru_cache(maxsize=256)
def lower(recipe: str, operands: tuple[Stored, ...], natives: frozenset[str] = frozenset()) -> Program:
    """`natives` names what an array backend's table has. Without them the program is for a kernel."""
    parsed, lowering = parse(recipe), Lowering(operands, natives)
    return lowering.program(parsed.operation.lower(lowering, parsed.parts))


def lined_up(parameter: Parameter, own: tuple[T, ...], rank: int, filler: T) -> tuple[T, ...]:
    """A value for each of an operand's axes, spread over the call's `(..., m, n)`. `filler` fills the rest."""
    if parameter.is_index:
        return own + (filler,) * (rank - 1)
    remaining = list(own)
    n, m = (remaining.pop() if axis in parameter.axes and remaining else filler for axis in "nm")
    return (*[filler] * (rank - 2 - len(remaining)), *remaining, m, n)
