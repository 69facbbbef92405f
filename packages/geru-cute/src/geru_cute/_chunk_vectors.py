"""Vectors with an element for each column, in shared memory, and their products with each other and with the state.

One MMA instruction takes eight of them, which are called an `octet` here. `_warp.py` says what a word is.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from cutlass import BFloat16, Float32, Int16, Int32, cute

from geru_cute._branches import when
from geru_cute._chunk_fragments import VECTOR, Partition
from geru_cute._warp import Parts, add_product, split, transposed, where

#: For a run of a thread's columns, the parts of each pair of them. Lane `4g + c` has those of vector `g`.
Words = Callable[[int], list[Parts]]


def part_count(dtype: Any) -> int:
    """The bfloat16 parts that hold a value of that type: all of it, or the 16 bits that the error bound needs."""
    return 1 if dtype is BFloat16 else 2


def words_of(registers: cute.Tensor, vector: int, parts: int) -> list[Parts]:
    """The parts of each pair of neighbours, in one of the vectors of `(elements, vectors)`."""
    pairs = registers.shape[0] // 2
    if parts == 1:
        words = cute.make_tensor(cute.recast_ptr(registers.iterator, dtype=Int32), (pairs, registers.shape[1]))
        return [[words[pair, vector]] for pair in range(pairs)]
    return [split(registers[2 * k, vector], registers[2 * k + 1, vector], parts) for k in range(pairs)]


def in_turns(*each: list[Parts]) -> list[Parts]:
    return list(itertools.chain(*zip(*each, strict=True)))


def kept_and_transposed(is_kept: Any, parts: Parts) -> Parts:
    """For a word of vector `g`. A weight of 0 would not drop its NaN, and so it is cleared."""
    return [transposed(where(is_kept, word, Int32(0))) for word in parts]


class SharedVectors:
    """So many tokens or updates of one array, as words with so many parts. The words of several arrays take turns."""

    def __init__(self, partition: Partition, memory: Any, count: int, parts: int, arrays: int = 1) -> None:
        self._partition, self._count, self._arrays = partition, count, arrays
        # By the words that a lane reads at once, this padding spreads a warp's reads over all the banks.
        self._stride = arrays * partition.spec.head_dim // 2 + {2: 8, 4: 16, 8: 4}[arrays * partition.run_length // 2]
        layout = cute.make_layout(count * self._stride)
        self._parts = [memory.allocate_tensor(Int32, layout, 16).iterator for _ in range(parts)]

    def put(self, *loaded: cute.Tensor) -> None:
        """Write what the thread loaded of each array, by `Partition.shared_out`."""
        for vector in range(loaded[0].shape[1]):
            self._put_one(in_turns(*(words_of(own, vector, len(self._parts)) for own in loaded)), vector)

    def _put_one(self, words: list[Parts], vector: int) -> None:
        (token, number), spec = self._partition.vector_position(vector), self._partition.spec
        shape = len(words), spec.head_dim // VECTOR, self._count
        layout = cute.make_layout(shape, stride=(1, len(words), self._stride))

        def write() -> None:
            for part, memory in enumerate(self._parts):
                registers = cute.make_rmem_tensor(len(words), Int32)
                for k, own in enumerate(words):
                    registers[k] = own[part]
                cute.autovec_copy(registers, cute.make_tensor(memory, layout)[None, number, token])

        every_thread_has_one = (vector + 1) * spec.threads * VECTOR <= self._count * spec.head_dim
        write() if every_thread_has_one else when(token < self._count, write)

    def put_column(self, column: Int32, values: Sequence[Float32]) -> None:
        """Write that element of every vector. Those of the arrays take turns."""
        shape = (self._arrays, self._count), (2, self._partition.spec.head_dim // 2)
        layout = cute.make_layout(shape, stride=((2, 2 * self._stride), (1, 2 * self._arrays)))
        tables = [cute.make_tensor(cute.recast_ptr(part, dtype=Int16), layout) for part in self._parts]
        for k in range(0, len(values), 2):
            for table, word in zip(tables, split(values[k], values[k + 1], len(tables)), strict=True):
                table[k, column], table[k + 1, column] = Int16(word), Int16(word >> 16)

    def words(self, run: int, octet: int = 0) -> list[Parts]:
        """If there are fewer than eight vectors, they repeat."""
        partition, pairs, loaded = self._partition, self._arrays * self._partition.run_length // 2, []
        shape, strides = (pairs, 4, len(partition.runs), self._count), (1, pairs, 4 * pairs, self._stride)
        coord = None, partition.c, run, 8 * octet + (partition.g & (min(8, self._count) - 1))
        for memory in self._parts:
            loaded.append(registers := cute.make_rmem_tensor(pairs, Int32))
            cute.autovec_copy(cute.make_tensor(memory, cute.make_layout(shape, stride=strides))[coord], registers)
        return [[registers[pair] for registers in loaded] for pair in range(pairs)]


def dot_products(partition: Partition, factors: Sequence[tuple[Words, Words]]) -> list[list[Float32]]:
    """For each pair of factors, the products of two octets, whose words take turns, with a third.

    A lane gets four of them: vector `g` of the first times the third's `2c` and `2c + 1`, and then of the second.
    """
    totals = [[Float32(0)] * 4 for _ in factors]
    for run, (number, pair) in itertools.product(partition.runs, enumerate(factors)):
        left, right = (words(run) for words in pair)
        for k in range(0, len(right), 2):
            totals[number] = add_product(totals[number], left[2 * k : 2 * k + 4], right[k : k + 2])
    return totals
