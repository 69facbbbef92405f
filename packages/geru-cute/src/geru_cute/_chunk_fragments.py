"""Which elements of each array a thread of the chunk kernel holds. `_warp.py` says what tensor cores expect of that.

A product does not depend on the order of its rows or its columns, so these are ordered to make accesses wide.
"""

from collections.abc import Callable, Mapping
from typing import Any

from cutlass import Boolean, Int32, Int64, cute

from geru.toolkit import ChunkSpec, TensorSpec
from geru_cute._blocks import Group
from geru_cute._fragment import Gather

#: The elements in a vector of a 16-bit array.
VECTOR = 8


class Partition:
    """Makes a thread's fragments. A lane's number is `4g + c`.

    Of the state, a lane has a few neighbouring rows, which `g` picks, and a quarter of their columns, which `c` picks.
    Of the tokens' values and outputs, it has token `g`, and the rows that the lanes `2c` and `2c + 1` along `g` have.
    """

    def __init__(self, spec: ChunkSpec, tensors: list[Any], group: Group) -> None:
        self.spec, self.tensors, self.group = spec, tensors, group
        self.thread = cute.arch.thread_idx()[0]
        self.lane = self.thread & 31
        self.g, self.c = self.lane >> 2, self.lane & 3
        #: How many rows of the state the thread has. Its columns come in `runs`, of so many neighbours.
        self.rows, self.run_length = spec.rows_per_thread, 4 if spec.reduced_axis else spec.tile.vector
        self.runs = range(spec.head_dim // (4 * self.run_length))
        self._first_row = Int32(group.row_tile) * spec.rows + (self.thread >> 5) * 8 * self.rows

    def with_tensors(self, tensors: Mapping[int, cute.Tensor]) -> "Partition":
        return Partition(self.spec, [tensors.get(k, own) for k, own in enumerate(self.tensors)], self.group)

    def _has_row(self, row: Int32) -> Boolean:
        return Boolean(True) if self.spec.even else row < Int32(self.group.size[0])

    def _has_column(self, column: Int32) -> Boolean:
        return Boolean(True) if self.spec.even else column < Int32(self.group.size[1])

    def state(self, position: int, slot: Int64, run: int) -> Gather:
        """One run of the thread's part of the state, in that slot of the pool at that position."""
        row, column = self._first_row + self.g * self.rows, self.c * self.run_length

        def locate(operand: TensorSpec, element: int, vector: int) -> tuple[Any, Boolean]:
            i, j = self.in_state(element, vector)
            j += 4 * self.run_length * run
            return (Int64(row) + i, Int64(column) + j, 0), self._has_row(row + i) & self._has_column(column + j)

        tensors = self.with_tensors({position: self.group.at_slot(self.tensors[position], slot)}).tensors
        return Gather(self.spec, tensors, self.in_state(self.rows, self.run_length), locate)

    def in_state(self, first: int, second: int) -> tuple[int, int]:
        """Turns a row and a column of a run into a coordinate of its registers, whose first mode runs along memory."""
        return (first, second) if self.spec.reduced_axis else (second, first)

    def along_vector(self, element: Int64) -> tuple[Any, Any]:
        """The coordinates of an element of a vector. Core puts its stride on the finest axis of the state."""
        return (element, 0) if self.spec.reduced_axis else (0, element)

    def _vectors(self, shape: tuple[int, int], locate: Callable[[int], Any], exists: Callable[[Int32], Any]) -> Gather:
        """`locate(n)` gives where vector `n` starts, its token or update, and whether that exists."""

        def place(operand: TensorSpec, element: int, n: int) -> tuple[Any, Boolean]:
            start, token, inside = locate(n)
            coordinates = *self.along_vector(Int64(start) + element), Int64(token)
            return coordinates, Boolean(inside) & (exists(start + element) if operand.per_element else True)

        return Gather(self.spec, self.tensors, shape, place)

    def values(self, first: Any, count: Any) -> Gather:
        """Of a vector with an element for each row, or of a gate. There are `count` tokens from the `first`."""
        row = self._first_row + 2 * self.c * self.rows
        return self._vectors((2 * self.rows, 1), lambda _: (row, first + self.g, self.g < count), self._has_row)

    def update(self, j: int) -> Int32:
        """The number of the thread's pending update `j`. It has two neighbours among each eight."""
        return j // 2 * 8 + 2 * self.c + j % 2

    def pending_xs(self, j: int, count: Int32) -> Gather:
        """For the thread's rows of the state."""
        row, update = self._first_row + self.g * self.rows, self.update(j)
        return self._vectors((self.rows, 1), lambda _: (row, update, update < count), self._has_row)

    def pending_decays(self, count: Int32) -> Gather:
        """A lane has the one of its own number."""
        return self._vectors((1, 1), lambda _: (Int32(0), self.lane, self.lane < count), self._has_row)

    def vector_position(self, vector: int) -> tuple[Int32, Int32]:
        """For one of the thread's `shared_out` vectors: its token, and its number among that token's vectors."""
        number, per_token = self.thread + vector * self.spec.threads, self.spec.head_dim // VECTOR
        return number >> (per_token.bit_length() - 1), number & (per_token - 1)

    def shared_out(self, first: Any, count: Any, most: int) -> Gather:
        """Of a vector with an element for each column. The block's threads share out those of up to `most` tokens."""

        def locate(vector: int) -> tuple[Any, ...]:
            token, number = self.vector_position(vector)
            return number * VECTOR, first + token, token < count

        per_thread = -(-most * self.spec.head_dim // (VECTOR * self.spec.threads))
        return self._vectors((VECTOR, per_thread), locate, lambda column: self._has_column(column & -VECTOR))

    def column(self, n: int) -> Int32:
        return self.thread + n * self.spec.threads

    def columns(self, token: Any, exists: Any) -> Gather:
        """Likewise for one token or update, of which the threads share out single elements."""
        shape = 1, -(-self.spec.head_dim // self.spec.threads)

        def has_column(column: Int32) -> Boolean:
            return column < Int32(self.group.size[1])

        return self._vectors(shape, lambda n: (self.column(n), token, exists), has_column)
