"""Recipes. Inside core every call is a string, such as "geru bias relu", and a flat sequence of operands.

The string is a cheap key, and can pass through a compiler's graph. It is parsed once.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from geru._base.positions import OUT, A, X
from geru._ir.lowering import SEVERAL, Lowering, Stored
from geru._ir.program import Program
from geru._ir.tape import Formula
from geru._ops.lazy import Graph, is_lazy_word
from geru._ops.operation import OPERATIONS, Parameter

T = TypeVar("T")
Shape = tuple[int, ...]


class Parsed:
    """All that a recipe says: its operation, and what each operand is."""

    def __init__(self, recipe: str) -> None:
        name, *self.words = recipe.split(" ")
        #: The words for the operation itself. The others describe lazy values.
        self.parts = tuple(word for word in self.words if not is_lazy_word(word))
        try:
            self.operation = OPERATIONS[name]
            #: The arguments as the caller passes them. In `parameters`, leaves stand for those that are lazy.
            self.declared = tuple(self.operation.parameters(self.parts) or ())
            self.lazy = Graph([word for word in self.words if is_lazy_word(word)], self.declared)
            self.writes_matrix = self.declared[OUT].written
        except (LookupError, ValueError):
            raise ValueError(f"{recipe!r} is not the recipe of any call") from None
        self.parameters = parameters = (*self.lazy.parameters, *self.operation.last_parameters)
        #: Whether `x` and `y` are factors, with a last axis of length k.
        self.has_factors = "k" in parameters[X].axes
        self.roles = tuple(parameter.role for parameter in parameters)
        #: What a backend must declare, and how a refusal words each.
        self.features = self.operation.features(self.parts)
        self.features |= {"lazy-operands": "lazy operands"} if self.lazy.leaves else {}
        #: The positions of the outputs: `OUT` if the matrix is written, and then those with a value for each row.
        self.written = tuple(k for k, parameter in enumerate(parameters) if parameter.written)
        self.row_outputs = tuple(k for k in self.written if k != OUT)
        by_name = {parameter.name: k for k, parameter in enumerate(parameters) if parameter.is_index}
        #: The positions of the arrays of integers; and of each of them, or None.
        self.indices = tuple(by_name.values())
        self.index, self.store, self.offsets = map(by_name.get, ("index", "store", "offsets"))
        self.has_tokens = self.operation.has_tokens
        #: Whether the first axis of the matrix is reached through such an array, and not as that of other operands is.
        self.is_indexed = self.index is not None or self.offsets is not None
        #: In a scan, the position of `x` or of each array in a lazy `x`, and how many axes follow its batch axes.
        self.counting_tokens = tuple(
            (k, len(parameters[k].axes))
            for k in self.lazy.leaves.get(X, [X])
            if self.has_tokens and not parameters[k].may_be_number
        )

    def shape_of(self, shapes: Mapping[int, Shape] | Sequence[Any]) -> Shape:
        """`(..., m, n)`, to which all operands broadcast, given the shapes of the arrays by position."""
        return shape_of_call(shapes, self.index, self.counting_tokens, self.offsets is not None)

    @functools.cached_property
    def as_called(self) -> "Parsed":
        """Itself; or for a call on a deferred matrix, the plain call that the user made."""
        return self if self.operation.plain is None else parse(" ".join([self.operation.plain.name, *self.words]))


def shape_of_call(
    shapes: Mapping[int, Shape] | Sequence[Any],
    index: int | None,
    counting_tokens: Sequence[tuple[int, int]],
    is_packed: bool,
) -> Shape:
    """An index gives the first axis its own length. Tokens come before that axis, or if packed in its place.

    torch.compile traces this.
    """
    shape = tuple(shapes[A]) if index is None else (*shapes[index][-1:], *shapes[A][1:])
    if not counting_tokens:
        return shape
    shape, tokens = shape[1:] if is_packed else shape, 1
    for k, own_axes in counting_tokens:
        if len(shapes[k]) - own_axes == len(shape) - 1 > 0 and shapes[k][0] != 1:
            tokens = shapes[k][0]
    return (tokens, *shape)


parse = functools.lru_cache(maxsize=1024)(Parsed)


@functools.lru_cache(maxsize=256)
def lower(
    recipe: str, operands: tuple[Stored, ...], natives: frozenset[str] = frozenset(), numbers_in_memory: bool = False
) -> Program:
    """The program of a call. `Lowering` describes `natives` and `numbers_in_memory`."""
    parsed, lowering = parse(recipe), Lowering(operands, natives, numbers_in_memory)
    parsed.lazy.lower(lowering)
    lowered = parsed.operation.lower(lowering, parsed.parts)
    if isinstance(lowered, Program):
        return lowered
    return lowering.program(lowered if parsed.writes_matrix or parsed.has_tokens else None)


def lower_arguments(recipe: str, operands: tuple[Stored, ...], names: Sequence[str]) -> Formula:
    """The values of the real arguments of those names, lazy or not. Its norms are those of the call's program."""
    parsed, lowering = parse(recipe), Lowering(operands, frozenset())
    parsed.lazy.lower(lowering)
    positions = {parameter.name: k for k, parameter in enumerate(parsed.declared)}
    return lowering.tape.formula(lowering.read(positions[name]) for name in names)


def stored(parameter: Parameter, dtype: str, shape: Sequence[int], conj: bool = False, neg: bool = False) -> Stored:
    """What lowering needs to know of an array."""
    if "k" in parameter.axes:
        return Stored(dtype, conj, neg, depth=0 if shape[-1] == 0 else 1 if shape[-1] == 1 else SEVERAL)
    return Stored(dtype, conj, neg, has_columns="n" in parameter.axes and len(shape) > 0 and bool(shape[-1] != 1))


def lined_up(parameter: Parameter, own: tuple[T, ...], rank: int, filler: T) -> tuple[T, ...]:
    """A value for each of an operand's axes, spread over the call's `(..., m, n)`. `filler` fills the rest.

    A factor's k is left out.
    """
    if parameter.is_index:
        return (filler,) * parameter.first_axis + own + (filler,) * (rank - parameter.first_axis - len(own))
    remaining = list(own[:-1] if "k" in parameter.axes else own)
    n, m = (remaining.pop() if axis in parameter.axes and remaining else filler for axis in "nm")
    return (*[filler] * (rank - 2 - len(remaining)), *remaining, m, n)
