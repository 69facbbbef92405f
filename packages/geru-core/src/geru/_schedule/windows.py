"""Which scans can take several tokens at once on tensor cores, and the `Window` that says how.

Tensor cores must get the 16-bit arrays as they are stored: rounding a normalised key would cost too much accuracy. So
each of `y`, `probe` and `query` must be such an array times something that is the same all along a row.
"""

from collections.abc import Collection
from typing import Any

from geru._math.program import Program, inputs_of
from geru._math.tape import LEAVES, Formula
from geru._ops.problem import Problem, as_stored
from geru._ops.recipe import lower_arguments, parse
from geru._schedule.space import Space, power_of_two
from geru._schedule.variant import Window

ROWS_OF_A_WARP = 16
#: The elements in a vector of a 16-bit array. A row must have a whole number of those, and fit in registers.
VECTOR, SHORTEST_ROW, LONGEST_ROW = 8, 32, 256
#: The kinds of a value that is the same all along a row, and of one that is neither that nor a multiple of one array.
_UNIFORM, _NEITHER = -1, -2


def _multiplied_array(formula: Formula, varying: Collection[int]) -> int | None:
    """The position of the varying operand of which the result is a uniform multiple, if it is one."""
    kinds: list[int] = []  # for each instruction, such a position or one of the two constants
    for name, *arguments in formula.instructions:
        if name in LEAVES:
            kinds.append(arguments[0] if name == "input" and arguments[0] in varying else _UNIFORM)
        elif not (others := [kinds[k] for k in arguments if kinds[k] != _UNIFORM]):
            kinds.append(_UNIFORM)
        else:
            kinds.append(others[0] if name in ("mul", "neg") and len(others) == 1 else _NEITHER)
    return kinds[formula.results[0]] if kinds[formula.results[0]] >= 0 else None


def _with_ones(formula: Formula, positions: Collection[int]) -> Formula:
    instructions = (("const", 1.0) if i[0] == "input" and i[1] in positions else i for i in formula.instructions)
    return Formula(tuple(instructions), formula.results)


def window_of(problem: Problem, space: Space, program: Program) -> Window | None:
    """The window of one warp, or None if the scan must go token by token.

    `space` has the caller's axes. The answer does not depend on the batch.
    """
    parsed, (tokens, *_, columns) = parse(problem.recipe), problem.shape
    is_packed, varying = parsed.offsets is not None, {k for k, own in enumerate(space.strides) if any(own[-2:])}
    fits = columns % VECTOR == 0 and SHORTEST_ROW <= columns <= LONGEST_ROW
    if not fits or problem.arithmetic != "float32" or problem.a.neg or (tokens == 1 and not is_packed):
        return None

    def formula(*names: str) -> Formula:
        return lower_arguments(problem.recipe, as_stored(problem), names)

    arrays: dict[str, Any] = {}
    for name in ("y", *(name for name in ("probe", "query") if name in parsed.parts)):
        arrays[name], operands = _multiplied_array(formula(name), varying), inputs_of(formula(name))
        if arrays[name] is None or any(space.itemsizes[k] > 2 for k in operands):
            return None
    squared = [program.norms.instructions[number] for number in program.norms.results[::2]]
    are_norms_of_arrays = all(i[0] == "input" and i[1] in arrays.values() for i in squared)
    if not are_norms_of_arrays or not varying.isdisjoint(inputs_of(formula("decay"))):
        return None
    return Window(
        length=8 if tokens <= 8 and not is_packed else 16,
        width=power_of_two(columns),
        height=ROWS_OF_A_WARP,
        key=arrays["y"],
        probe=arrays.get("probe"),
        query=arrays.get("query"),
        normed=tuple(position for _, position, _ in squared),
        gates=formula("decay", "alpha"),
        scales=_with_ones(formula(*arrays), arrays.values()),
        values=formula("x"),
    )
