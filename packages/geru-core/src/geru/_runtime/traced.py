"""Calls that the array library must see, because it is tracing, transforming or differentiating them.

torch.compile traces this code, so it is plain Python on tuples and strings.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from geru._base.positions import OUT, A, X
from geru._base.types import arithmetic_of
from geru._ops import rules
from geru._ops.operation import BLOCK, Fresh, Role
from geru._ops.recipe import lined_up, parse, shape_of_call
from geru._protocol.adapter import Adapter
from geru._protocol.backend import Config
from geru._runtime.validate import lends_its_type, wrong_kind


def _roles_of(recipe: str) -> tuple[Role, ...]:
    return parse(recipe).roles


def _facts_of(recipe: str) -> tuple[tuple[int, ...], bool, tuple[Any, ...]]:
    """The positions of the outputs, whether `x` is lazy, and what `shape_of_call` needs besides the shapes."""
    parsed = parse(recipe)
    return parsed.written, X in parsed.lazy.leaves, (parsed.index, parsed.counting_tokens, parsed.offsets is not None)


# Dynamo must call these instead of tracing the parser. See `registry.library_of`.
_roles_of._dynamo_marked_constant = _facts_of._dynamo_marked_constant = True  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Recipe:
    """What a recipe says of a call. With it an adapter serves every operation alike.

    Attributes:
        text: Such as "geru bias relu".
    """

    text: str

    @property
    def roles(self) -> tuple[Role, ...]:
        """What each operand is."""
        return _roles_of(self.text)

    @property
    def is_update(self) -> bool:
        """Whether it is `beta*A + alpha * x yᵀ` and no more, up to rounding and to `conjugates`.

        `x` and `y` are vectors or factors, as their roles say.
        """
        return parse(self.text).operation.is_update and parse(self.text).parts in ((), (BLOCK,))

    @property
    def update_count(self) -> int:
        """How many updates in turn it is, up to rounding: 1 if `is_update`, 2 for `syr2` and `her2`, and otherwise 0.

        The second has the last two operands as its `x` and `y`, and a `beta` of 1. If the call `conjugates`, the
        second conjugates `alpha` too.
        """
        return 2 if parse(self.text).operation.is_two_updates else int(self.is_update)

    @property
    def conjugates(self) -> bool:
        """Whether `y` is conjugated."""
        return parse(self.text).operation.conjugates

    @property
    def has_tokens(self) -> bool:
        """Whether it is a scan. The first of the call's axes then counts tokens, and the matrix has no such axis."""
        return parse(self.text).has_tokens

    @property
    def sums_rows(self) -> bool:
        """Whether any result depends on a whole row."""
        return any(parameter.sums_rows for parameter in parse(self.text).parameters)

    @property
    def on_a_block(self) -> str:
        """The recipe of the same call on one block of its matrix, such as a shard, with the operands cut to fit."""
        return f"{self.text} {BLOCK}" if parse(self.text).parameters[A].is_square else self.text

    def own_axes(self, position: int, ndim: int, rank: int) -> tuple[int | None, ...]:
        """For each of the call's `rank` axes, the axis that an operand with `ndim` axes has there, or None."""
        return lined_up(parse(self.text).parameters[position], tuple(range(ndim)), rank, None)

    def check_shapes(self, shapes: Sequence[Sequence[int] | None]) -> tuple[int, ...]:
        """Raise what the call would for operands of these shapes, or return its `(..., m, n)`. None is no array."""
        return rules.check_shapes(parse(self.text), {k: tuple(s) for k, s in enumerate(shapes) if s is not None})


def route_to(backend: str, config: Config) -> str:
    """A replayed call carries one string that says where it goes. That is a backend's name, or this."""
    return json.dumps([backend, dict(config)])


def trace(adapter: Adapter, recipe: str, operands: list[Any], route: str | None, misfit: str = "") -> Any:
    """Hand the call to the library, or raise what is wrong with it: a plan's `misfit` too. Returns its last output."""
    matrix, roles, (outputs, x_is_lazy, of_shape) = operands[A], _roles_of(recipe), _facts_of(recipe)
    error, complaint = ValueError, misfit
    for k, value in enumerate(operands):
        is_absent = isinstance(value, Fresh) or (k == OUT and value is None)
        is_number = roles[k].may_be_number and adapter.is_traced_number(value)
        if not (is_absent or is_number or isinstance(value, adapter.array_type)):
            error, complaint = TypeError, wrong_kind(roles[k], value)  # type: ignore[assignment]
    if complaint and not adapter.tracing():
        raise error(complaint)
    if complaint:  # a compiler would wrap it in an error of its own, so the graph raises it when it runs
        adapter.trace("geru", (matrix, matrix, matrix, 1.0, 1.0, None), (A,), f"{error.__name__}: {complaint}")
        return matrix

    written = tuple(A if k == OUT and operands[OUT] is None else k for k in outputs)
    if not written:  # a graph would drop a call that has no effect
        return matrix
    if isinstance(operands[written[-1]], Fresh):
        shapes = [value.shape if isinstance(value, adapter.array_type) else () for value in operands]  # type: ignore[attr-defined]
        shape = shape_of_call(shapes, *of_shape)[:-1]
        lender = lends_its_type(x_is_lazy, adapter.is_complex(matrix))
        if lender is None:
            like = adapter.empty_of_type(matrix, (), arithmetic_of(adapter.traced_layout(matrix)[2]))
        else:
            like = operands[lender]
        operands[written[-1]] = adapter.traced_empty(recipe, matrix, like, shape)
    adapter.trace(recipe, tuple(operands), written, route)
    return operands[written[-1]]
