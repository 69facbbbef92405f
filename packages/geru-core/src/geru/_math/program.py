"""The formulas that a backend evaluates for one call."""

import math
from dataclasses import dataclass

from geru._math.tape import LEAVES, Formula


@dataclass(frozen=True, slots=True)
class Program:
    """All the arithmetic of a call. In a kernel, a complex value comes out as two results.

    A term is two results that are to be multiplied, so that a sum can take it in with one fused instruction.

    Attributes:
        probe: Terms to sum along each row before anything is written. `main` reads the sums as its totals.
        main: The value for `out`, and then one term for each of the `reductions`.
        reductions: "sum", "max" or "min": how those terms combine along a row. For the last two, the second
            factor is 1.
        finish: From the combined terms, which are its totals, to the values for the row outputs, in their order.
    """

    probe: Formula
    main: Formula
    reductions: tuple[str, ...]
    finish: Formula

    @property
    def probe_reductions(self) -> tuple[str, ...]:
        """A "sum" for each term of `probe`."""
        return ("sum",) * (len(self.probe.results) // 2)

    @staticmethod
    def identity(reduction: str) -> float:
        """The total of no terms."""
        return {"sum": 0.0, "max": -math.inf, "min": math.inf}[reduction]


def primitives_of(program: Program) -> frozenset[str]:
    formulas = program.probe, program.main, program.finish
    return frozenset(name for formula in formulas for name, *_ in formula.instructions if name not in LEAVES)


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
