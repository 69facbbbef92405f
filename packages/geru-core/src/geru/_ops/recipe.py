"""Recipes. Inside core every call is a string, such as "geru bias relu", and a flat tuple of operands.

The string is a cheap key, and can pass through a compiler's graph. It fixes what each operand is.
"""

import functools
from typing import Literal, NamedTuple

from geru._math.steps import STEPS, operands_of

#: The positions of the operands that every call has.
A, X, Y, ALPHA, BETA, OUT = range(6)


class Role(NamedTuple):
    """What an operand is to its call."""

    #: As an error message calls it.
    name: str
    #: Its last axes: `(m, n)`, `(m,)`, `(n,)`, or none but batch axes; an index runs along the first of those.
    spans: Literal["matrix", "rows", "columns", "batch", "index"]
    written: bool = False
    may_be_number: bool = False


_UPDATE = (
    Role("A", "matrix"),
    Role("x", "rows"),
    Role("y", "columns"),
    Role("alpha", "batch", may_be_number=True),
    Role("beta", "batch", may_be_number=True),
    Role("out", "matrix", written=True),
)
_STEP = (
    Role("S", "matrix"),
    *_UPDATE[X:BETA],
    Role("decay", "matrix", may_be_number=True),
    Role("S", "matrix", written=True),
)
_STEP_PARTS = {
    "probe": (Role("probe", "columns"),),
    "query": (Role("query", "columns"), Role("out", "rows", written=True)),
    "index": (Role("index", "index"),),
}


_REDUCTIONS = ("reduce_sum", "reduce_mean", "reduce_max", "reduce_min")


def _of_epilogue_step(step: str) -> tuple[Role, ...]:
    if step.startswith("reduce_"):
        return (Role(f"the out of reduce({step.removeprefix('reduce_')!r})", "rows", written=True),)
    return tuple(Role(f"the {name} of {step}()", "matrix", may_be_number=True) for name in operands_of(step))


def roles_of(recipe: str) -> tuple[Role, ...]:
    return _parse(recipe)


@functools.lru_cache(maxsize=1024)
def _parse(recipe: str) -> tuple[Role, ...]:
    op, *parts = recipe.split(" ")
    if op == "step" and parts == [part for part in _STEP_PARTS if part in parts]:
        return sum((_STEP_PARTS[part] for part in parts), _STEP)
    if op in ("geru", "gerc", "ger") and set(parts) <= {*STEPS, *_REDUCTIONS} and "quantize" not in parts[:-1]:
        return sum(map(_of_epilogue_step, parts), _UPDATE)
    raise ValueError(f"{recipe!r} is not the recipe of any call")


def written_by(recipe: str) -> tuple[int, ...]:
    return tuple(position for position, role in enumerate(roles_of(recipe)) if role.written)


def is_indexed(recipe: str) -> bool:
    """Whether the call has an index, which is then its last operand."""
    return roles_of(recipe)[-1].spans == "index"


# Dynamo must call these rather than trace them. See `_registry.library_of`.
roles_of._dynamo_marked_constant = True  # type: ignore[attr-defined]
written_by._dynamo_marked_constant = True  # type: ignore[attr-defined]
is_indexed._dynamo_marked_constant = True  # type: ignore[attr-defined]


def lined_up(role: Role, sizes: tuple[int, ...], rank: int, filler: int) -> tuple[int, ...]:
    """An operand's shape or strides over all the axes `(..., m, n)`, with `filler` for those it lacks."""
    if role.spans == "index":
        return sizes + (filler,) * (rank - 1)
    own = {
        "matrix": sizes,
        "rows": (*sizes, filler),
        "columns": (*sizes[:-1], filler, *sizes[-1:]),
        "batch": (*sizes, filler, filler),
    }[role.spans]
    return (filler,) * (rank - len(own)) + own
