"""Complex arithmetic on pairs of real values, for kernel languages that have no complex type."""

from dataclasses import dataclass

from geru._ir.tape import Tape, Value, apply


@dataclass(frozen=True, slots=True, eq=False)
class Pair:
    """Stands in for a `Value`."""

    re: Value
    im: Value

    @property
    def tape(self) -> Tape:
        return self.re.tape

    def __add__(self, other: "Pair") -> "Pair":
        return Pair(self.re + other.re, self.im + other.im)

    def __sub__(self, other: "Pair") -> "Pair":
        return Pair(self.re - other.re, self.im - other.im)

    def __mul__(self, other: "Pair") -> "Pair":
        re = apply("fma", self.re, other.re, -(self.im * other.im))
        return Pair(re, apply("fma", self.re, other.im, self.im * other.re))

    def __neg__(self) -> "Pair":
        return Pair(-self.re, -self.im)

    def equals(self, real: float) -> Value:
        return apply("and", self.re.equals(real), self.im.equals(0))

    def conjugate(self) -> "Pair":
        return Pair(self.re, -self.im)

    def unless(self, condition: Value, other: "Pair | float") -> "Pair":
        re, im = (other.re, other.im) if isinstance(other, Pair) else (other, 0.0)
        return Pair(self.re.unless(condition, re), self.im.unless(condition, im))
