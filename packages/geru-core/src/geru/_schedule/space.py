"""How a call's operands lie in memory: the stride of each on each axis. Sizes are no part of it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from geru._base.positions import OUT, A
from geru._ops.problem import Operand, Problem
from geru._ops.recipe import lined_up, parse
from geru._schedule.variant import Slot

#: The widest load or store.
VECTOR_BYTES = 16
#: `divisor` is exact for numbers below this.
DIVIDEND_LIMIT = 1 << 30

#: The stride of each operand on one axis; 0 where it is broadcast or a number.
Axis = tuple[int, ...]


@functools.lru_cache(maxsize=4096)
def divisor(size: int) -> tuple[int, int, int]:
    """The size, a multiplier and a shift, for division by multiplication (Granlund and Montgomery, 1994)."""
    shift = (DIVIDEND_LIMIT - 1).bit_length() + (size - 1).bit_length()
    return size, -(-(1 << shift) // size), shift


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(size: int) -> int:
    """The least that is no smaller."""
    return 1 << max(size - 1, 0).bit_length()


def dense_like(strides: tuple[int, ...], shape: tuple[int, ...], dtype: str) -> Operand:
    """A new array whose axes lie in the same order in memory."""
    own, count = [0] * len(shape), 1
    for d in sorted(range(len(shape)), key=lambda d: abs(strides[d])):
        own[d], count = count * (shape[d] > 1), count * shape[d]
    return Operand(shape=shape, strides=tuple(own), dtype=dtype)


@dataclass(frozen=True)
class Space:
    axes: tuple[Axis, ...]
    #: Of these only the types, misalignments and emptiness count. None is a number.
    operands: tuple[Operand | None, ...]
    #: Where each operand's index 0 lies, in bytes from the first element of the caller's array.
    origins: tuple[int, ...]

    @classmethod
    def of(cls, problem: Problem, added_numbers: int) -> "Space":
        """With the caller's axes, in the caller's order."""
        rank, operands = len(problem.shape), problem.operands + (None,) * added_numbers
        parameters = parse(problem.recipe).parameters
        strides = [lined_up(parameters[k], o.strides, rank, 0) if o else (0,) * rank for k, o in enumerate(operands)]
        return cls(tuple(zip(*strides, strict=True)), operands, (0,) * len(operands))

    def with_axes(self, axes: Sequence[Axis]) -> "Space":
        return replace(self, axes=tuple(axes))

    def with_array(self, k: int, operand: Operand) -> "Space":
        """With another operand at that position, which has all the axes."""
        axes = tuple((*axis[:k], own, *axis[k + 1 :]) for axis, own in zip(self.axes, operand.strides, strict=True))
        return replace(self, axes=axes, operands=(*self.operands[:k], operand, *self.operands[k + 1 :]))

    def moved(self, origins: Sequence[int], axis: int, steps: int) -> tuple[int, ...]:
        """Those origins, so many steps further along an axis."""
        each = zip(origins, self.axes[axis], self.itemsizes, strict=True)
        return tuple(origin + steps * stride * itemsize for origin, stride, itemsize in each)

    @functools.cached_property
    def strides(self) -> tuple[tuple[int, ...], ...]:
        """By operand, and then by axis."""
        return tuple(zip(*self.axes, strict=True))

    @functools.cached_property
    def itemsizes(self) -> tuple[int, ...]:
        return tuple(operand.itemsize if operand else 0 for operand in self.operands)

    @property
    def itemsize(self) -> int:
        """That of the matrix."""
        return self.itemsizes[A]

    @property
    def width(self) -> int:
        """How many elements of the matrix fill one vector."""
        return VECTOR_BYTES // self.itemsize

    def _phase(self, k: int) -> float:
        """How many elements index 0 lies past a 16-byte boundary. Host arrays can make that a fraction."""
        operand = self.operands[k]
        return (operand.misalignment + self.origins[k]) % VECTOR_BYTES / operand.itemsize if operand else 0

    def alignment(self, k: int, vector: int, ragged: bool = False) -> int:
        """`Slot.alignment`, for vectors that start at column 0, or if ragged at the boundaries of the matrix."""
        columns, *others = self.axes
        if columns[k] != 1 or self._phase(k) % 1:
            return 0
        count = min(vector, VECTOR_BYTES // self.itemsizes[k])
        leads = (self._phase(k) - self._phase(A) * ragged, *(axis[k] - axis[A] * ragged for axis in others))
        return 0 if any(lead % count for lead in leads) else count * self.itemsizes[k]

    def tiled_slots(self, vector: int, packed: bool, ragged: bool) -> list[Slot]:
        """For vectors that run along axis 0, and turns along axis 1."""

        def described(k: int, operand: Operand) -> Slot:
            # An operand is masked along the axes on which it varies. The matrix and an empty array always must be.
            masked = k in (A, OUT) or 0 in operand.shape
            axes = tuple(d for d, axis in enumerate(self.axes) if d > 1 or masked or axis[k])
            alignment = self.alignment(k, vector, ragged) if packed and vector > 1 else 0
            return Slot(operand.dtype, axes, 0 in axes, 1 in axes, alignment)

        return [described(k, operand) if operand else Slot() for k, operand in enumerate(self.operands)]
