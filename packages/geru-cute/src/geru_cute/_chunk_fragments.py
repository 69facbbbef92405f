"""Which elements of each array a thread of the chunk kernel holds. `_warp.py` says what tensor cores expect of that.

A product does not depend on the order of its rows or its columns, so these are ordered to make accesses wide.
"""

from collections.abc import Callable
from typing import Any

from cutlass import Boolean, Int32, Int64, cute

from geru.toolkit import ChunkSpec, TensorSpec
from geru_cute._blocks import Group
from geru_cute._fragment import Gather

#: The elements in a vector of a 16-bit array.
VECTOR = 8


class Partition:
    """Makes a thread's fragments.

    A warp has 16 rows of the state. A thread has one row in each `half` of the MMA's tile, and a quarter of the columns
    of those two. It also has a quarter of the chunk's tokens, which `j` numbers.
    """

    def __init__(self, spec: ChunkSpec, tensors: list[Any], group: Group) -> None:
        self.spec, self._tensors, self._group, axis = spec, tensors, group, spec.reduced_axis
        self.thread = cute.arch.thread_idx()[0]
        self.warp, self.lane = self.thread >> 5, self.thread & 31
        #: The lane is `4g + c`.
        self.g, self.c = self.lane >> 2, self.lane & 3
        #: The thread's columns come in runs of this many neighbours.
        self.run_length = 4 if axis else spec.tile.vector
        first = group.row_tile * spec.rows + Int64(16 * self.warp)
        self._rows = [first + Int64(2 * self.g + half if axis else self.g + 8 * half) for half in range(2)]
        self._has_row = [Boolean(True) if spec.even else row < group.size[0] for row in self._rows]
        self._columns = Int32(group.size[1])

    def _has_column(self, column: Int32) -> Boolean:
        return Boolean(True) if self.spec.even else column < self._columns

    def _gather(self, tensors: list[Any], shape: tuple[int, int], locate: Callable[..., tuple[Any, ...]]) -> Gather:
        """`locate(element, n)` gives a value's row, its column, its token, and whether it exists."""

        def in_64_bits(operand: TensorSpec, element: int, n: int) -> tuple[Any, Boolean]:
            *coordinates, inside = locate(element, n)
            return tuple(map(Int64, coordinates)), inside

        return Gather(self.spec, tensors, shape, in_64_bits)

    def in_state(self, element: int, vector: int) -> tuple[int, int]:
        """For a coordinate of `state`: its half, and the number of its column among the thread's own."""
        return (element, vector) if self.spec.reduced_axis else (vector % 2, vector // 2 * self.run_length + element)

    def state(self, position: int, slot: Int64) -> Gather:
        """The thread's part of the state, in that slot of the pool at that position."""
        tile, length = self.spec.tile, self.run_length

        def locate(element: int, vector: int) -> tuple[Any, ...]:
            half, own = self.in_state(element, vector)
            start, later = self.c * length, own // length * 4 * length + own % length
            inside = self._has_row[half] & self._has_column(start + later)
            return self._rows[half], Int64(start) + later, 0, inside

        tensors = list(self._tensors)
        tensors[position] = self._group.at_slot(tensors[position], slot)
        return self._gather(tensors, (tile.vector, tile.rows_per_thread), locate)

    def token(self, j: int) -> Int32:
        """The number in the chunk of the thread's token `j`. It has two neighbours among each eight tokens."""
        return j // 2 * 8 + 2 * self.c + j % 2

    def values(self, first: Int32, count: Int32) -> Gather:
        """An element for each `(half, j)`, as `x` and the outputs have. The chunk has `count` tokens from `first`."""

        def locate(half: int, j: int) -> tuple[Any, ...]:
            token = self.token(j)
            return self._rows[half], 0, first + token, self._has_row[half] & (token < count)

        return self._gather(self._tensors, (2, self.spec.chunk_size // 4), locate)

    def gates(self, first: Int32, count: Int32) -> Gather:
        """One element for each token. A lane has the token of its own number."""
        return self._gather(self._tensors, (1, 1), lambda *_: (0, 0, first + self.lane, self.lane < count))

    def vector_position(self, vector: int) -> tuple[Int32, Int32]:
        """For one of the thread's `vectors`: its token, and its number among that token's vectors."""
        number, per_token = self.thread + vector * self.spec.threads, self.spec.head_dim // VECTOR
        return number >> (per_token.bit_length() - 1), number & (per_token - 1)

    def vectors(self, first: Int32, count: Int32) -> Gather:
        """The vectors of the keys, the probes and the queries that this thread takes to shared memory."""

        def locate(element: int, vector: int) -> tuple[Any, ...]:
            token, number = self.vector_position(vector)
            inside = (token < count) & self._has_column(number * VECTOR)
            column = Int64(number * VECTOR) + element  # these arrays run along the finest axis of the state
            return *((column, 0) if self.spec.reduced_axis else (0, column)), first + token, inside

        per_thread = -(-self.spec.chunk_size * self.spec.head_dim // (VECTOR * self.spec.threads))
        return self._gather(self._tensors, (VECTOR, per_thread), locate)
