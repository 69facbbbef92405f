"""The formulas that a backend evaluates for one call."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from geru._ir.tape import LEAVES, Formula

NOTHING = Formula((), ())


@dataclass(frozen=True, slots=True)
class Program:
    """All the arithmetic of a call. In a kernel, a complex value comes out as two results.

    A term is two results that are to be multiplied, so that a sum can take it in with one fused instruction.

    Attributes:
        probe: Terms to sum along each row before anything is written. `main` reads the sums as its totals.
        main: The value for `out`, if a matrix is written, and then one term for each of the `reductions`. In a call
            with factors, its totals are the parts of an element of their product.
        reductions: "sum", "max" or "min": how those terms combine along a row. For the last two, the second
            factor is 1.
        finish: From the combined terms, which are its totals, to the values for the row outputs, in their order.
            Its inputs are the same all along a row.
        norms: Terms to sum along a row before all else. They are the same in every row. `probe` and `main` read the
            sums as their norms.
        loop: In a call on a deferred matrix, what is done for each pending update. In a step or a scan it gives the new
            state. Otherwise its totals are carried from one update to the next, as `BufferSpec` says.
        append: In a step or a scan on a deferred matrix, a token's update: its `x`, its `y` and its decay. It has the
            totals and the norms that `main` has.
    """

    probe: Formula
    main: Formula
    reductions: tuple[str, ...]
    finish: Formula
    norms: Formula = NOTHING
    loop: Formula = NOTHING
    append: Formula = NOTHING

    @property
    def probe_reductions(self) -> tuple[str, ...]:
        """A "sum" for each term of `probe`."""
        return ("sum",) * (len(self.probe.results) // 2)

    @property
    def norm_reductions(self) -> tuple[str, ...]:
        """A "sum" for each term of `norms`."""
        return ("sum",) * (len(self.norms.results) // 2)

    @staticmethod
    def identity(reduction: str) -> float:
        """The total of no terms."""
        return {"sum": 0.0, "max": -math.inf, "min": math.inf}[reduction]


def formulas_of(program: Program) -> tuple[Formula, ...]:
    return program.norms, program.probe, program.main, program.finish, program.loop, program.append


def inputs_of(*formulas: Formula) -> tuple[int, ...]:
    """The positions of the operands that the formulas read."""
    return tuple(sorted({i[1] for formula in formulas for i in formula.instructions if i[0] == "input"}))


def primitives_of(program: Program) -> frozenset[str]:
    return frozenset(i[0] for formula in formulas_of(program) for i in formula.instructions if i[0] not in LEAVES)


def without_finish(program: Program) -> Program:
    """The program of a launch that sees part of each row, and stores its totals as they are."""
    count = len(program.reductions)
    totals = Formula(tuple(("total", k) for k in range(count)), tuple(range(count)))
    return replace(program, finish=totals)


def only_finish(program: Program, positions: Sequence[int]) -> Program:
    """The program of the launch after `without_finish`. Its operands are those at the positions, totals first."""
    count = len(program.reductions)
    partials = tuple(("input", k, 0) for k in range(count))
    terms = Formula((*partials, ("const", 1.0)), tuple(n for k in range(count) for n in (k, count)))
    finish = _with_leaves(program.finish, "input", lambda k, part: ("input", positions.index(k), part))
    return Program(NOTHING, terms, program.reductions, finish)


def passes_apart(program: Program, first_total: int) -> tuple[Program, Program, Program]:
    """A program for each of its passes, of which the first two store their totals as they are.

    The later ones read those as operands from that position on: the norms, and then the sums of the probe.
    """

    def reading_totals(formula: Formula) -> Formula:
        formula = _with_leaves(formula, "norm", lambda k: ("input", first_total + k, 0))
        return _with_leaves(formula, "total", lambda k: ("input", first_total + len(program.norm_reductions) + k, 0))

    return (
        without_finish(Program(NOTHING, program.norms, program.norm_reductions, NOTHING)),
        without_finish(Program(NOTHING, reading_totals(program.probe), program.probe_reductions, NOTHING)),
        Program(NOTHING, reading_totals(program.main), program.reductions, program.finish),
    )


def with_input_moved(program: Program, old: int, new: int) -> Program:
    """The program, reading the operand at the new position in place of that at the old."""

    def moved(formula: Formula) -> Formula:
        return _with_leaves(formula, "input", lambda k, part: ("input", new if k == old else k, part))

    return replace(program, probe=moved(program.probe), main=moved(program.main), loop=moved(program.loop))


def only_copy(parts: int) -> Program:
    """The program of a launch that stores its first operand as it is."""
    return Program(NOTHING, Formula(tuple(("input", 0, k) for k in range(parts)), tuple(range(parts))), (), NOTHING)


def only_product() -> Program:
    """The program of a launch that stores a real product as it is."""
    return Program(NOTHING, Formula((("total", 0),), (0,)), (), NOTHING)


def after_product(program: Program, product_input: int) -> Program:
    """The program of the launch after `only_product`, which reads the product as an operand."""
    return replace(program, main=_with_leaves(program.main, "total", lambda _: ("input", product_input, 0)))


def _with_leaves(formula: Formula, kind: str, change: Callable[..., tuple[Any, ...]]) -> Formula:
    """Each instruction of that kind becomes what `change` makes of its arguments."""
    return Formula(tuple(change(*i[1:]) if i[0] == kind else i for i in formula.instructions), formula.results)
