"""A block's rows of the state in the chunk kernel: their products with vectors, and updating them on tensor cores."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from cutlass import Float32, Int32, Int64, cute

from geru_cute import _memory
from geru_cute._chunk_fragments import Partition
from geru_cute._chunk_vectors import Words, dot_products, part_count, words_of
from geru_cute._warp import Parts, add_product, scaled, split

#: The words in one wide access of shared memory.
PIECE = 4


class Term(NamedTuple):
    """Sixteen updates of rank 1, as two octets.

    Attributes:
        xs: For each of the thread's rows and each octet, the word with that row's element in updates `2c` and `2c + 1`.
        ys: For a run, each pair of its columns and each octet, a word as `SharedVectors` gives it, transposed.
    """

    xs: list[list[Parts]]
    ys: Callable[[int], list[list[Parts]]]


def allocate_state(partition: Partition, memory: Any) -> cute.Tensor:
    """The thread's own words of shared memory, as `((word, piece), run)`. Between chunks the state is in float32."""
    spec = partition.spec
    pieces = partition.rows * partition.run_length * (4 if spec.looped else spec.tensors[0].itemsize) // (4 * PIECE)
    shape = (PIECE, pieces), len(partition.runs), spec.threads
    strides = (1, PIECE * spec.threads), PIECE * spec.threads * pieces, PIECE
    return memory.allocate_tensor(Int32, cute.make_layout(shape, stride=strides), 16)[None, None, partition.thread]


class State:
    """It waits in shared memory, which takes loads without tying up registers. No thread reads another's part."""

    def __init__(self, partition: Partition, shared: cute.Tensor, dtype: Any) -> None:
        self.partition, self._shared, self._dtype = partition, shared, dtype
        self._shape = partition.in_state(partition.rows, partition.run_length)

    def _pieces(self, run: int, registers: cute.Tensor) -> list[tuple[cute.Tensor, cute.Tensor]]:
        """Each piece of a run in shared memory, with the same piece of the registers."""
        count = cute.size(registers) * self._dtype.width // (32 * PIECE)
        words = cute.make_tensor(cute.recast_ptr(registers.iterator, dtype=Int32), (PIECE, count))
        return [(self._shared[(None, piece), run], words[None, piece]) for piece in range(count)]

    def fetch(self, slot: Int64) -> None:
        """Start loading it from that slot of the pool."""
        operand = self.partition.spec.tensors[0]
        size = operand.alignment or operand.itemsize
        for run in self.partition.runs:
            fragment = self.partition.state(0, slot, run)
            if size < 4:  # an asynchronous copy moves at least a word
                self.put(run, fragment.load([0])[0])
                continue
            for k in range(0, self._shape[0] * self._shape[1], size // operand.itemsize):
                pointer, inside = fragment.locate(0, k % self._shape[0], k // self._shape[0])
                word = cute.domain_offset((k * operand.itemsize // 4, run), self._shared)
                _memory.load_to_shared(pointer, word.iterator, size, inside)

    def put(self, run: int, registers: cute.Tensor) -> None:
        for shared, own in self._pieces(run, registers):
            cute.autovec_copy(own, shared)

    def run(self, run: int) -> cute.Tensor:
        """One run of the thread's columns, in all its rows."""
        registers = cute.make_rmem_tensor(self._shape, self._dtype)
        for shared, own in self._pieces(run, registers):
            cute.autovec_copy(shared, own)
        return registers

    def with_column_decays(self, run: int) -> cute.Tensor:
        """This method and the next are for a state whose columns are still to be decayed."""
        return self.run(run)

    def readers_with_column_decays(self, readers: Words) -> Words:
        return readers

    def products(self, left: Words, others: Sequence[Words]) -> list[list[Float32]]:
        """As `dot_products`, with each of the thread's rows and then with the others."""
        registers_of, of_rows = functools.cache(self.run), self.readers_with_column_decays(left)

        def words(row: int, run: int) -> list[Parts]:
            registers = registers_of(run)
            parts = part_count(registers.element_type)
            if self.partition.spec.reduced_axis == 0:
                return words_of(registers, row, parts)
            return [split(registers[row, k], registers[row, k + 1], parts) for k in range(0, registers.shape[1], 2)]

        rows = [(of_rows, functools.partial(words, row)) for row in range(self.partition.rows)]
        return dot_products(self.partition, [*rows, *((left, other) for other in others)])

    def updated(self, decay: Float32, terms: Sequence[Term]) -> Iterator[cute.Tensor]:
        """Each run of `decay * S` plus the terms. One run at a time takes the fewest registers."""
        partition = self.partition
        for run in partition.runs:
            old, ys = self.with_column_decays(run), [term.ys(run) for term in terms]
            new = cute.make_rmem_tensor(old.shape, Float32)
            for pair, row in itertools.product(range(partition.run_length // 2), range(0, partition.rows, 2)):
                coords = [partition.in_state(row + i, 2 * pair + j) for i in range(2) for j in range(2)]
                four = [scaled(decay, old[coord].to(Float32)) for coord in coords]
                for (xs, _), own in zip(terms, ys, strict=True):
                    four = add_product(four, [xs[row + i][octet] for octet in range(2) for i in range(2)], own[pair])
                for coord, value in zip(coords, four, strict=True):
                    new[coord] = value
            yield new
