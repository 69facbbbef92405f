"""A warp's rows of the state in the chunk kernel: their products with vectors, and updating them on tensor cores."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from cutlass import Float32, Int32, cute

from geru_cute._chunk_fragments import Partition
from geru_cute._chunk_vectors import SharedVectors, Words, dot_products, part_count, words_of
from geru_cute._warp import Parts, add_product, from_lane, scaled, split, transposed, where

#: One MMA instruction adds this many updates.
UPDATES_AT_ONCE = 16


class Term(NamedTuple):
    """Sixteen updates of rank 1, as two octets.

    Attributes:
        xs: For each of the thread's rows and each octet, the word with that row's element in updates `2c` and `2c + 1`.
        ys: For a run, each pair of its columns and each octet, a word as `SharedVectors` gives it.
    """

    xs: list[list[Parts]]
    ys: Callable[[int], list[list[Parts]]]


class State:
    """For each run of columns, the thread's registers. They have the type in memory, or float32."""

    def __init__(self, partition: Partition, runs: Sequence[cute.Tensor]) -> None:
        self.partition, self.runs = partition, runs

    def _words(self, row: int, run: int) -> list[Parts]:
        registers = self.runs[run]
        if self.partition.spec.reduced_axis == 0:
            return words_of(registers, row)
        parts = part_count(registers.element_type)
        return [split(registers[row, k], registers[row, k + 1], parts) for k in range(0, registers.shape[1], 2)]

    def products(self, upper: Words, lower: Words, others: Sequence[Words]) -> list[list[Float32]]:
        """As `dot_products`, with each of the thread's rows and then with the others."""
        rows = [functools.partial(self._words, row) for row in range(self.partition.rows)]
        return dot_products(self.partition, upper, lower, [*rows, *others])

    def updated(self, decay: Float32, terms: Sequence[Term]) -> Iterator[cute.Tensor]:
        """Each run of `decay * S` plus the terms. One run at a time takes the fewest registers."""
        partition = self.partition
        for run, old in enumerate(self.runs):
            new, ys = cute.make_rmem_tensor(old.shape, Float32), [term.ys(run) for term in terms]
            for pair, row in itertools.product(range(partition.run_length // 2), range(0, partition.rows, 2)):
                coords = [partition.in_state(row + i, 2 * pair + j) for i in range(2) for j in range(2)]
                four = [scaled(decay, old[coord].to(Float32)) for coord in coords]
                for (xs, _), own in zip(terms, ys, strict=True):
                    four = add_product(four, [xs[row + i][octet] for octet in range(2) for i in range(2)], own[pair])
                for coord, value in zip(coords, four, strict=True):
                    new[coord] = value
            yield new


def kept_and_transposed(is_kept: object, parts: Parts) -> Parts:
    """For a word of vector `g`. A weight of 0 would not drop its NaN, and so it is cleared."""
    return [transposed(where(is_kept, word, Int32(0))) for word in parts]


class DeferredState(State):
    """A state with updates pending. Only a fold applies them. Products take them in as vectors:

    value @ v = decay * (S @ v) + Σ weights[j] * (ys[j] @ v) * xs[j]

    An update's weight is the product of the decays that came after it, and `decay` that of all of them.
    """

    def __init__(self, partition: Partition, runs: Sequence[cute.Tensor], pending: Int32) -> None:
        """The partition has the buffer's arrays at the state's slot."""
        super().__init__(partition, runs)
        assert partition.spec.tokens.deferral is not None
        at, capacity = partition.spec.tokens.deferral.at.pending, partition.spec.tokens.deferral.capacity
        self._groups = range(-(-capacity // UPDATES_AT_ONCE))
        room = UPDATES_AT_ONCE * len(self._groups)
        self._xs = [partition.pending_xs(j, pending).load([at.xs])[at.xs] for j in range(room // 4)]
        decays = partition.pending_decays(pending).load([at.decays])[at.decays]
        self._ys = SharedVectors(partition, at.ys, room)
        self._ys.put(partition.shared_out(0, pending, room).load([at.ys])[at.ys])

        # Each lane gets the product of the decays from its own on, in steps that double.
        lane = partition.lane
        product = where(lane < pending, decays[0], Float32(1))
        for distance in (1 << level for level in range(room.bit_length() - 1)):
            product = where(lane + distance < room, scaled(from_lane(product, lane + distance), product), product)
        self._decay = from_lane(product, 0)
        #: That of the update with the lane's own number.
        self._weight = where(lane + 1 < room, from_lane(product, lane + 1), Float32(1))

    def _x_words(self, group: int, weights: Sequence[Float32], is_weighted: bool) -> list[list[Parts]]:
        """As `Term.xs`, for the weights of the thread's four updates. A weight of 0 clears its update."""
        xs = self._xs[4 * group : 4 * group + 4]

        def of_row(row: int) -> list[Parts]:
            each = zip(weights, (own[row].to(Float32) for own in xs), strict=True)
            four = [scaled(weight, x) if is_weighted else where(weight == 0, Float32(0), x) for weight, x in each]
            return [split(*four[k : k + 2], 2 if is_weighted else part_count(xs[0].element_type)) for k in (0, 2)]

        return [of_row(row) for row in range(self.partition.rows)]

    def _own_weights(self, weight: Float32, group: int) -> list[Float32]:
        return [from_lane(weight, self.partition.update(4 * group + j)) for j in range(4)]

    def products(self, upper: Words, lower: Words, others: Sequence[Words]) -> list[list[Float32]]:
        rows, octets = self.partition.rows, 2 * len(self._groups)
        ys = [functools.partial(self._ys.words, octet=octet) for octet in range(octets)]
        totals = super().products(upper, lower, [*ys, *others])
        with_value = [[scaled(self._decay, total) for total in four] for four in totals[:rows]]
        for group in self._groups:
            # The results of one MMA are laid out as the left side of the next must be.
            weights, with_ys = self._own_weights(self._weight, group), totals[rows + 2 * group :]
            left = [
                split(*(scaled(weights[2 * octet + k], with_ys[octet][2 * half + k]) for k in range(2)), 2)
                for octet in range(2)
                for half in range(2)
            ]
            xs = self._x_words(group, weights, is_weighted=False)
            with_value = [add_product(four, left, own) for four, own in zip(with_value, xs, strict=True)]
        return with_value + totals[rows + octets :]

    def updated(self, decay: Float32, terms: Sequence[Term]) -> Iterator[cute.Tensor]:
        weight = scaled(decay, self._weight)

        def term(group: int) -> Term:
            octets = 2 * group, 2 * group + 1
            are_kept = [from_lane(weight, 8 * octet + self.partition.g) != 0 for octet in octets]

            def ys(run: int) -> list[list[Parts]]:
                words = zip(*(self._ys.words(run, octet) for octet in octets), strict=True)
                return [list(map(kept_and_transposed, are_kept, both)) for both in words]

            return Term(self._x_words(group, self._own_weights(weight, group), is_weighted=True), ys)

        return super().updated(scaled(decay, self._decay), [*map(term, self._groups), *terms])
