"""The `chunk` family: several tokens of a scan at once, on tensor cores. docs/step.md has the method."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute

from geru.toolkit import ChunkSpec
from geru_cute._blocks import Entry, Group, slot_after
from geru_cute._branches import repeat, when
from geru_cute._chunk_fragments import Partition
from geru_cute._fragment import Registers
from geru_cute._gram import Gram, SharedArray, dot_products
from geru_cute._kernel import WARP, Arguments, BaseKernel
from geru_cute._primitives import evaluate
from geru_cute._warp import add_product, ballot, fma, lowest_bit, opaque, split, transposed, where

#: The bfloat16 parts that hold a value of each type: all of it, or the 16 bits that the error bound needs.
PARTS = {"bfloat16": 1, "float16": 2, "float32": 2}
#: Tokens past the end of a chunk are skipped so many at a time.
TOKENS_PER_BRANCH = 4
#: A thread's two rows of the state. `Partition` says which they are.
HALVES = range(2)


class ChunkKernel(BaseKernel[ChunkSpec]):
    @cute.kernel
    def kernel(self, args: Arguments) -> None:
        spec, block = self.spec, cute.arch.block_idx()[0]
        self.wait_for_previous_kernel()
        StateRows(spec, args, Group(spec, args, block)).run(functools.partial(self.prefetch, args, block))

    def prefetch(self, args: Arguments, block: Int32) -> None:
        """A block computes for long with no load in flight, so it asks L2 for the state of a later one."""
        spec = self.spec
        if spec.prefetch_distance:
            exists = cute.arch.grid_dim()[0] - block > spec.prefetch_distance
            group = Group(spec, args, block + Int32(exists) * spec.prefetch_distance)
            entry = Entry(spec.tokens, args, group)
            Partition(spec, entry.tensors, group).state(0, entry.slot).prefetch(exists & entry.is_used)


class Recurrence:
    """The scan within a chunk, which works on a few sums in place of the state. Each is indexed `(half, j)`."""

    def __init__(self, partition: Partition, starts: dict[str, Any], grams: dict[str, Gram]) -> None:
        """By "probe" and "query", `starts` has their products with the state, and `grams` those with the keys."""
        self._partition, self._grams, self._tokens = partition, grams, range(partition.spec.chunk_size // 4)
        #: Their products with the state so far. That of a query is final once its own token is taken.
        self.products = {name: cute.make_rmem_tensor((2, len(self._tokens)), Float32) for name in starts}
        for name, half, j in itertools.product(starts, HALVES, self._tokens):
            self.products[name][half, j] = starts[name][j // 2][2 * half + j % 2]
        #: How much of each key the state has gained.
        self.weights = cute.make_rmem_tensor((2, len(self._tokens)), Float32)
        self.weights.fill(0)
        #: The product of the decays so far, which multiplies the old state.
        self.total_decay = cute.make_rmem_tensor(1, Float32)
        self.total_decay.fill(1)

    def take(self, token: int, decay: Float32, weight_of: Callable[[int, int], Float32]) -> None:
        """Advance by a token. `weight_of(half, j)` may read `products`, and counts only in the lane with this token."""
        partition, octet, own_j, owner = self._partition, token // 8, token // 8 * 2 + token % 2, token % 8 // 2
        so_far, coming = self._tokens[: 2 * octet + 2], self._tokens[2 * octet :]
        self.total_decay[0] *= decay
        for coord in itertools.product(HALVES, so_far):
            self.weights[coord] *= decay
        for coord in itertools.product(HALVES, coming) if "probe" in self.products else ():
            self.products["probe"][coord] *= decay

        weights = [cute.arch.shuffle_sync(weight_of(half, own_j), partition.lane & ~3 | owner) for half in HALVES]
        for half in HALVES:
            self.weights[half, own_j] = where(partition.c == owner, weights[half], self.weights[half, own_j])
        for name, sums in self.products.items():
            with_key = {j // 2: self._grams[name].row(token, j // 2) for j in coming[::2]}
            for half, j in itertools.product(HALVES, coming):
                old = sums[half, j]
                new = fma(weights[half], with_key[j // 2][j % 2], old if name == "probe" else decay * old)
                # A select, and not a factor of 0, keeps this token's NaN from the outputs before it.
                may_be_earlier = name == "query" and j // 2 == octet
                sums[half, j] = where(partition.token(j) < token, old, new) if may_be_earlier else new


def _nothing() -> None:
    pass


def _coordinates(shape: tuple[int, int]) -> list[tuple[int, int]]:
    return [(element, n) for n in range(shape[1]) for element in range(shape[0])]


class StateRows:
    """A block's rows of one state, which stay in registers from chunk to chunk."""

    def __init__(self, spec: ChunkSpec, args: Arguments, group: Group) -> None:
        self.spec, self.tokens, self.group, self.entry = spec, spec.tokens, group, Entry(spec.tokens, args, group)
        self.args, self.tensors = args, self.entry.tensors
        self.partition = partition = Partition(spec, self.tensors, group)
        self.state = cute.make_rmem_tensor((2, spec.head_dim // 4), Float32)
        #: The number of the first token of the next chunk.
        self.next = cute.make_rmem_tensor(1, Int32)
        # The keys of dropped tokens are cleared. Their probes do not matter, so the probes may share the keys' memory.
        # Their queries do matter, so those always have memory of their own.
        self.keys = SharedArray(partition, spec.key)
        self.readers: dict[str, SharedArray] = {}
        if spec.probe is not None:
            self.readers["probe"] = self.keys if spec.probe == spec.key else SharedArray(partition, spec.probe)
        if spec.query is not None:
            self.readers["query"] = SharedArray(partition, spec.query)
        self.arrays = list(dict.fromkeys([self.keys, *self.readers.values()]))
        gram, by_position = functools.cache(functools.partial(Gram, partition)), {a.position: a for a in self.arrays}
        self.grams = {name: gram(self.keys, array) for name, array in self.readers.items()}
        self.norms = [gram(by_position[k], by_position[k]) for k in spec.normed]

    def new_partition(self) -> Partition:
        """`partition`, worked out again. Otherwise every operand's address stays in registers all along, and spills."""
        group = Group(self.spec, self.args, opaque(cute.arch.block_idx()[0]))
        return Partition(self.spec, Entry(self.tokens, self.args, group).tensors, group)

    @cute.jit
    def run(self, prefetch: Callable[[], None]) -> None:
        if self.entry.is_used:
            self.scan(prefetch)
        else:
            for number in cutlass.range(cute.ceil_div(self.entry.count, self.spec.chunk_size), unroll=1):
                self.write_zeros(number)

    def scan(self, prefetch: Callable[[], None]) -> None:
        """The first chunk has code of its own, so that all its loads are in flight along with those of the state."""
        fragment = self.partition.state(0, self.entry.slot)
        loaded = fragment.load([0])[0]

        def restore() -> None:
            for coord in _coordinates(fragment.shape):
                self.state[self.partition.in_state(*coord)] = loaded[coord].to(Float32)

        self.one_chunk(self.partition, Int32(0), PARTS[str(self.spec.tensors[0].dtype)], prefetch, restore)

        second = self.next[0]

        def if_one_starts(number: Int32) -> None:
            first = second + number
            when(first == self.next[0], lambda: self.one_chunk(self.new_partition(), first, PARTS["float32"]))

        repeat(self.entry.count - second, if_one_starts)
        if self.tokens.store is None:
            self.save(self.entry.slot)

    def one_chunk(
        self,
        partition: Partition,
        first: Int32,
        parts: int,
        prefetch: Callable[[], None] = _nothing,
        restore: Callable[[], None] = _nothing,
    ) -> None:
        """Take the chunk that starts at token `first`. The state is multiplied as so many bfloat16 parts."""
        spec = self.spec
        most = Int32(cutlass.min(self.entry.count - first, spec.chunk_size))
        gates, vectors = partition.gates(first, most), partition.vectors(first, most)
        values = partition.values(first, most)
        of_gates = gates.load(spec.gate_inputs)
        of_vectors = vectors.load(list({array.position: None for array in self.arrays}))
        of_values = values.load(sorted({*spec.value_inputs, *spec.finish_inputs}))
        prefetch()

        decay, alpha = (own[0] for own in evaluate(spec, spec.gates, of_gates))
        count = self.count_of(first, most, decay)
        decay = where(partition.lane < count, decay, Float32(1))
        # This has a bit for each token that adds to the state.
        live = ballot(partition.lane < count) & (ballot(alpha == 0) ^ -1)
        self.stage(of_vectors, vectors.shape[1], live)
        norms = [cute.full((1, 1), gram.diagonal(), Float32) for gram in self.norms]
        scales = [own[0] for own in evaluate(spec, spec.scales, of_gates, norms=norms)]

        restore()
        when(cute.arch.shuffle_sync(decay, 0) == 0, lambda: self.state.fill(0))
        starts = dot_products(partition, functools.partial(self.state_words, parts), list(self.readers.values()))
        recurrence = Recurrence(partition, dict(zip(self.readers, starts, strict=True)), self.grams)
        products = recurrence.products

        def for_own_tokens(value: Float32) -> list[Float32]:
            return [cute.arch.shuffle_sync(value, partition.token(j)) for j in range(values.shape[1])]

        x = evaluate(spec, spec.values, of_values)[0].broadcast_to(values.shape)
        rates = for_own_tokens(alpha * scales[0])
        probe_scales = for_own_tokens(-scales[1]) if spec.probe is not None else []

        def weight_of(half: int, j: int) -> Float32:
            error = fma(probe_scales[j], products["probe"][half, j], x[half, j]) if probe_scales else x[half, j]
            return where(live >> partition.token(j) & 1 != 0, rates[j] * error, Float32(0))

        def take_tokens(start: int) -> None:
            for token in range(start, start + TOKENS_PER_BRANCH):
                recurrence.take(token, cute.arch.shuffle_sync(decay, token), weight_of)

        take_tokens(0)
        for start in range(TOKENS_PER_BRANCH, spec.chunk_size, TOKENS_PER_BRANCH):
            when(count > start, functools.partial(take_tokens, start))

        if spec.query is not None:
            query_scales = for_own_tokens(scales[-1])
            for half, j in _coordinates(values.shape):
                products["query"][half, j] *= query_scales[j]
            results = evaluate(spec, spec.program.finish, of_values, [products["query"].load()])
            self.new_partition().values(first, count).store(spec.row_outputs[0], results)
        self.next[0] = first + count
        if self.tokens.target is None:
            when(first + count < self.entry.count, lambda: self.update(recurrence))
        else:
            self.update(recurrence)
        if self.tokens.store is not None:
            self.save(slot_after(self.tokens, self.entry, first + count - 1))

    def count_of(self, first: Int32, most: Int32, decay: Float32) -> Int32:
        """A chunk ends before a zero decay, which must drop even NaN, and after a token whose state is stored."""
        ends = ballot(decay == 0) & ~1 | Int32(1) << most
        if self.tokens.store is not None:
            token = first + Int32(cutlass.min(self.partition.lane, most - 1))
            slot = slot_after(self.tokens, self.entry, token)
            ends |= ballot(self.group.in_pool(slot)) << 1
        return lowest_bit(ends)

    def stage(self, loaded: Registers, vectors: int, live: Int32) -> None:
        """Put the thread's vectors in shared memory, and share out the Gram matrices among the warps."""
        cute.arch.sync_threads()  # other warps may still be reading the previous chunk
        for array, vector in itertools.product(self.arrays, range(vectors)):
            array.put(loaded[array.position], vector, live if array is self.keys else Int32(-1))
        cute.arch.sync_threads()
        for number, gram in enumerate(dict.fromkeys([*self.grams.values(), *self.norms])):
            when(self.partition.warp == number % (self.spec.threads // WARP), gram.fill)
        cute.arch.sync_threads()

    def state_words(self, parts: int, run: int) -> list[list[list[Int32]]]:
        """One run of the thread's columns of the state, as `dot_products` takes them."""
        pairs = range(run * self.partition.run_length, (run + 1) * self.partition.run_length, 2)
        return [[split(self.state[half, k], self.state[half, k + 1], parts) for k in pairs] for half in HALVES]

    def update(self, recurrence: Recurrence) -> None:
        """Decay the state, and add each key times its weight."""
        state, weights, run_length = self.state, recurrence.weights, self.partition.run_length
        octets = range(self.spec.chunk_size // 8)
        left = [[split(weights[half, 2 * k], weights[half, 2 * k + 1], 2) for half in HALVES] for k in octets]
        for run in range(self.spec.head_dim // (4 * run_length)):
            keys = [self.keys.words(octet, run) for octet in octets]
            for pair in range(run_length // 2):
                column = run * run_length + 2 * pair
                coords = [(half, column + k) for half in HALVES for k in range(2)]
                four = [recurrence.total_decay[0] * state[coord] for coord in coords]
                for octet in octets:
                    four = add_product(four, left[octet][0], left[octet][1], list(map(transposed, keys[octet][pair])))
                for coord, value in zip(coords, four, strict=True):
                    state[coord] = value

    def save(self, slot: Int64) -> None:
        """Write the state to that slot of the pool, if the call writes states and there is such a slot."""
        target = self.tokens.target
        if target is not None:
            fragment = self.new_partition().state(target, slot)
            values = cute.make_rmem_tensor(fragment.shape, Float32)
            for coord in _coordinates(fragment.shape):
                values[coord] = self.state[self.partition.in_state(*coord)]
            when(self.group.in_pool(slot), lambda: fragment.store(target, [values.load()]))

    def write_zeros(self, number: Int32) -> None:
        """Write the outputs of that chunk of a padding entry."""
        first = number * self.spec.chunk_size
        outputs = self.partition.values(first, self.entry.count - first)
        for position in self.spec.row_outputs:
            outputs.store(position, [cute.full((1, 1), 0, Float32)])
