"""Lowering a recipe to the formulas that a backend evaluates."""

import functools
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from geru._math.functions import add_outer, saturated, scaled, scaled_if_loaded, storable
from geru._math.pair import Pair
from geru._math.steps import STEPS, operands_of
from geru._math.tape import Formula, Tape, Value, apply
from geru._ops.problem import arithmetic_of
from geru._ops.recipe import ALPHA, BETA, OUT, A, X, Y, roles_of


@dataclass(frozen=True, slots=True)
class Program:
    """All the arithmetic of a call. Complex values come out as two results, in a kernel."""

    #: Terms to sum along each row before anything is written. `main` reads the sums as its totals. Here and
    #: there a term is two results, to be multiplied, so that a sum can take it in with one fused instruction.
    probe: Formula
    #: The value for `out`, then one term for each of the `reductions`.
    main: Formula
    #: "sum", "max" or "min": how those terms combine along a row. For the last two, the second factor is 1.
    reductions: tuple[str, ...]
    #: From the combined terms, which are its totals, to the values for the row outputs, in their order.
    finish: Formula

    @property
    def probe_reductions(self) -> tuple[str, ...]:
        return ("sum",) * (len(self.probe.results) // 2)

    @staticmethod
    def identity(reduction: str) -> float:
        """The total of no terms."""
        return {"sum": 0.0, "max": -math.inf, "min": math.inf}[reduction]


class Stored(NamedTuple):
    """How an operand's values are held. The type of a number is None."""

    dtype: str | None
    conj: bool = False
    neg: bool = False


class _Lowering:
    """Inputs are numbered as the operands are. Those past the last operand are numbers that core adds.

    They are the imaginary parts of `alpha` and `beta` where these are numbers in pairs, or else the row length.
    """

    def __init__(self, operands: tuple[Stored, ...], natives: frozenset[str]) -> None:
        self.operands = operands
        self.tape = Tape(arithmetic_of(str(operands[A].dtype)), natives)
        self.for_kernel = not natives
        self.in_pairs = self.tape.is_complex and self.for_kernel
        self.probe: list[Value] = []
        self.terms: list[Value] = []
        self.reductions: list[str] = []
        self.row_values: list[Value] = []

    def parts(self, value: Any) -> list[Value]:
        return [value.re, value.im] if self.in_pairs else [value]

    def lazy_bits(self, value: Any, position: int) -> Any:
        _, conj, neg = self.operands[position]
        value = value.conjugate() if conj else value
        return -value if neg else value

    def read(self, position: int) -> Any:
        dtype, record = self.operands[position].dtype, self.tape.record
        value: Any = record("input", position, 0)
        if self.in_pairs and dtype is None:
            value = Pair(value, record("input", len(self.operands) + position - ALPHA, 0))
        elif self.in_pairs:
            value = Pair(value, record("input", position, 1) if "complex" in str(dtype) else record("const", 0.0))
        return self.lazy_bits(value, position)

    def scaled_matrix(self) -> Any:
        # Where beta is a number, a kernel skips loading the matrix at zero. See `Slot.scaled_by`.
        is_skipped = self.for_kernel and self.operands[BETA].dtype is None
        return (scaled_if_loaded if is_skipped else scaled)(self.read(BETA), self.read(A))

    def written(self, value: Any, position: int) -> list[Value]:
        parts = self.parts(self.lazy_bits(value, position))
        return [storable(part, str(self.operands[position].dtype)) for part in parts]

    def total(self, value: Any, factor: Any, into: list[Value]) -> Any:
        """Add a term to those that are combined along a row, and return what will come of it."""
        one = self.tape.record("const", 1.0)
        terms = [(part, one) for part in self.parts(value * factor)] if self.in_pairs else [(value, factor or one)]
        totals = [self.tape.record("total", len(into) // 2 + k) for k in range(len(terms))]
        into += itertools.chain(*terms)
        return Pair(*totals) if self.in_pairs else totals[0]

    def reduce(self, op: str, value: Any, factor: Any, position: int) -> None:
        self.reductions += ["sum" if op == "mean" else op] * len(self.parts(value))
        total = self.total(value, factor, self.terms)
        if op == "mean":
            total = apply("div", total, self.tape.record("input", len(self.operands), 0))
        self.row_values += self.written(total, position)

    def update(self, op: str, steps: Iterable[str]) -> Any:
        y = self.read(Y).conjugate() if op == "gerc" else self.read(Y)
        v = add_outer(self.scaled_matrix(), self.read(ALPHA), self.read(X), y)
        extras = iter(range(OUT + 1, len(self.operands)))
        for step in steps:
            if step.startswith("reduce_"):
                self.reduce(step.removeprefix("reduce_"), v, None, next(extras))
            else:
                v = STEPS[step](v, *(self.read(next(extras)) for _ in operands_of(step)))
            dtype = str(self.operands[OUT].dtype)
            # A GPU's conversion to float8 saturates by itself.
            if step == "quantize" and not (self.for_kernel and dtype.startswith("float8")):
                v = saturated(v, dtype)
        return v

    def step(self, positions: dict[str, int]) -> Any:
        state, x = self.scaled_matrix(), self.read(X)
        if "probe" in positions:
            x = x - self.total(state, self.read(positions["probe"]), self.probe)
        state = add_outer(state, self.read(ALPHA), x, self.read(Y))
        if "query" in positions:
            self.reduce("sum", state, self.read(positions["query"]), positions["out"])
        return state


@functools.lru_cache(maxsize=256)
def lower(recipe: str, operands: tuple[Stored, ...], natives: frozenset[str] = frozenset()) -> Program:
    """`natives` names what an array backend's table has. Without them the program is for a kernel."""
    lowering = _Lowering(operands, natives)
    op, *steps = recipe.split()
    if op == "step":
        value = lowering.step({role.name: position for position, role in enumerate(roles_of(recipe))})
    else:
        value = lowering.update(op, steps)
    formula = lowering.tape.formula
    main = formula([*lowering.written(value, OUT), *lowering.terms])
    return Program(formula(lowering.probe), main, tuple(lowering.reductions), formula(lowering.row_values))


def without_finish(program: Program) -> Program:
    """For a launch that sees part of each row, and stores its totals as they are."""
    count = len(program.reductions)
    totals = Formula(tuple(("total", k) for k in range(count)), tuple(range(count)))
    return Program(program.probe, program.main, program.reductions, totals)


def only_finish(program: Program, length_input: int) -> Program:
    """For the launch that follows it. Its first inputs are those partial totals, and it writes no matrix."""
    count = len(program.reductions)
    partials = tuple(("input", k, 0) for k in range(count))
    terms = Formula((*partials, ("const", 1.0)), tuple(n for k in range(count) for n in (k, count)))
    moved = tuple(("input", length_input, 0) if i[0] == "input" else i for i in program.finish.instructions)
    return Program(Formula((), ()), terms, program.reductions, Formula(moved, program.finish.results))
