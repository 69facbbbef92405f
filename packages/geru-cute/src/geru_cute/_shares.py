"""A thread's share of each array in a window. `_warp.py` says which values tensor cores expect it to have.

Any rows may stand for their rows, and any columns for their columns. These are chosen to make accesses wide.
"""

from collections.abc import Callable
from typing import Any

from cutlass import Boolean, Int32, Int64, cute

from geru.toolkit import Slot, Variant
from geru_cute._memory import Coord, Patch

#: The elements in a vector of a 16-bit array.
VECTOR = 8


class Share(Patch):
    """`locate(element, turn)` gives a value's coordinates on the first two axes, its token, and whether it exists."""

    def __init__(self, v: Variant, tensors: list[Any], shape: Coord, locate: Callable[..., tuple[Any, ...]]) -> None:
        super().__init__(v, tensors)
        (self.elements, self.turns), self._locate = shape, locate

    def pointer(self, k: int, coord: Coord) -> cute.Pointer:
        return cute.domain_offset(tuple(map(Int64, self._locate(*coord)[:3])), self.arguments[k]).iterator

    def has(self, operand: Slot, coord: Coord) -> Boolean:
        return self._locate(*coord)[3]


class Shares:
    """A thread has two rows, called halves, and a quarter of their columns."""

    def __init__(self, v: Variant, tensors: list[Any], bounds: Any, band_number: Int64) -> None:
        assert v.window
        self.v, self.window, self._tensors, self._pool_stride = v, v.window, tensors, Int64(bounds[4])
        self.thread = cute.arch.thread_idx()[0]
        self.warp, self.lane = self.thread >> 5, self.thread & 31
        self.g, self.c = self.lane >> 2, self.lane & 3
        #: How many of its columns are neighbours.
        self.run = 4 if v.reduced else v.vector
        first = band_number * v.window.height + Int64(16 * self.warp)
        self._rows = [first + Int64(2 * self.g + half if v.reduced else self.g + 8 * half) for half in range(2)]
        self._has_row = [Boolean(True) if v.even else row < Int64(bounds[1 - v.reduced]) for row in self._rows]
        self._columns = Int32(bounds[v.reduced])

    def _has_column(self, column: Int32) -> Boolean:
        return Boolean(True) if self.v.even else column < self._columns

    def _at(self, row: Any, column: Any) -> tuple[Any, Any]:
        return (row, column) if self.v.reduced else (column, row)

    def in_state(self, element: int, turn: int) -> tuple[int, int]:
        """The half of a value of `state`, and the number of its column among the thread's own."""
        return (element, turn) if self.v.reduced else (turn % 2, turn // 2 * self.run + element)

    def state(self, position: int, slot: Int64) -> Share:
        def locate(element: int, turn: int) -> tuple[Any, ...]:
            half, own = self.in_state(element, turn)
            start, later = self.c * self.run, own // self.run * 4 * self.run + own % self.run
            inside = self._has_row[half] & self._has_column(start + later)
            return *self._at(self._rows[half], Int64(start) + later), 0, inside

        tensors, pool = list(self._tensors), self._tensors[position]
        tensors[position] = cute.make_tensor(pool.iterator + slot * self._pool_stride, pool.layout)
        return Share(self.v, tensors, (self.v.vector, self.v.unroll), locate)

    def token(self, turn: int) -> Int32:
        """The number in the window of one of the tokens for which the thread has cells."""
        return turn // 2 * 8 + 2 * self.c + turn % 2

    def cells(self, first: Int32, count: Int32) -> Share:
        """A value for each half and each of its tokens."""

        def locate(half: int, turn: int) -> tuple[Any, ...]:
            token = self.token(turn)
            return *self._at(self._rows[half], 0), first + token, self._has_row[half] & (token < count)

        return Share(self.v, self._tensors, (2, self.window.length // 4), locate)

    def gates(self, first: Int32, count: Int32) -> Share:
        """One value for each token. A lane has the token of its own number."""
        return Share(self.v, self._tensors, (1, 1), lambda *_: (0, 0, first + self.lane, self.lane < count))

    def staged(self, turn: int) -> tuple[Int32, Int32]:
        """The token and the number along it of a vector that this thread takes to shared memory."""
        number, in_a_row = self.thread + turn * self.v.threads, self.window.width // VECTOR
        return number >> (in_a_row.bit_length() - 1), number & (in_a_row - 1)

    def vectors(self, first: Int32, count: Int32) -> Share:
        def locate(element: int, turn: int) -> tuple[Any, ...]:
            token, along = self.staged(turn)
            inside = (token < count) & self._has_column(along * VECTOR)
            return Int64(along * VECTOR) + element, 0, first + token, inside

        turns = -(-self.window.length * self.window.width // (VECTOR * self.v.threads))
        return Share(self.v, self._tensors, (VECTOR, turns), locate)
