"""The state of the chunk kernel when it has updates pending. Only a fold applies them. Products take them as vectors:

    value @ v = decay * (S @ v) + Σ weights[j] * (ys[j] @ v) * xs[j]

An update's weight is the product of the decays that came after it, and `decay` is that of all of them.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.cute import TensorSSA

from geru_cute._branches import repeat, when
from geru_cute._chunk_fragments import Partition
from geru_cute._chunk_state import State, Term
from geru_cute._chunk_vectors import SharedVectors, Words, kept_and_transposed, part_count
from geru_cute._fragment import Registers
from geru_cute._kernel import WARP
from geru_cute._warp import Parts, add_product, ballot, from_lane, scaled, split, where

#: One MMA instruction adds this many updates.
UPDATES_AT_ONCE = 16


class DeferredState(State):
    """For a buffer with one decay for each update."""

    def __init__(self, partition: Partition, shared: cute.Tensor, memory: Any) -> None:
        """The partition has the buffer's arrays at the state's slot."""
        super().__init__(partition, shared, partition.tensors[0].element_type)
        assert partition.spec.tokens.deferral is not None
        self._at, self._capacity = partition.spec.tokens.deferral.at.pending, partition.spec.tokens.deferral.capacity
        self._groups = range(-(-self._capacity // UPDATES_AT_ONCE))
        self._room = UPDATES_AT_ONCE * len(self._groups)
        parts = 2 if partition.spec.decays_by_column else part_count(partition.tensors[self._at.ys].element_type)
        self._ys = SharedVectors(partition, memory, self._room, parts)
        #: The lane has the weight of the update with its own number.
        self._decay, self._weight = Float32(1), Float32(1)

    def fetch_updates(self, pending: Int32) -> None:
        partition, xs = self.partition, self._at.xs
        self._xs = [partition.pending_xs(j, pending).load([xs])[xs] for j in range(self._room // 4)]
        self._weigh(pending)
        self._weight = where(partition.lane < pending, self._weight, Float32(0))

    def _weigh(self, pending: Int32) -> None:
        """Load the decays and `ys`, and put `ys` in shared memory."""
        partition, at, lane, room = self.partition, self._at, self.partition.lane, self._room
        decays = partition.pending_decays(pending).load([at.decays])[at.decays]
        self._ys.put(partition.shared_out(0, pending, room).load([at.ys])[at.ys])
        # Each lane gets the product of the decays from its own on, in steps that double.
        product = where(lane < pending, decays[0], Float32(1))
        for distance in (1 << level for level in range(room.bit_length() - 1)):
            product = where(lane + distance < room, scaled(from_lane(product, lane + distance), product), product)
        self._decay = from_lane(product, 0)
        self._weight = where(lane + 1 < room, from_lane(product, lane + 1), Float32(1))

    def _x(self, j: int, row: int) -> Float32:
        return self._xs[j][row].to(Float32)

    def _x_words(self, group: int, weights: Sequence[Float32], is_weighted: bool) -> list[list[Parts]]:
        """As `Term.xs`, for the weights of the thread's four updates. A weight of 0 clears its update."""
        parts = 2 if is_weighted else part_count(self._xs[0].element_type)

        def of_row(row: int) -> list[Parts]:
            each = [(weight, self._x(4 * group + j, row)) for j, weight in enumerate(weights)]
            four = [scaled(weight, x) if is_weighted else where(weight == 0, Float32(0), x) for weight, x in each]
            return [split(four[k], four[k + 1], parts) for k in (0, 2)]

        return [of_row(row) for row in range(self.partition.rows)]

    def _own_weights(self, weight: Float32, group: int) -> list[Float32]:
        return [from_lane(weight, self.partition.update(4 * group + j)) for j in range(4)]

    def products(self, left: Words, others: Sequence[Words]) -> list[list[Float32]]:
        rows, octets = self.partition.rows, 2 * len(self._groups)
        ys = [functools.partial(self._ys.words, octet=octet) for octet in range(octets)]
        totals = super().products(left, [*ys, *others])
        with_value = [[scaled(self._decay, total) for total in four] for four in totals[:rows]]
        for group in self._groups:
            # The results of one MMA are laid out as the left side of the next must be.
            weights, with_ys = self._own_weights(self._weight, group), totals[rows + 2 * group :]
            weighted = [
                split(scaled(weights[j], with_ys[j // 2][k]), scaled(weights[j + 1], with_ys[j // 2][k + 1]), 2)
                for j in (0, 2)
                for k in (0, 2)
            ]
            xs = self._x_words(group, weights, is_weighted=False)
            with_value = [add_product(four, weighted, own) for four, own in zip(with_value, xs, strict=True)]
        return with_value + totals[rows + octets :]

    def updated(self, decay: Float32, terms: Sequence[Term]) -> Iterator[cute.Tensor]:
        weight = where(self._weight == 0, Float32(0), scaled(decay, self._weight))

        def term(group: int) -> Term:
            octets = 2 * group, 2 * group + 1
            are_kept = [from_lane(weight, 8 * octet + self.partition.g) != 0 for octet in octets]

            def ys(run: int) -> list[list[Parts]]:
                words = zip(*(self._ys.words(run, octet) for octet in octets), strict=True)
                return [list(map(kept_and_transposed, are_kept, both)) for both in words]

            return Term(self._x_words(group, self._own_weights(weight, group), is_weighted=True), ys)

        return super().updated(scaled(decay, self._decay), [*map(term, self._groups), *terms])


class ColumnDecayedState(DeferredState):
    """For one token, on a buffer with a decay for each column. It is the value times that token's own decays.

    Each column then has weights of its own. They go into `ys`, and those of `S` into the probe and the query, which
    leaves weights of 1 for the rest.
    """

    def __init__(self, partition: Partition, shared: cute.Tensor, memory: Any, token: Sequence[TensorSSA]) -> None:
        """The token's decays, probe and query are as `Partition.columns` has them."""
        super().__init__(partition, shared, memory)
        self._token, self._readers = token, SharedVectors(partition, memory, count=1, parts=2, arrays=2)
        layout = cute.make_layout((partition.run_length, 4, len(partition.runs)))
        #: For each column: the weight of `S`; and how many of `S` and the updates after it have a weight of 0.
        self._scales, self._cleared = (memory.allocate_tensor(kind, layout, 16) for kind in (Float32, Int32))

    def _weigh(self, pending: Int32) -> None:
        """A thread takes whole columns, and goes from the last update to the first."""
        partition, at = self.partition, self._at
        updates = [partition.columns(j, j < pending).load([at.ys, at.decays]) for j in range(self._capacity)]
        for n in range(self._token[0].shape[1]):
            self._weigh_column(n, updates, pending)

    def _weigh_column(self, n: int, updates: Sequence[Registers], pending: Int32) -> None:
        weight, *readers = (own[0, n] for own in self._token)
        at, column, cleared, ys = self._at, self.partition.column(n), Int32(0), [Float32(0)] * self._room
        for j, own in reversed(list(enumerate(updates))):
            ys[j] = scaled(weight, own[at.ys][0, n].to(Float32))
            cleared += Int32((j < pending) & (weight == 0))
            weight = where(j < pending, scaled(weight, own[at.decays][0, n]), weight)

        def write() -> None:
            self._ys.put_column(column, ys)
            self._readers.put_column(column, [weight * reader for reader in readers])
            self._scales[column], self._cleared[column] = weight, cleared + Int32(weight == 0)

        when(column < self.partition.spec.head_dim, write)

    def _x(self, j: int, row: int) -> Float32:
        """An MMA would spread what is not finite over all columns, cleared or not. `_apply_zeros` sees to it."""
        x = super()._x(j, row)
        return where(x - x == 0, x, Float32(0))

    def _apply_zeros(self) -> None:
        """Clear the columns of `S` whose weight is 0, and then put a NaN wherever an `x` that is not finite reaches."""
        partition, spoiled = self.partition, []
        weights = [weight for group in self._groups for weight in self._own_weights(self._weight, group)]
        for row in range(partition.rows):
            last = Int32(0)  # counted as `_cleared` is, up to the row's last such update
            for j, weight in enumerate(weights):
                x = DeferredState._x(self, j, row)
                last = where((weight == 0) | (x - x == 0), last, partition.update(j) + 2)
            spoiled.append(last)
        of_lane = [self._cleared[partition.lane + k] for k in range(0, partition.spec.head_dim, WARP)]

        def rewrite(run: Int32) -> None:
            registers = self.run(run)
            for row, last in enumerate(spoiled):
                for bit in (1, 2):  # four lanes share a row
                    last = Int32(cutlass.max(last, from_lane(last, partition.lane ^ bit)))
                for k in range(partition.run_length):
                    coord, cleared = partition.in_state(row, k), self._cleared[k, partition.c, run]
                    value = where(cleared > 0, Float32(0), registers[coord].to(Float32))
                    registers[coord] = where(last > cleared, Float32(math.nan), value).to(self._dtype)
            self.put(run, registers)

        is_needed = ballot(sum(spoiled) + sum(of_lane) > 0) != 0
        repeat(Int32(is_needed) * len(partition.runs), rewrite)

    def products(self, left: Words, others: Sequence[Words]) -> list[list[Float32]]:
        self._apply_zeros()
        return super().products(left, others)

    def readers_with_column_decays(self, readers: Words) -> Words:
        return functools.cache(self._readers.words)

    def with_column_decays(self, run: int) -> cute.Tensor:
        partition, stored = self.partition, self.run(run)
        scales, registers = (cute.make_rmem_tensor(shape, Float32) for shape in (partition.run_length, stored.shape))
        cute.autovec_copy(self._scales[None, partition.c, run], scales)
        for row, k in itertools.product(range(partition.rows), range(partition.run_length)):
            registers[partition.in_state(row, k)] = scales[k] * stored[partition.in_state(row, k)].to(Float32)
        return registers
