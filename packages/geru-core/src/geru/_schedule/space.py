"""How a call's operands lie in memory: the stride of each on each axis. Sizes are no part of it."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from geru._base.positions import OUT, A
from geru._ops.problem import Operand, Problem
from geru._ops.recipe import lined_up, parse
from geru._schedule.variant import Slot

#: The widest load or store.
VECTOR_BYTES = 16
#: A smaller call takes about as long as a launch or two. It is worth neither an extra one, nor a kernel of its own.
LARGE_BYTES = 8 << 20
#: `divisor` is exact for numbers below this.
DIVIDEND_LIMIT = 1 << 30

#: The stride of each operand on one axis; 0 where it is broadcast or a number.
Axis = tuple[int, ...]
T = TypeVar("T")


@functools.lru_cache(maxsize=4096)
def divisor(size: int) -> tuple[int, int, int]:
    """The size, a multiplier and a shift, for division by multiplication (Granlund and Montgomery, 1994)."""
    shift = (DIVIDEND_LIMIT - 1).bit_length() + (size - 1).bit_length()
    return size, -(-(1 << shift) // size), shift


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(size: int) -> int:
    """The least power of two that is no smaller than `size`."""
    return 1 << max(size - 1, 0).bit_length()


def aligned_half(size: int) -> int:
    """Where to cut an axis in two. A multiple of 16, if it can be, leaves both halves as aligned as the whole."""
    return size // 32 * 16 or size // 2


def dense_like(strides: tuple[int, ...], shape: tuple[int, ...], dtype: str) -> Operand:
    """A new array whose axes lie in the same order in memory."""
    own, count = [0] * len(shape), 1
    for d in sorted(range(len(shape)), key=lambda d: abs(strides[d])):
        own[d], count = count * (shape[d] > 1), count * shape[d]
    return Operand(shape=shape, strides=tuple(own), dtype=dtype)


def strides_of_a_run(sizes: Sequence[int]) -> tuple[int, ...]:
    """The strides with which an element's number is its offset. The first axis is the finest."""
    strides, count = [], 1
    for size in sizes:
        strides.append(count if size > 1 else 0)
        count *= size
    return tuple(strides)


def bytes_of(operand: Operand) -> int:
    """The bytes of a dense array, rounded up so that what follows it in a workspace is aligned."""
    return ceil_div(max(1, math.prod(operand.shape)) * operand.itemsize, VECTOR_BYTES) * VECTOR_BYTES


@dataclass(frozen=True)
class Space:
    axes: tuple[Axis, ...]
    #: Only their types, their misalignments and whether they are empty are read. None stands for a number.
    operands: tuple[Operand | None, ...]
    #: Where each operand's index 0 lies, in bytes from the first element of the caller's array.
    origins: tuple[int, ...]
    #: The positions of the matrices that are read and written.
    matrices: tuple[int, ...] = (A, OUT)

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
        """With another operand, which has all the axes, at that position. That may be the one after the last."""

        def put(values: tuple[T, ...], value: T) -> tuple[T, ...]:
            return (*values[:k], value, *values[k + 1 :])

        axes = tuple(map(put, self.axes, operand.strides))
        return replace(self, axes=axes, operands=put(self.operands, operand), origins=put(self.origins, 0))

    def only(self, positions: Sequence[int]) -> "Space":
        """With just those operands. The first stands for the matrix, and none is written."""

        def picked(values: tuple[T, ...]) -> tuple[T, ...]:
            return tuple(values[k] for k in positions)

        return Space(tuple(map(picked, self.axes)), picked(self.operands), picked(self.origins), matrices=(A,))

    def moved(self, origins: Sequence[int], axis: int, steps: int) -> tuple[int, ...]:
        """The origins, moved by `steps` elements along an axis."""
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
        """The bytes in an element of the matrix."""
        return self.itemsizes[A]

    @property
    def width(self) -> int:
        """How many elements of the matrix fill one vector."""
        return VECTOR_BYTES // self.itemsize

    def full_size(self, positions: Sequence[int]) -> list[int]:
        """Those of the operands that vary along both of the first two axes."""
        columns, rows = self.axes[:2]
        return [k for k in positions if columns[k] and rows[k]]

    def is_large(self, sizes: Sequence[int]) -> bool:
        return math.prod(sizes) * self.itemsize >= LARGE_BYTES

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

    def widest_vector(self, positions: Sequence[int]) -> int:
        """How many elements of each of those operands can move together, from column 0 of any row on."""
        vector = self.width
        while vector > 1 and not all(self.alignment(k, vector) for k in positions):
            vector //= 2
        return vector

    def tiled_slots(self, vector: int, packed: bool, ragged: bool) -> list[Slot]:
        """For vectors that run along axis 0, and turns along axis 1."""

        def described(k: int, operand: Operand) -> Slot:
            # An operand is masked along the axes on which it varies. The matrix and an empty array always must be.
            masked = k in self.matrices or 0 in operand.shape
            axes = tuple(d for d, axis in enumerate(self.axes) if d > 1 or masked or axis[k])
            alignment = self.alignment(k, vector, ragged) if packed and vector > 1 else 0
            return Slot(operand.dtype, axes, 0 in axes, 1 in axes, alignment, has_unit_stride=self.axes[0][k] == 1)

        return [described(k, operand) if operand else Slot() for k, operand in enumerate(self.operands)]
