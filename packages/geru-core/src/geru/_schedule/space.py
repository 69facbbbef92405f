"""A call as a box of indices, with each operand's stride on each axis."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from geru._ops.problem import Operand, Problem
from geru._ops.recipe import OUT, A, lined_up
from geru._schedule.variant import Slot

VECTOR_BYTES = 16
WARP = 32
#: No operand of a piece reaches this many elements, so kernels index with 32 bits, complex parts included.
REACH_LIMIT = 1 << 30


def divisor(size: int) -> tuple[int, int, int]:
    """Division by multiplication (Granlund and Montgomery, 1994), exact for numbers below REACH_LIMIT."""
    shift = (REACH_LIMIT - 1).bit_length() + (size - 1).bit_length()
    return size, -(-(1 << shift) // size), shift


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Axis(NamedTuple):
    size: int
    #: One for each operand; 0 where it is broadcast or a number.
    strides: tuple[int, ...]


@dataclass(frozen=True, slots=True)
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
        strides = [
            lined_up(problem.roles[k], operand.strides, rank, 0) if operand else (0,) * rank
            for k, operand in enumerate(operands)
        ]
        return cls(tuple(map(Axis, problem.shape, zip(*strides, strict=True))), operands, (0,) * len(operands))

    @property
    def strides(self) -> tuple[tuple[int, ...], ...]:
        """By operand, then by axis."""
        return tuple(zip(*(axis.strides for axis in self.axes), strict=True))

    @property
    def itemsize(self) -> int:
        return self._itemsize(A)

    @property
    def width(self) -> int:
        """How many elements of the matrix fill one access."""
        return VECTOR_BYTES // self.itemsize

    def _itemsize(self, k: int) -> int:
        return operand.itemsize if (operand := self.operands[k]) else 0

    def _phase(self, k: int) -> float:
        """How many elements index 0 lies past a 16-byte boundary. Host arrays can make that a fraction."""
        operand = self.operands[k]
        return (operand.misalignment + self.origins[k]) % VECTOR_BYTES / operand.itemsize if operand else 0

    def alignment(self, k: int, vector: int, ragged: bool = False) -> int:
        """`Slot.alignment`, for vectors that start at column 0, or if ragged at the boundaries of the matrix."""
        columns, *others = self.axes
        if columns.strides[k] != 1 or self._phase(k) % 1:
            return 0
        count = min(vector, VECTOR_BYTES // self._itemsize(k))
        leads = (
            self._phase(k) - self._phase(A) * ragged,
            *(axis.strides[k] - axis.strides[A] * ragged for axis in others),
        )
        return 0 if any(lead % count for lead in leads) else count * self._itemsize(k)

    def tiled_slots(self, vector: int, packed: bool, ragged: bool) -> list[Slot]:
        """For lanes that run along axis 0 and turns along axis 1."""

        def slot(k: int, operand: Operand) -> Slot:
            # A slot that varies is masked, as the matrix and an empty array always must be.
            masked = k in (A, OUT) or 0 in operand.shape
            axes = tuple(d for d, axis in enumerate(self.axes) if d > 1 or masked or axis.strides[k])
            alignment = self.alignment(k, vector, ragged) if packed and vector > 1 else 0
            return Slot(operand.dtype, axes, 0 in axes, 1 in axes, alignment)

        return [slot(k, operand) if operand else Slot() for k, operand in enumerate(self.operands)]

    def with_axes(self, axes: Sequence[Axis]) -> "Space":
        return replace(self, axes=tuple(axes))

    def _moved(self, axis: Axis, steps: int) -> "Space":
        moves = (steps * stride * self._itemsize(k) for k, stride in enumerate(axis.strides))
        return replace(self, origins=tuple(map(sum, zip(self.origins, moves, strict=True))))

    def _normalised(self) -> "Space":
        """Axes finest first, all running forwards through `out`, merged where they can be, and at least two.

        Row-major, column-major, reversed and permuted arrays all come out alike.
        """
        space = self
        merged: list[Axis] = []
        for axis in sorted((axis for axis in self.axes if axis.size > 1), key=lambda axis: abs(axis.strides[OUT])):
            if axis.strides[OUT] < 0:
                space = space._moved(axis, axis.size - 1)
                axis = Axis(axis.size, tuple(-stride for stride in axis.strides))
            if merged and axis.strides == tuple(merged[-1].size * stride for stride in merged[-1].strides):
                merged[-1] = Axis(merged[-1].size * axis.size, merged[-1].strides)
            else:
                merged.append(axis)
        return space.with_axes(merged + [Axis(1, (0,) * len(self.operands))] * (2 - len(merged)))

    def pieces(self) -> Iterator["Space"]:
        """Normalised parts, one launch each: none if this is empty, and several only beyond `REACH_LIMIT`."""
        axes = self.axes
        if any(axis.size == 0 for axis in axes):
            return
        reaches = [[(size - 1) * abs(stride) for stride in strides] for size, strides in axes]
        if max(map(sum, zip(*reaches, strict=True))) < REACH_LIMIT:
            yield self._normalised()
            return
        k = max(range(len(axes)), key=lambda k: max(reaches[k]))
        size, strides = axes[k]
        half = size // 32 * 16 or size // 2  # a multiple of 16 leaves both halves as aligned as the whole
        for start, length in ((0, half), (half, size - half)):
            yield from (
                self._moved(axes[k], start).with_axes([*axes[:k], Axis(length, strides), *axes[k + 1 :]]).pieces()
            )
