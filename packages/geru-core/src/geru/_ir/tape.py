"""Recording arithmetic as a straight line of instructions."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

#: Instructions that name no earlier value: ("input", operand, part), ("total", k), ("norm", k) and ("const", number).
LEAVES = ("input", "total", "norm", "const")


@dataclass(frozen=True, slots=True)
class Formula:
    """Arithmetic on one element. docs/writing-a-backend.md lists the primitives.

    Attributes:
        instructions: Each is `(primitive, *arguments)`. Except in "input", "total", "norm" and "const", the
            arguments are the numbers of earlier instructions.
        results: The numbers of the instructions whose values come out.
    """

    instructions: tuple[tuple[Any, ...], ...]
    results: tuple[int, ...]

    def evaluate(self, table: Mapping[str, Callable[..., Any]]) -> list[Any]:
        """The results, by one call into `table` per instruction. A value is let go after its last use."""
        last_use = {
            argument: number
            for number, (name, *arguments) in enumerate(self.instructions)
            if name not in LEAVES
            for argument in arguments
        } | dict.fromkeys(self.results)
        values: dict[int, Any] = {}
        for number, (name, *arguments) in enumerate(self.instructions):
            if name in LEAVES:
                values[number] = table[name](*arguments)
            else:
                values[number] = table[name](*(values[k] for k in arguments))
                values = {k: value for k, value in values.items() if last_use.get(k) != number}
        return [values[k] for k in self.results]


class Tape:
    """The instructions so far, each recorded once however often it is asked for."""

    def __init__(self, arithmetic: str, natives: frozenset[str]) -> None:
        self.is_complex = arithmetic.startswith("complex")
        self.is_double = arithmetic in ("float64", "complex128")
        #: The `derived` functions that the backend has a better way to compute.
        self.natives = natives
        self._instructions: list[tuple[Any, ...]] = []
        self._numbers: dict[str, int] = {}

    def record(self, *instruction: Any) -> "Value":
        # Keyed by its text, since 0.0 and -0.0 are equal.
        number = self._numbers.setdefault(repr(instruction), len(self._instructions))
        if number == len(self._instructions):
            self._instructions.append(instruction)
        return Value(self, number)

    def formula(self, results: Iterable["Value"]) -> Formula:
        """What these values need of the tape."""
        wanted = [value.number for value in results]
        needed = set(wanted)
        for number, (name, *arguments) in reversed(list(enumerate(self._instructions))):
            if number in needed and name not in LEAVES:
                needed.update(arguments)
        renumbered = {old: new for new, old in enumerate(sorted(needed))}
        kept = (self._instructions[number] for number in renumbered)
        return Formula(
            tuple(i if i[0] in LEAVES else (i[0], *map(renumbered.get, i[1:])) for i in kept),
            tuple(renumbered[number] for number in wanted),
        )


def apply(primitive: str, *arguments: "Value | float") -> "Value":
    tape = next(argument.tape for argument in arguments if isinstance(argument, Value))
    values = [v if isinstance(v, Value) else tape.record("const", float(v)) for v in arguments]
    return tape.record(primitive, *(value.number for value in values))


@dataclass(frozen=True, slots=True, eq=False)
class Value:
    """The result of an instruction on a tape. Arithmetic on it records more."""

    tape: Tape
    number: int

    def __add__(self, other: "Value | float") -> "Value":
        return apply("add", self, other)

    def __sub__(self, other: "Value | float") -> "Value":
        return apply("sub", self, other)

    def __mul__(self, other: "Value | float") -> "Value":
        return apply("mul", self, other)

    def __neg__(self) -> "Value":
        return apply("neg", self)

    def __le__(self, other: "Value | float") -> "Value":
        return apply("le", self, other)

    def equals(self, other: "Value | float") -> "Value":
        return apply("eq", self, other)

    def conjugate(self) -> "Value":
        return apply("conj", self)

    def unless(self, condition: "Value", other: "Value | float") -> "Value":
        """`other` where the condition holds, and this value elsewhere."""
        return apply("where", condition, other, self)


def derived(function: F) -> F:
    """A function that is spelled out in primitives, unless the backend's table has one of the same name."""

    @functools.wraps(function)
    def either(first: Any, *others: Any) -> Any:
        if function.__name__ in first.tape.natives:
            return apply(function.__name__, first, *others)
        return function(first, *others)

    return cast(F, either)
