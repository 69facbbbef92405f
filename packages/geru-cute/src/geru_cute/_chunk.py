"""The `chunk` family: up to eight tokens of a scan at once, on tensor cores. docs/step.md has the method.

Lane `4g + c` works on token `g` of the chunk. `Partition` says which rows it has.
"""

import functools
import math
from collections.abc import Iterable
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from geru.toolkit import ChunkSpec
from geru_cute._blocks import Entry, Group, slot_after
from geru_cute._branches import repeat, when
from geru_cute._chunk_deferred import ColumnDecayedState, DeferredState
from geru_cute._chunk_fragments import VECTOR, Partition
from geru_cute._chunk_state import State, Term, allocate_state
from geru_cute._chunk_vectors import SharedVectors, dot_products, in_turns, kept_and_transposed, part_count
from geru_cute._kernel import Arguments, BaseKernel, pending_of
from geru_cute._memory import SmemAllocator, wait_for_shared
from geru_cute._primitives import evaluate
from geru_cute._warp import Parts, ballot, fma, from_lane, opaque, scaled, split, transposed, where


class ChunkKernel(BaseKernel[ChunkSpec]):
    @cute.kernel
    def kernel(self, args: Arguments) -> None:
        self.wait_for_previous_kernel()
        Scan(self.spec, args).run()


class Vectors:
    """A chunk's keys in shared memory, and its probes and queries. The keys stand in for those that a call lacks."""

    def __init__(self, partition: Partition, memory: Any) -> None:
        spec = partition.spec
        self.sides = [spec.key if position is None else position for position in (spec.probe, spec.query)]
        key_parts, *parts = (part_count(partition.tensors[k].element_type) for k in (spec.key, *self.sides))
        self.keys = SharedVectors(partition, memory, spec.chunk_size, key_parts)
        self.readers = SharedVectors(partition, memory, spec.chunk_size, max(parts), arrays=2)


