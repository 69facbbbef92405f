"""An estimate of the registers that a thread needs for its operands, if it holds a patch of whole lines."""

from typing import NamedTuple

from geru._math.program import formulas_of, inputs_of
from geru._schedule.space import Space, ceil_div
from geru._schedule.work import Work


class Holdings(NamedTuple):
    #: The registers of one value.
    words: int
    #: How many operands vary on both axes, only along the lines, and only from line to line.
    full: int
    along: int
    by_line: int
    #: How many totals a line has.
    sums: int

    @classmethod
    def of(cls, space: Space, reduced: int, work: Work) -> "Holdings":
        program, words = work.program, ceil_div(space.itemsize, 4)
        along, across = space.axes[reduced], space.axes[1 - reduced]
        varies = [(bool(along[k]), bool(across[k])) for k in inputs_of(*formulas_of(program))]
        terms = len(program.probe_reductions) + len(program.reductions)
        sums = ceil_div(terms, 2) if space.operands[0] and space.operands[0].is_complex else terms
        return cls(
            words, max(1, varies.count((True, True))), varies.count((True, False)), varies.count((False, True)), sums
        )

    def registers(self, length: int, lines: int) -> int:
        """For so many lines, and so many elements of each."""
        return self.words * (self.along * length + (self.full * length + self.by_line + self.sums) * lines)

    def lines_within(self, registers: int, length: int) -> int:
        """How many lines of that length fit."""
        shared = self.registers(length, 0)
        return (registers - shared) // (self.registers(length, 1) - shared)
