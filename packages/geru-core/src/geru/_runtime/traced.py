"""Calls that the array library must see, because it is tracing, transforming or differentiating them.

torch.compile traces this code, so it is plain Python on tuples and strings.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from geru._ops import rules as _rules
from geru._ops.recipe import OUT, A, Role, X, is_indexed, lined_up, roles_of, written_by
from geru._protocol.backend import Adapter, Config
from geru._runtime.validate import Fresh, wrong_kind


@dataclass(frozen=True)
class Recipe:
    """What a recipe, such as "geru bias relu", says of a call. With it an adapter serves every operation alike."""

    text: str

    @property
    def roles(self) -> tuple[Role, ...]:
        """What each operand is."""
        return roles_of(self.text)

    @property
    def sums_rows(self) -> bool:
        """Whether any result depends on a whole row."""
        return len(written_by(self.text)) > 1 or "probe" in self.text.split()

    def own_axes(self, position: int, ndim: int, rank: int) -> tuple[int | None, ...]:
        """For each of the call's `rank` axes, the axis that an operand with `ndim` axes has there, or None."""
        return tuple(None if k < 0 else k for k in lined_up(self.roles[position], tuple(range(ndim)), rank, -1))

    def check_shapes(self, shapes: Sequence[Sequence[int] | None]) -> tuple[int, ...]:
        """Raise what the call would for operands of these shapes, or return its `(..., m, n)`. None is no array."""
        return _rules.check_shapes(self.text, {k: tuple(shape) for k, shape in enumerate(shapes) if shape is not None})


def route_to(backend: str, config: Config) -> str:
    """A traced call carries one string that says where it goes. That is a backend's name, or this for a plan."""
    return json.dumps([backend, dict(config)])


def trace(
    adapter: Adapter,
    recipe: str,
    operands: list[Any],
    route: str | None,
    error: type[Exception] = ValueError,
    complaint: str = "",
) -> Any:
    """Hand the call to the library. Returns its last output."""
    matrix, roles = operands[A], roles_of(recipe)
    for k, value in enumerate(operands):
        absent = isinstance(value, Fresh) or (k == OUT and value is None)
        is_number = roles[k].may_be_number and adapter.is_traced_number(value)
        if not (absent or is_number or isinstance(value, adapter.array_type)):
            error, complaint = TypeError, wrong_kind(roles[k], value)
    if complaint and not adapter.tracing():
        raise error(complaint)
    if complaint:  # a compiler would wrap it in an error of its own, so the graph raises it when it runs
        adapter.trace("geru", (matrix, matrix, matrix, 1.0, 1.0, None), (A,), f"{error.__name__}: {complaint}")
        return matrix

    written = (A if operands[OUT] is None else OUT, *written_by(recipe)[1:])
    if isinstance(operands[written[-1]], Fresh):  # there is no `Problem` yet to give its shape and type
        shape = (*operands[-1].shape, *matrix.shape[1:-1]) if is_indexed(recipe) else matrix.shape[:-1]
        like = matrix if adapter.is_complex(matrix) else operands[X]
        operands[written[-1]] = adapter.traced_empty(recipe, matrix, like, shape)
    adapter.trace(recipe, tuple(operands), written, route)
    return operands[written[-1]]
