"""What an operation writes its formula with: operands in, and a `Program` out."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from geru._base.positions import ALPHA, BETA, OUT, A, X, Y
from geru._base.types import arithmetic_of
from geru._ir.functions import scaled, scaled_if_loaded, storable
from geru._ir.pair import Pair
from geru._ir.program import Program
from geru._ir.tape import Formula, Tape, Value, apply

#: A `Value`; or in a kernel's complex arithmetic, a `Pair`. They have the same operators.
Number = Any


#: Stands for any k above 1, as all of those have the same program.
SEVERAL = 2


class Stored(NamedTuple):
    """How an operand's values are held. The type of a number is None."""

    dtype: str | None
    conj: bool = False
    neg: bool = False
    #: Whether it has an axis of its own along a row. If not, it is one value that is broadcast.
    has_columns: bool = False
    #: For a factor, its k: 0, 1 or `SEVERAL`.
    depth: int = 1


def imaginary_parts(is_number: Sequence[bool]) -> list[int]:
    """The positions of the operands whose imaginary parts follow the last operand, in a kernel's complex arithmetic."""
    return [ALPHA, BETA, *(k for k in range(OUT + 1, len(is_number)) if is_number[k])]


class Lowering:
    """Inputs are numbered as the operands are. Those past the last operand are numbers that core adds.

    They are the `imaginary_parts` if the arithmetic is in pairs, or else the row length.
    """

    def __init__(self, operands: tuple[Stored, ...], natives: frozenset[str], numbers_in_memory: bool = False) -> None:
        """`natives` names what an array backend's table has. Without them the program is for a kernel.

        With `numbers_in_memory`, that kernel reads a number just as it would an array of the arithmetic type.
        """
        self.operands, self._numbers_in_memory = operands, numbers_in_memory
        self.tape = Tape(arithmetic_of(str(operands[A].dtype)), natives)
        self.for_kernel = not natives
        self.in_pairs = self.tape.is_complex and self.for_kernel
        #: The values of the lazy arguments, by position. Operations read them as they would an array.
        self.lazy_values: dict[int, Value] = {}
        #: By the number of each value whose squares are summed, that value.
        self._normed: dict[int, Value] = {}
        self._probe_terms: list[Value] = []
        self._terms: list[Value] = []
        self._reductions: list[str] = []
        self._row_values: list[Value] = []

    def read(self, position: int) -> Number:
        """An element of the argument at that position."""
        return self.lazy_values.get(position) or self.read_operand(position)

    def read_operand(self, position: int) -> Number:
        """An element of the array or number there, which for a lazy argument is just one of its leaves."""
        dtype, record = self.operands[position].dtype, self.tape.record
        value: Number = record("input", position, 0)
        if self.in_pairs and dtype is None and self._numbers_in_memory:
            value = Pair(value, record("input", position, 1))
        elif self.in_pairs and dtype is None:
            added = imaginary_parts([operand.dtype is None for operand in self.operands])
            value = Pair(value, record("input", len(self.operands) + added.index(position), 0))
        elif self.in_pairs:
            value = Pair(value, record("input", position, 1) if "complex" in str(dtype) else record("const", 0.0))
        return self._lazy_bits(value, position)

    def scaled_matrix(self, is_carried: bool = False) -> Number:
        """`beta * A`. Where beta is a number, a kernel skips loading the matrix at zero: see `Slot.scaled_by`.

        It cannot skip one that `is_carried` from token to token.
        """
        is_number = self.operands[BETA].dtype is None and BETA not in self.lazy_values
        is_skipped = is_number and not is_carried and self.for_kernel and not self._numbers_in_memory
        return (scaled_if_loaded if is_skipped else scaled)(self.read(BETA), self.read(A))

    def constant(self, real: float) -> Number:
        value = self.tape.record("const", real)
        return Pair(value, self.tape.record("const", 0.0)) if self.in_pairs else value

    def carried(self) -> Number:
        """The value that a `loop` carries from one update to the next."""
        parts = [self.tape.record("total", k) for k in range(1 + self.in_pairs)]
        return Pair(*parts) if self.in_pairs else parts[0]

    def product(self) -> Number:
        """An element of the product of the factors. Whatever multiplies them also conjugates them, where it must."""
        value = self.carried()  # it comes in the same totals
        return -value if self.operands[X].neg != self.operands[Y].neg else value

    def sum_of_squares(self, value: Value) -> Value:
        """The sum of squares along a row, of a value that is the same in every row. All such sums share one pass."""
        self._normed.setdefault(value.number, value)
        return self.tape.record("norm", list(self._normed).index(value.number))

    def row_sum(self, value: Number, factor: Number) -> Number:
        """The sum of the products along the row, for the new matrix to use. It costs a pass of its own."""
        return self._total(value, factor, self._probe_terms)

    def reduce(self, how: str, value: Number, factor: Number | None) -> Number:
        """The "sum", "mean", "max" or "min" along the row of the new matrix, for `write_row` to use."""
        self._reductions += ["sum" if how == "mean" else how] * len(self.parts(value))
        total = self._total(value, factor, self._terms)
        return apply("div", total, self.tape.record("input", len(self.operands), 0)) if how == "mean" else total

    def write_row(self, position: int, value: Number) -> None:
        """Give the output at that position its value for each row. Outputs are written in their order."""
        self._row_values += self._written(value, position)

    def program(self, new_matrix: Number | None) -> Program:
        """All that has been recorded. A `new_matrix` of None means that no matrix is written."""
        formula = self.tape.formula
        main = formula([*([] if new_matrix is None else self._written(new_matrix, OUT)), *self._terms])
        norms = formula(factor for value in self._normed.values() for factor in (value, value))
        return Program(formula(self._probe_terms), main, tuple(self._reductions), formula(self._row_values), norms)

    def written(self, values: Mapping[int, Number]) -> Formula:
        """The formula for what is stored to the operands at those positions."""
        return self.tape.formula(part for position, value in values.items() for part in self._written(value, position))

    def parts(self, value: Number) -> list[Value]:
        return [value.re, value.im] if self.in_pairs else [value]

    def _lazy_bits(self, value: Number, position: int) -> Number:
        stored = self.operands[position]
        value = value.conjugate() if stored.conj else value
        return -value if stored.neg else value

    def _written(self, value: Number, position: int) -> list[Value]:
        parts = self.parts(self._lazy_bits(value, position))
        return [storable(part, str(self.operands[position].dtype)) for part in parts]

    def _total(self, value: Number, factor: Number | None, into: list[Value]) -> Number:
        """Add a term to those that are combined along a row, and return what will come of it."""
        one = self.tape.record("const", 1.0)
        terms = [(part, one) for part in self.parts(value * factor)] if self.in_pairs else [(value, factor or one)]
        totals = [self.tape.record("total", len(into) // 2 + k) for k in range(len(terms))]
        into += itertools.chain(*terms)
        return Pair(*totals) if self.in_pairs else totals[0]