class Chunk:
    """The scan within a chunk. The state after token `t` is never formed, unless it is to be stored. It is

    S_t = decays(0..t) * S + Σ over s ≤ t of decays(s+1..t) * alpha_s * errors_s y_sᵀ,  errors_s = x_s - S_s @ probe_s

    So its products with a probe or a query follow from those of `S` and of the keys.
    """

    def __init__(self, partition: Partition, first: Int32, count: Int32, vectors: Vectors) -> None:
        """Start the loads of the chunk's `count` tokens."""
        self.spec, self.partition, self.first, self.count = partition.spec, partition, first, count
        self.vectors, spec = vectors, partition.spec
        self.loaded = partition.shared_out(first, count, spec.chunk_size).load({spec.key, *vectors.sides})
        formulas = (
            spec.alpha,
            spec.scales,
            spec.values,
            spec.program.finish,
            *[spec.decay] * (not spec.decays_by_column),
        )
        self.inputs = partition.values(first, count).load(spec.inputs_of(*formulas))
        if spec.decays_by_column:
            self._of_columns = partition.columns(first, True).load({*spec.inputs_of(spec.decay), *vectors.sides})

    def prefetch_next(self, tokens: Int32) -> None:
        """Ask L2 for the inputs of the next chunk, of an entry with so many tokens."""
        size, partition = self.spec.chunk_size, self.partition
        first, count = self.first + size, tokens - self.first - size
        for k in self.loaded:
            partition.shared_out(first, cutlass.min(count, size), size).prefetch(Boolean(True), k)
        for k in (k for k in self.inputs if self.spec.tensors[k].dtype):
            partition.values(first, count).prefetch(Boolean(True), k)

    @functools.cached_property
    def by_column(self) -> list[cute.TensorSSA]:
        """The token's decays, probe and query. If each column has its own decay, the state takes it and the chunk 1."""
        (decays,) = evaluate(self.spec, self.spec.decay, self._of_columns)
        readers = (self._of_columns[k].load().to(Float32) for k in self.vectors.sides)
        return [decays.broadcast_to(self.partition.columns(0, True).shape), *readers]

    def run(self, state: State) -> cute.TensorSSA:
        """Work out the `errors`, and return the products of each token's new state with its query."""
        spec, partition = self.spec, self.partition
        g, size, rows = partition.g, spec.chunk_size, range(partition.rows)
        self.vectors.keys.put(self.loaded[spec.key])
        self.vectors.readers.put(*(self.loaded[k] for k in self.vectors.sides))
        decay = Float32(1) if spec.decays_by_column else evaluate(spec, spec.decay, self.inputs)[0][0]
        alpha = evaluate(spec, spec.alpha, self.inputs)[0][0]
        self.decay, self.alpha = where(g < self.count, decay, Float32(1)), where(g < self.count, alpha, Float32(0))
        cute.arch.sync_threads()
        wait_for_shared()

        # 1. Tensor cores multiply the probes and the queries by the state, and by the keys.
        with_state, with_keys, norms = self._products(state)
        scales = iter([own[0] for own in evaluate(spec, spec.scales, self.inputs, norms=norms)])
        self.key_scale, probe_scale, query_scale = (
            Float32(0) if position is None else next(scales) for position in (spec.key, spec.probe, spec.query)
        )

        # 2. `since[s]` is the product of the decays after token s, up to the lane's own. It is 0 for later tokens.
        since, self.total_decay = [Float32(0)] * size, Float32(1)
        for s in reversed(range(size)):
            since[s] = where(s <= g, self.total_decay, Float32(0))
            self.total_decay = where(s <= g, scaled(self.total_decay, from_lane(self.decay, 4 * s)), self.total_decay)
        probed, queried = (
            [scaled(self.total_decay, with_state[row][k + j]) for j in range(2) for row in rows] for k in (0, 2)
        )
        x = evaluate(spec, spec.values, self.inputs)[0].broadcast_to((len(probed), 1))
        errors = [x[k] if spec.probe is None else fma(-probe_scale, own, x[k]) for k, own in enumerate(probed)]

        # 3. Each token in turn passes its errors on. A select, and not a factor of 0, keeps its NaN from the others.
        adds = ballot(self.alpha != 0)
        for s in range(size):
            reaches = (since[s] != 0) & (adds >> 4 * s & 1 != 0)
            weight = since[s] * from_lane(self.alpha * self.key_scale, 4 * s)
            by_probe, by_query = (from_lane(with_keys[k + s % 2], partition.lane & ~3 | s // 2) for k in (0, 2))
            by_probe, by_query = -probe_scale * weight * by_probe, weight * by_query
            for k in range(len(errors)):
                error = from_lane(errors[k], 4 * s + partition.c) if size > 1 else errors[k]
                queried[k] = where(reaches, fma(by_query, error, queried[k]), queried[k])
                if spec.probe is not None and s < size - 1:
                    errors[k] = where(reaches & (s < g), fma(by_probe, error, errors[k]), errors[k])
        self.errors = errors
        return _column(query_scale * own for own in queried)

    def _products(self, state: State) -> tuple[list[list[Float32]], list[Float32], list[cute.TensorSSA]]:
        """As `dot_products` gives them for each of the thread's rows, and for the keys; and then the token's norms."""
        spec, partition = self.spec, self.partition
        sides, keys, readers = self.vectors.sides, self.vectors.keys.words, functools.cache(self.vectors.readers.words)

        def side(number: int, run: int) -> list[Parts]:
            return readers(run)[number::2]

        others = {k: functools.partial(side, sides.index(k)) for k in spec.normed if k in sides} | {spec.key: keys}
        totals = state.products(readers, list(others.values()))
        grams = dict(zip(others, totals[partition.rows :], strict=True))

        def norm(position: int) -> cute.TensorSSA:
            four = grams[position]
            if position not in sides:
                (four,) = dot_products(partition, [(lambda run: in_turns(keys(run), keys(run)), keys)])
            even, odd = four[2:] if position == sides[1] else four[:2]
            diagonal = from_lane(where(partition.g & 1 == 0, even, odd), partition.lane & ~3 | partition.g >> 1)
            return cute.full((1, 1), diagonal, Float32)

        return totals[: partition.rows], grams[spec.key], [norm(position) for position in spec.normed]

    def state_after(self, token: Int32, state: State) -> Iterable[cute.Tensor]:
        """The runs of the state after that token of the chunk."""
        g, rows, decay = self.partition.g, self.partition.rows, Float32(1)
        for s in range(1, self.spec.chunk_size):
            decay = where((g < s) & (s <= token), scaled(from_lane(self.decay, 4 * s), decay), decay)
        is_kept = (g <= token) & (self.alpha != 0) & (decay != 0)
        weights = [where(is_kept, decay * self.alpha * self.key_scale * error, Float32(0)) for error in self.errors]
        # The weights' two parts stand for two octets of updates, which have the same keys.
        xs = [[[transposed(word)] for word in split(weights[row], weights[rows + row], 2)] for row in range(rows)]

        def ys(run: int) -> list[Any]:
            return [[kept_and_transposed(is_kept, parts)] * 2 for parts in self.vectors.keys.words(run)]

        return state.updated(from_lane(self.total_decay, 4 * token), [Term(xs, ys)])

    def append(self, buffer: Partition, first: Int32, count: Int32) -> None:
        """Write so many tokens' updates to a deferred matrix's buffer, from that place on."""
        spec, partition = self.spec, self.partition
        assert spec.tokens.deferral is not None
        assert spec.tokens.deferral.at.new is not None
        at, values = spec.tokens.deferral.at.new, buffer.values(first, count)
        values.store(at.xs, [_column(where(self.alpha == 0, Float32(-0.0), self.alpha * own) for own in self.errors)])

        def write_for_all_rows() -> None:
            if spec.decays_by_column:
                buffer.columns(first, True).store(at.decays, self.by_column[:1])
            else:
                values.store(at.decays, [_column([self.decay])], (partition.thread < 32) & (partition.c == 0))
            keys = self.loaded[spec.key]
            ys = cute.make_rmem_tensor(keys.shape, Float32)
            for vector in range(keys.shape[1]):
                lane = 4 * partition.vector_position(vector)[0]
                scale = from_lane(where(self.alpha == 0, Float32(0), self.key_scale), lane)
                for element in range(VECTOR):
                    ys[element, vector] = scaled(scale, keys[element, vector].to(Float32))
            buffer.shared_out(first, count, spec.chunk_size).store(at.ys, [ys.load()])

        when(partition.group.row_tile == 0, write_for_all_rows)


def _column(values: Iterable[Float32]) -> cute.TensorSSA:
    values = list(values)
    registers = cute.make_rmem_tensor((len(values), 1), Float32)
    for k, value in enumerate(values):
        registers[k] = value
    return registers.load()


class Scan:
    """A block's rows of one state, and all the tokens of its entry."""

    def __init__(self, spec: ChunkSpec, args: Arguments) -> None:
        self.spec, self.tokens, self.args = spec, spec.tokens, args
        self.group = Group(spec, args, cute.arch.block_idx()[0])
        self.entry = Entry(spec.tokens, args, self.group)
        self.partition = partition = Partition(spec, self.entry.tensors, self.group)
        self.memory = memory = SmemAllocator()
        self.shared = allocate_state(partition, memory)
        self.vectors = Vectors(partition, memory)
        #: The state between chunks, which takes the place of the one that was loaded.
        self.carried = State(partition, self.shared, Float32)
        self.kind = spec.tokens.deferral and spec.tokens.deferral.kind
        #: Whether the state after the last token goes back to its slot.
        self.saves_last = spec.tokens.target is not None and spec.tokens.store is None and self.kind != "draft"
        #: These are a deferred matrix's count of updates, and whether its state is stored.
        self.pending, self.is_due = Int32(0), Boolean(self.tokens.target is not None)

    @cute.jit
    def run(self) -> None:
        if self.entry.is_used:
            self.scan()
        else:
            for number in cutlass.range(cute.ceil_div(self.entry.count, self.spec.chunk_size), unroll=1):
                self.write_zeros(number * self.spec.chunk_size)

    def new_partition(self, slot: Int64 | None = None) -> Partition:
        """`partition`, worked out again. Otherwise every operand's address stays in registers all along, and spills.

        With a slot, it has the arrays of that slot's buffer.
        """
        group = Group(self.spec, self.args, opaque(cute.arch.block_idx()[0]))
        entry = Entry(self.tokens, self.args, group)
        partition = Partition(self.spec, entry.tensors, group)
        return partition if slot is None else partition.with_tensors(entry.buffer_at(slot))

    def scan(self) -> None:
        """The first chunk has code of its own, since its state may have 16 bits, or updates pending."""
        spec, entry, partition = self.spec, self.entry, self.partition
        first_row = partition.along_vector(self.group.row_tile * spec.rows)
        count = entry.buffer_count(first_row, Boolean(True)) if self.kind else Int32(0)
        chunk, state = (
            self.chunk_at(partition, Int32(0)),
            State(partition, self.shared, partition.tensors[0].element_type),
        )
        state.fetch(entry.slot)
        if self.kind:
            arguments = partition.with_tensors(entry.buffer_at(entry.slot)), self.shared, self.memory
            state = (
                ColumnDecayedState(*arguments, chunk.by_column) if spec.decays_by_column else DeferredState(*arguments)
            )
            self.pending = pending_of(count)
            self.is_due = entry.is_due(self.pending)
            state.fetch_updates(self.pending)
        self.take(chunk, state)

        def take_a_later_chunk(number: Int32) -> None:
            later = self.chunk_at(self.new_partition(), (number + 1) * spec.chunk_size)
            cute.arch.sync_threads()  # other warps may still be reading the previous chunk's vectors
            self.take(later, self.carried)

        if spec.looped:
            repeat(cute.ceil_div(entry.count, spec.chunk_size) - 1, take_a_later_chunk)
        if spec.looped and self.saves_last:
            when(self.is_due, lambda: self.save(entry.slot, map(self.carried.run, partition.runs)))
        if self.kind not in (None, "peek") and self.tokens.store is None:
            self.write_counts(entry.slot, entry.next_count(count))

    def chunk_at(self, partition: Partition, first: Int32) -> Chunk:
        return Chunk(partition, first, Int32(cutlass.min(self.entry.count - first, self.spec.chunk_size)), self.vectors)

    def take(self, chunk: Chunk, state: State) -> None:
        """Run a chunk, and write all that comes of it."""
        spec, tokens, slot, first = self.spec, self.tokens, self.entry.slot, chunk.first
        if spec.looped:
            chunk.prefetch_next(self.entry.count)
        queried = chunk.run(state)
        room = self.entry.deferral.capacity - first if self.kind == "draft" else chunk.count
        if spec.query is not None:
            if self.kind == "draft" and tokens.offsets is not None:
                queried = queried + where(chunk.partition.g < room, Float32(0), Float32(math.nan))
            results = evaluate(spec, spec.program.finish, chunk.inputs, [queried])
            self.new_partition().values(first, chunk.count).store(spec.row_outputs[0], results)
        if self.kind == "draft":
            chunk.append(self.new_partition(slot), first, Int32(cutlass.min(chunk.count, room)))
        if self.kind == "draft" and state is not self.carried:
            when(self.is_due, lambda: self.save(slot, state.updated(Float32(1), [])))
        if self.kind == "append":
            when(~self.is_due, lambda: chunk.append(self.new_partition(slot), self.pending + first, chunk.count))

        def store_after(token: Int32) -> None:
            target = slot_after(tokens, self.entry, first + token)
            when(self.group.in_pool(target), lambda: self.save(target, chunk.state_after(token, state)))
            if self.kind:
                when(self.group.in_pool(target), lambda: self.write_counts(target, Int32(0)))

        def carry() -> None:
            for run, registers in enumerate(chunk.state_after(chunk.count - 1, state)):
                self.carried.put(run, registers)

        if tokens.store is not None:
            repeat(chunk.count, store_after)
        if spec.looped:
            when((first + chunk.count < self.entry.count) | (self.is_due & self.saves_last), carry)
        elif self.saves_last:
            when(self.is_due, lambda: self.save(slot, chunk.state_after(chunk.count - 1, state)))

    def save(self, slot: Int64, runs: Iterable[cute.Tensor]) -> None:
        target, partition = self.tokens.target, self.new_partition()
        assert target is not None
        for run, registers in enumerate(runs):
            partition.state(target, slot, run).store(target, [registers.load()])

    def write_counts(self, slot: Int64, count: Int32) -> None:
        at, buffer, counts = self.entry.deferral.at, self.new_partition(slot), [cute.full((1, 1), count, Int32)]
        buffer.values(0, 1).store(at.row_counts, counts)
        buffer.shared_out(0, 1, most=1).store(at.column_counts, counts, self.group.row_tile == 0)

    def write_zeros(self, first: Int32) -> None:
        """Write the outputs of one chunk of a padding entry."""
        outputs = self.partition.values(first, cutlass.min(self.entry.count - first, self.spec.chunk_size))
        for position in self.spec.row_outputs:
            outputs.store(position, [cute.full((1, 1), 0, Float32)])
