"""The warm path. A call like an earlier one needs only to prove that, and launch.

Each line here costs about a hundredth of the whole call, so the function is written out for its kind of call, with
no loop and no branch that could have been decided before. For a plain update in place it comes to:

    def make(matches, launch, aliasing, fault_in_slots, result_shape, workspace):  # once for each size
        low0, high0, low1, high1 = aliasing.limits

        def shortcut(v0, v1, v2, v3, v4, v5, matches=matches, launch=launch, ...):
            if v5 is None and matches(v0, v1, v2) and (type(v3) is float or ...) and ...:
                p0 = address(v0); p1 = address(v1); p2 = address(v2)
                if not ((p0|p1|p2) & 15 or low0 < p1 - p0 < high0 and ... or ...):
                    mark_written((v0,))
                    launch(stream(ordinal), p0, p1, p2, v3, v4, p0)
                    return v0

        return shortcut

What belongs to one size is held in default arguments. A closure would keep an object for each value, and the
thousands of sizes of a factorisation would then set off full garbage collections.
"""

import functools
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple, TypeAlias

from geru._base.positions import OUT, A
from geru._ops.operation import FRESH
from geru._ops.recipe import parse
from geru._protocol.adapter import Adapter
from geru._runtime.overlap import FAR_AWAY, Pair
from geru._runtime.validate import as_number

_ADAPTER_CALLS = ("address", "current_device", "empty", "empty_of_type", "mark_written", "stream")

#: Takes a call's operands. Returns its last output, or its matrix if it has none. If it is not the right call, it does
#: nothing and returns None.
Shortcut: TypeAlias = Callable[..., Any]


def missing(*operands: Any) -> None:
    """The shortcut that fits no call."""


class Form(NamedTuple):
    """All that the text of a shortcut depends on. Each group of operands is given by their positions."""

    recipe: str
    #: For each operand, the first position that holds the same array. In place, `out` is the matrix.
    firsts: tuple[int, ...]
    in_place: bool
    #: The distinct arrays that the caller gave, each with its address modulo 16.
    arrays: tuple[tuple[int, int], ...]
    #: The numbers, each with its type: float or complex.
    numbers: tuple[tuple[int, type], ...]
    #: The result that must be made, if any, and the operand that lends it its type. With none, that is `arithmetic`.
    fresh: tuple[int, ...]
    result_like: int | None
    arithmetic: str
    pairs: tuple[Pair, ...]
    #: Whether it has slots or offsets that the host can read, and so must check.
    checks_slots: bool
    by_address: bool
    on_gpu: bool
    has_other_gpus: bool


def shortcut_maker(form: Form, has_workspace: bool, adapter: Adapter, ordinal: int) -> Callable[..., Shortcut]:
    """The `make` of the example above."""
    names: dict[str, Any] = {name: getattr(adapter, name) for name in _ADAPTER_CALLS}
    names |= {"ordinal": ordinal, "FRESH": FRESH, "as_number": as_number}
    exec(_code(form, has_workspace), names)
    return names.pop("make")


@functools.lru_cache(maxsize=256)
def _code(form: Form, has_workspace: bool) -> CodeType:
    given = ["matches", "launch", "aliasing", "fault_in_slots", "result_shape", "workspace"]
    limits = [f"{end}{number}" for number in range(len(form.pairs)) for end in ("low", "high")]
    parameters = [f"v{k}" for k in range(len(form.firsts))] + [f"{name}={name}" for name in given + limits]
    lines = [
        f"def make({', '.join(given)}):",
        f"    [{', '.join(limits)}] = aliasing.limits",
        f"    def shortcut({', '.join(parameters)}):",
        f"        if {' and '.join(_is_the_right_call(form))}:",
        f"            {'; '.join(f'p{k} = address(v{k})' for k, _ in form.arrays)}",
        f"            if not ({' or '.join(_needs_the_general_way(form))}):",
        *(f"                {line}" for line in _launching(form, has_workspace)),
        "    return shortcut",
    ]
    return compile("\n".join(lines), "<geru shortcut>", "exec")


def _is_the_right_call(form: Form) -> list[str]:
    tests = [f"v{k} is FRESH" for k in form.fresh]
    for k, first in enumerate(form.firsts):
        if k != first:
            tests.append(f"v{k} is {None if k == OUT and form.in_place else f'v{first}'}")
    tests.append(f"matches({', '.join(f'v{k}' for k, _ in form.arrays)})")
    for k, kind in form.numbers:  # last, as a number may be an array, which must not be read under a tracer
        name = parse(form.recipe).roles[k].name
        tests.append(f"(type(v{k}) is {kind.__name__} or type(v{k} := as_number({name!r}, v{k})) is {kind.__name__})")
    return tests


def _needs_the_general_way(form: Form) -> list[str]:
    given = [k for k, _ in form.arrays]
    aligned = "|".join(f"p{k}" for k, misalignment in form.arrays if not misalignment)
    tests = [f"({aligned}) & 15"] if aligned else []
    tests += [f"p{k} & 15 != {misalignment}" for k, misalignment in form.arrays if misalignment]
    if form.checks_slots:
        tests.append(f"fault_in_slots(({', '.join(f'v{first}' for first in form.firsts)}))")

    near = []  # interleaved views come near each other on every call, and are known to be harmless after the first
    for number, (k, output) in enumerate(form.pairs):
        if k not in form.fresh and output not in form.fresh:
            distance = f"p{form.firsts[k]} - p{form.firsts[output]}"
            near.append(
                f"low{number} < {distance} < high{number} and not aliasing.harmless.get(({number}, {distance}))"
            )
    if near:
        addresses = ", ".join(f"p{first}" if first in given else str(FAR_AWAY) for first in form.firsts)
        tests.append(f"({' or '.join(near)}) and not aliasing.is_harmless(({addresses}))")
    return tests + ["current_device() != ordinal"] * form.has_other_gpus


def _launching(form: Form, has_workspace: bool) -> list[str]:
    numbers, lines = dict(form.numbers), []
    arguments = [f"{'p' if form.by_address and k not in numbers else 'v'}{k}" for k in form.firsts]
    for k in form.fresh:
        if form.result_like is None:
            lines.append(f"v{k} = empty_of_type(v{A}, result_shape, {form.arithmetic!r}); p{k} = address(v{k})")
        else:
            lines.append(f"v{k} = empty(v{form.firsts[form.result_like]}, result_shape); p{k} = address(v{k})")
    if has_workspace:
        lines.append(f"memory = empty(v{A}, (workspace,), True)")
        arguments.append("address(memory)" if form.by_address else "memory")
    written = [form.firsts[k] for k in parse(form.recipe).written]
    if form.by_address:
        lines.append(f"mark_written(({''.join(f'v{k}, ' for k in written if k not in form.fresh)}))")
    lines.append(f"launch({'stream(ordinal)' if form.on_gpu else 0}, {', '.join(arguments)})")
    return [*lines, f"return v{written[-1] if written else A}"]
