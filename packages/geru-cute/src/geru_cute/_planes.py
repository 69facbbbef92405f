"""The 16-bit arrays of a window in shared memory, and the products of one with another."""

from collections.abc import Callable
from typing import Any

from cutlass import Float32, Int32, cute

from geru_cute._primitives import TABLE
from geru_cute._shares import VECTOR, Shares
from geru_cute._walk import when
from geru_cute._warp import add_product, split


class Plane:
    """One array's tokens, as words of bfloat16. A float16 takes two parts."""

    def __init__(self, shares: Shares, position: int) -> None:
        self._shares, self.position, window = shares, position, shares.window
        self._stride = window.width // 2 + 2 * shares.run  # the padding spreads a warp's reads over all the banks
        parts = range(1 if shares.v.slots[position].dtype == "bfloat16" else 2)
        self._parts = [cute.arch.alloc_smem(Int32, window.length * self._stride, alignment=16) for _ in parts]

    def put(self, read: Callable[..., Any], turn: int, kept: Int32) -> None:
        """One vector, or zeros if its token has no bit in `kept`."""
        (token, along), window = self._shares.staged(turn), self._shares.window
        values = [read((element, turn), self.position, 0) for element in range(VECTOR)]
        words = [split(*pair, len(self._parts)) for pair in zip(values[::2], values[1::2], strict=True)]
        layout = cute.make_layout((4, window.width // VECTOR, window.length), stride=(1, 4, self._stride))

        def write() -> None:
            for part, memory in enumerate(self._parts):
                registers = cute.make_rmem_tensor(4, Int32)
                for k, own in enumerate(words):
                    registers[k] = TABLE["where"](kept >> token & 1 != 0, own[part], Int32(0))
                cute.autovec_copy(registers, cute.make_tensor(memory, layout)[None, along, token])

        is_whole_turn = (turn + 1) * self._shares.v.threads * VECTOR <= window.length * window.width
        write() if is_whole_turn else when(token < window.length, write)

    def words(self, eight: int, run: int) -> list[list[Int32]]:
        """For the token `8 * eight + g` and one run of the thread's columns: by pair of columns, the parts."""
        shares, pairs, loaded = self._shares, self._shares.run // 2, []
        shape = pairs, 4, shares.window.width // (8 * pairs), 8, shares.window.length // 8
        layout = cute.make_layout(shape, stride=(1, pairs, 4 * pairs, self._stride, 8 * self._stride))
        for memory in self._parts:
            loaded.append(registers := cute.make_rmem_tensor(pairs, Int32))
            cute.autovec_copy(cute.make_tensor(memory, layout)[None, shares.c, run, shares.g, eight], registers)
        return [[registers[pair] for registers in loaded] for pair in range(pairs)]


def overlaps(shares: Shares, left: Callable[[int], Any], planes: list[Plane]) -> list[list[list[Any]]]:
    """The products of 16 rows with each plane's tokens: by plane and by eight tokens, the thread's four values.

    `left(run)` gives the upper and the lower half of those rows, each as `Plane.words` would.
    """
    eights = range(shares.window.length // 8)
    totals = [[[Float32(0)] * 4 for _ in eights] for _ in planes]
    for run in range(shares.window.width // (4 * shares.run)):
        rights = [[plane.words(eight, run) for eight in eights] for plane in planes]
        for pair, (upper, lower) in enumerate(zip(*left(run), strict=True)):
            for own, right in zip(totals, rights, strict=True):
                own[:] = [add_product(own[eight], upper, lower, right[eight][pair]) for eight in eights]
    return totals


class Gram:
    """In shared memory, the product of each token of one plane with each token of another."""

    def __init__(self, shares: Shares, left: Plane, right: Plane) -> None:
        self._shares, self._left, self._right, length = shares, left, right, shares.window.length
        memory = cute.arch.alloc_smem(Float32, length * length, alignment=16)
        #: Indexed `((token in a pair, c, eight), token of the left)`.
        self._table = cute.make_tensor(memory, cute.make_layout(((2, 4, length // 8), length)))

    def fill(self) -> None:
        """Work out the products. One warp does this."""
        shares, halves = self._shares, range(self._shares.window.length // 8)
        (totals,) = overlaps(shares, lambda run: [self._left.words(k, run) for k in (0, halves[-1])], [self._right])
        for eight, four in enumerate(totals):
            for half in halves:
                for k in range(2):
                    self._table[(k, shares.c, eight), shares.g + 8 * half] = four[2 * half + k]

    def diagonal(self) -> Float32:
        """The product of the left's token with the right's, where both have the lane's own number."""
        token = self._shares.lane & (self._shares.window.length - 1)
        return self._table[token, token]

    def row(self, token: int, eight: int) -> cute.Tensor:
        """The products of that token of the left with two of the tokens for which the thread has cells."""
        registers = cute.make_rmem_tensor(2, Float32)
        cute.autovec_copy(self._table[(None, self._shares.c, eight), token], registers)
        return registers
