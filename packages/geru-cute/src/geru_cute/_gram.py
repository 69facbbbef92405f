"""The keys, probes and queries of a chunk in shared memory, and their products with each other and with the state.

One MMA instruction takes eight tokens, which are called an `octet` here. `_warp.py` says what a word is.
"""

from collections.abc import Callable
from typing import Any

from cutlass import Float32, Int32, cute

from geru_cute._branches import when
from geru_cute._chunk_fragments import VECTOR, Partition
from geru_cute._warp import add_product, split, where


class SharedArray:
    """The chunk's tokens of one 16-bit array, as words of bfloat16. A float16 takes two parts."""

    def __init__(self, partition: Partition, position: int) -> None:
        self._partition, self.position, spec = partition, position, partition.spec
        # The padding spreads a warp's reads over all the banks.
        self._stride = spec.head_dim // 2 + 2 * partition.run_length
        parts = range(1 if spec.tensors[position].dtype == "bfloat16" else 2)
        self._parts = [cute.arch.alloc_smem(Int32, spec.chunk_size * self._stride, alignment=16) for _ in parts]

    def put(self, loaded: cute.Tensor, vector: int, kept: Int32) -> None:
        """Write one of the thread's vectors, or zeros if its token has no bit in `kept`."""
        (token, number), spec = self._partition.vector_position(vector), self._partition.spec
        values = [loaded[element, vector].to(Float32) for element in range(VECTOR)]
        words = [split(*pair, len(self._parts)) for pair in zip(values[::2], values[1::2], strict=True)]
        layout = cute.make_layout((4, spec.head_dim // VECTOR, spec.chunk_size), stride=(1, 4, self._stride))

        def write() -> None:
            for part, memory in enumerate(self._parts):
                registers = cute.make_rmem_tensor(4, Int32)
                for k, own in enumerate(words):
                    registers[k] = where(kept >> token & 1 != 0, own[part], Int32(0))
                cute.autovec_copy(registers, cute.make_tensor(memory, layout)[None, number, token])

        every_thread_has_one = (vector + 1) * spec.threads * VECTOR <= spec.chunk_size * spec.head_dim
        write() if every_thread_has_one else when(token < spec.chunk_size, write)

    def words(self, octet: int, run: int) -> list[list[Int32]]:
        """For the token `8 * octet + g` and one run of the thread's columns: the parts of each pair of columns."""
        partition, pairs, loaded = self._partition, self._partition.run_length // 2, []
        shape = pairs, 4, partition.spec.head_dim // (8 * pairs), 8, partition.spec.chunk_size // 8
        layout = cute.make_layout(shape, stride=(1, pairs, 4 * pairs, self._stride, 8 * self._stride))
        for memory in self._parts:
            loaded.append(registers := cute.make_rmem_tensor(pairs, Int32))
            cute.autovec_copy(cute.make_tensor(memory, layout)[None, partition.c, run, partition.g, octet], registers)
        return [[registers[pair] for registers in loaded] for pair in range(pairs)]


def dot_products(partition: Partition, left: Callable[[int], Any], arrays: list[SharedArray]) -> list[list[list[Any]]]:
    """The products of 16 rows with each array's tokens: for each array and each octet, the thread's four values.

    `left(run)` gives the upper and the lower half of those rows, each as `SharedArray.words` would.
    """
    octets = range(partition.spec.chunk_size // 8)
    totals = [[[Float32(0)] * 4 for _ in octets] for _ in arrays]
    for run in range(partition.spec.head_dim // (4 * partition.run_length)):
        rights = [[array.words(octet, run) for octet in octets] for array in arrays]
        for pair, (upper, lower) in enumerate(zip(*left(run), strict=True)):
            for own, right in zip(totals, rights, strict=True):
                own[:] = [add_product(own[octet], upper, lower, right[octet][pair]) for octet in octets]
    return totals


class Gram:
    """In shared memory, the product of each token of one array with each token of another."""

    def __init__(self, partition: Partition, left: SharedArray, right: SharedArray) -> None:
        self._partition, self._left, self._right, size = partition, left, right, partition.spec.chunk_size
        memory = cute.arch.alloc_smem(Float32, size * size, alignment=16)
        #: It is indexed `((token in a pair, c, octet), token of the left)`.
        self._table = cute.make_tensor(memory, cute.make_layout(((2, 4, size // 8), size)))

    def fill(self) -> None:
        """Work out the products. One warp does this."""
        partition, halves = self._partition, range(self._partition.spec.chunk_size // 8)

        def left(run: int) -> list[Any]:
            return [self._left.words(octet, run) for octet in (0, halves[-1])]

        (totals,) = dot_products(partition, left, [self._right])
        for octet, four in enumerate(totals):
            for half in halves:
                for k in range(2):
                    self._table[(k, partition.c, octet), partition.g + 8 * half] = four[2 * half + k]

    def diagonal(self) -> Float32:
        """The product of the left's token with the right's, where both have the lane's own number."""
        token = self._partition.lane & (self._partition.spec.chunk_size - 1)
        return self._table[token, token]

    def row(self, token: int, octet: int) -> cute.Tensor:
        """The products of that token of the left with the thread's two tokens in that octet of the right."""
        registers = cute.make_rmem_tensor(2, Float32)
        cute.autovec_copy(self._table[(None, self._partition.c, octet), token], registers)
        return registers
