"""The warm path. A call like an earlier one needs only to prove that, and launch.

Each line here costs about a hundredth of the whole call, so the function is written out for its problem, with
no loop and no branch that could have been decided before. For a plain update in place it comes to:

    def shortcut(v0, v1, v2, v3, v4, v5):
        if v5 is None and matches(v0, v1, v2) and (type(v3) is float or ...) and ...:
            p0 = address(v0); p1 = address(v1); p2 = address(v2)
            if not ((p0|p1|p2) & 15 or c3 < p1 - p0 < c4 or ...):
                launch(stream(ordinal), p0, p1, p2, v3, v4, p0)
                mark_written((v0,))
                return v0
"""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from geru._ops.problem import Problem
from geru._ops.recipe import OUT, A, written_by
from geru._runtime.cards import GPU_KINDS
from geru._runtime.validate import FRESH, as_number

if TYPE_CHECKING:
    from geru._runtime.dispatch import Prepared

_ADAPTER_CALLS = ("address", "current_device", "empty", "has_memory", "mark_written", "stream")

#: An array whose memory was freed has its offset for an address, and no allocation is as large as this.
_LOW_ADDRESS = 1 << 40

#: Takes a call's operands. Returns its last output, or None, having done nothing, if it is not the right call.
Shortcut: TypeAlias = Callable[..., Any]


def missing(*operands: Any) -> None:
    """The shortcut that fits no call."""


@functools.lru_cache(maxsize=256)
def _compiled(source: str) -> Any:
    """Sizes are named constants, so that problems of one kind share their code."""
    return compile(source, "<geru shortcut>", "exec")


def repeats_in(problem: Problem, operands: Sequence[Any]) -> tuple[int, ...]:
    """For each operand, the first position that holds the same array. A shortcut checks each array once."""
    first: dict[int, int] = {}
    arrays = zip(problem.operands, operands, strict=True)
    return tuple(first.setdefault(id(value), k) if operand else k for k, (operand, value) in enumerate(arrays))


def shortcut(prepared: "Prepared", operands: Sequence[Any]) -> Shortcut:
    """For calls like this one. `operands` are as the caller gave them, with numbers as float or complex."""
    problem, adapter, aliasing, by_address = prepared.problem, prepared.adapter, prepared.aliasing, prepared.by_address
    device, in_place, repeats = problem.device, operands[OUT] is None, repeats_in(problem, operands)
    names: dict[str, Any] = {name: getattr(adapter, name) for name in _ADAPTER_CALLS}
    names |= {"launch": prepared.choice.compiled.launch, "ordinal": device.ordinal}
    names |= {"FRESH": FRESH, "as_number": as_number}

    def constant(value: Any) -> str:
        names[name := f"c{len(names)}"] = value
        return name

    def place(k: int) -> int:
        """Where the same array first appears."""
        return A if k == OUT and in_place else repeats[k]

    described = dict(enumerate(problem.operands))
    fresh = [k for k, value in enumerate(operands) if value is FRESH]
    arrays = {k: operand for k, operand in described.items() if operand and k == place(k) and k not in fresh}
    names["matches"] = adapter.matcher([operands[k] for k in arrays])
    fits = [f"v{OUT} is None"] * in_place + [f"v{k} is FRESH" for k in fresh]
    fits += [f"v{k} is v{first}" for k, first in enumerate(repeats) if k != first]
    fits.append(f"matches({', '.join(f'v{k}' for k in arrays)})")  # first: under a tracer, no number may be read
    for k in (k for k, operand in described.items() if not operand):
        kind, name = type(operands[k]).__name__, constant(problem.roles[k].name)
        fits.append(f"(type(v{k}) is {kind} or type(v{k} := as_number({name}, v{k})) is {kind})")

    aligned = "|".join(f"p{k}" for k, operand in arrays.items() if not operand.misalignment)
    trouble = [f"({aligned or 0}) & 15"]
    trouble += [f"p{k} & 15 != {constant(o.misalignment)}" for k, o in arrays.items() if o.misalignment]
    low = " or ".join(f"p{k} < {_LOW_ADDRESS}" for k in arrays)
    trouble.append(f"({low}) and not ({' and '.join(f'has_memory(v{k})' for k in arrays)})")
    near = [
        f"{constant(low)} < p{place(k)} - p{place(target)} < {constant(high)}"
        for k, target, low, high in aliasing.windows
        if k not in fresh and target not in fresh
    ]
    if near:  # interleaved views come near each other on every call, and share nothing
        names["clashes"] = aliasing.inputs_to_copy
        addresses = ", ".join(f"p{place(k)}" if place(k) in arrays else "-1 << 62" for k in described)
        trouble.append(f"({' or '.join(near)}) and clashes(({addresses}))")
    if device.kind in GPU_KINDS and adapter.device_count() > 1:
        trouble.append("current_device() != ordinal")

    body = []
    arguments = [f"{'p' if by_address and operand else 'v'}{place(k)}" for k, operand in described.items()]
    for k in fresh:
        body.append(f"v{k} = empty(v{prepared.output_like}, {constant(problem.shape[:-1])}); p{k} = address(v{k})")
    if prepared.workspace:
        body.append(f"memory = empty(v{A}, {constant((prepared.workspace,))}, True)")
        arguments.append("address(memory)" if by_address else "memory")
    body.append(f"launch({'stream(ordinal)' if device.kind in GPU_KINDS else 0}, {', '.join(arguments)})")
    written = list(map(place, written_by(problem.recipe)))
    if by_address:
        body.append(f"mark_written(({''.join(f'v{k}, ' for k in written if k not in fresh)}))")

    lines = [
        f"def shortcut({', '.join(f'v{k}' for k in described)}):",
        f"    if {' and '.join(fits)}:",
        f"        {'; '.join(f'p{k} = address(v{k})' for k in arrays)}",
        f"        if not ({' or '.join(trouble)}):",
        *(f"            {line}" for line in [*body, f"return v{written[-1]}"]),
    ]
    exec(_compiled("\n".join(lines)), names)
    return names.pop("shortcut")
