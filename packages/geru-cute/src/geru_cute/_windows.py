"""The "windows" walk: several tokens of a scan at once, on tensor cores. docs/step.md has the method."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute

from geru_cute._entries import Sequence
from geru_cute._planes import Gram, Plane, overlaps
from geru_cute._primitives import TABLE, evaluate
from geru_cute._shares import Shares
from geru_cute._sums import Sums
from geru_cute._walk import Walk, either, repeat, when
from geru_cute._warp import add_product, ballot, lowest_bit, split, transposed

fma, where = TABLE["fma"], TABLE["where"]
#: The bfloat16 parts that hold a value of each type: all of it, or the 16 bits that the error bound needs.
PARTS = {"bfloat16": 1, "float16": 2, "float32": 2}
#: Tokens past the end of a window are skipped so many at a time.
GROUP = 4


def _nothing() -> None:
    pass


class StateRows:
    """A block's rows of one state, which stay in registers from window to window."""

    def __init__(self, walk: Walk, sequence: Sequence, bounds: Any) -> None:
        v = walk.variant
        assert v.window
        assert v.tokens
        self.v, self.window, self.tokens, self.sequence, self.slots = v, v.window, v.tokens, sequence, Int64(bounds[3])
        self.tensors = sequence.tensors()
        self.shares = shares = Shares(v, self.tensors, bounds, sequence.group.band)
        self.state = cute.make_rmem_tensor((2, v.window.width // 4), Float32)
        #: The number of the first token of the next window.
        self.next = cute.make_rmem_tensor(1, Int32)
        # The keys of dropped tokens are cleared. Their probes do not matter, but their queries do.
        self.keys = Plane(shares, v.window.key)
        self.readers: dict[str, Plane] = {}
        if v.window.probe is not None:
            self.readers["probe"] = self.keys if v.window.probe == v.window.key else Plane(shares, v.window.probe)
        if v.window.query is not None:
            self.readers["query"] = Plane(shares, v.window.query)
        self.planes = list(dict.fromkeys([self.keys, *self.readers.values()]))
        gram, by_position = functools.cache(functools.partial(Gram, shares)), {p.position: p for p in self.planes}
        self.grams = {name: gram(self.keys, plane) for name, plane in self.readers.items()}
        self.norms = [gram(by_position[k], by_position[k]) for k in v.window.normed]

    def scan(self, look_ahead: Callable[[], None]) -> None:
        """The first window has code of its own, so that all its loads are in flight along with those of the state."""
        share = self.shares.state(0, self.sequence.slot)
        read = share.fetch([0])

        def restore() -> None:
            for coord in share.coords:
                self.state[self.shares.in_state(*coord)] = read(coord, 0, 0)

        self.one_window(Int32(0), PARTS[str(self.v.slots[0].dtype)], look_ahead, restore)

        second = self.next[0]

        def if_one_starts(number: Int32) -> None:
            first = second + number
            when(first == self.next[0], lambda: self.one_window(first, PARTS["float32"]))

        repeat(self.sequence.count - second, if_one_starts)
        if self.tokens.store is None:
            self.save(self.sequence.slot)

    def one_window(
        self,
        first: Int32,
        parts: int,
        look_ahead: Callable[[], None] = _nothing,
        restore: Callable[[], None] = _nothing,
    ) -> None:
        v, window, shares = self.v, self.window, self.shares
        most = Int32(cutlass.min(self.sequence.count - first, window.length))
        gates, vectors, cells = shares.gates(first, most), shares.vectors(first, most), shares.cells(first, most)
        of_tokens = gates.fetch(window.gate_inputs)
        of_vectors = vectors.fetch(list({plane.position: None for plane in self.planes}))
        of_cells = cells.fetch(sorted({*window.value_inputs, *v.finish_inputs}))
        look_ahead()

        decay, alpha = evaluate(window.gates, v.real, gates.coords, of_tokens)[0, 0]
        count = self.count_of(first, most, decay)
        decay = where(shares.lane < count, decay, Float32(1))
        live = ballot(shares.lane < count) & (ballot(alpha == 0) ^ -1)  # a bit for each token that adds to the state
        self.stage(of_vectors, vectors.turns, live)
        norms = [gram.diagonal() for gram in self.norms]
        scales = evaluate(window.scales, v.real, gates.coords, of_tokens, norms=norms)[0, 0]

        restore()
        when(cute.arch.shuffle_sync(decay, 0) == 0, lambda: self.state.fill(0))
        starts = overlaps(shares, functools.partial(self.halves, parts), list(self.readers.values()))
        sums = Sums(shares, dict(zip(self.readers, starts, strict=True)), self.grams)

        def by_turn(value: Float32) -> list[Float32]:
            return [cute.arch.shuffle_sync(value, shares.token(turn)) for turn in range(cells.turns)]

        x, rates = evaluate(window.values, v.real, cells.coords, of_cells), by_turn(alpha * scales[0])
        pulls = by_turn(-scales[1]) if window.probe is not None else []

        def weight_of(half: int, turn: int) -> Float32:
            error = fma(pulls[turn], sums.of["probe"][half, turn], x[half, turn][0]) if pulls else x[half, turn][0]
            return where(live >> shares.token(turn) & 1 != 0, rates[turn] * error, Float32(0))

        def take_group(start: int) -> None:
            for token in range(start, start + GROUP):
                sums.take(token, cute.arch.shuffle_sync(decay, token), weight_of)

        take_group(0)
        for start in range(GROUP, window.length, GROUP):
            when(count > start, functools.partial(take_group, start))

        if window.query is not None:
            factors = by_turn(scales[-1])
            totals = {(half, turn): factors[turn] * sums.of["query"][half, turn] for half, turn in cells.coords}
            results = evaluate(v.program.finish, v.real, cells.coords, of_cells, lambda coord, _: totals[coord])
            shares.cells(first, count).store(v.line_outputs[0], results)
        self.next[0] = first + count
        if self.tokens.target is None:
            when(first + count < self.sequence.count, lambda: self.update(sums))
        else:
            self.update(sums)
        if self.tokens.store is not None:
            self.save(Int64(self.tensors[self.tokens.store][0, 0, Int64(first + count - 1)]))

    def count_of(self, first: Int32, most: Int32, decay: Float32) -> Int32:
        """A window ends before a zero decay, which must drop even NaN, and after a token whose state is stored."""
        ends = ballot(decay == 0) & ~1 | Int32(1) << most
        if self.tokens.store is not None:
            token = first + Int32(cutlass.min(self.shares.lane, most - 1))
            slot = Int64(self.tensors[self.tokens.store][0, 0, Int64(token)])
            ends |= ballot((slot >= 0) & (slot < self.slots)) << 1
        return lowest_bit(ends)

    def stage(self, read: Callable[..., Any], turns: int, live: Int32) -> None:
        """Put the vectors in shared memory, and have each warp multiply some of them with others."""
        cute.arch.sync_threads()  # other warps may still be reading those of the last window
        for plane, turn in itertools.product(self.planes, range(turns)):
            plane.put(read, turn, live if plane is self.keys else Int32(-1))
        cute.arch.sync_threads()
        for number, gram in enumerate(dict.fromkeys([*self.grams.values(), *self.norms])):
            when(self.shares.warp == number % (self.v.threads // 32), gram.fill)
        cute.arch.sync_threads()

    def halves(self, parts: int, run: int) -> list[list[list[Int32]]]:
        """One run of the thread's columns of the state, as `overlaps` takes them."""
        pairs = range(run * self.shares.run, (run + 1) * self.shares.run, 2)
        return [[split(self.state[half, k], self.state[half, k + 1], parts) for k in pairs] for half in range(2)]

    def update(self, sums: Sums) -> None:
        """The state fades, and gains each key times its weight."""
        shares, state, weights, eights = self.shares, self.state, sums.weights, range(self.window.length // 8)
        left = [[split(weights[half, 2 * k], weights[half, 2 * k + 1], 2) for half in range(2)] for k in eights]
        for run in range(self.window.width // (4 * shares.run)):
            keys = [self.keys.words(eight, run) for eight in eights]
            for pair in range(shares.run // 2):
                column = run * shares.run + 2 * pair
                cells = [(half, column + k) for half in range(2) for k in range(2)]
                four = [sums.fade[0] * state[cell] for cell in cells]
                for eight in eights:
                    four = add_product(four, left[eight][0], left[eight][1], list(map(transposed, keys[eight][pair])))
                for cell, value in zip(cells, four, strict=True):
                    state[cell] = value

    def save(self, slot: Int64) -> None:
        target = self.tokens.target
        if target is not None:
            share = self.shares.state(target, slot)
            values = {coord: [self.state[self.shares.in_state(*coord)]] for coord in share.coords}
            when((slot >= 0) & (slot < self.slots), lambda: share.store(target, values))

    def write_zeros(self, number: Int32) -> None:
        """Write the outputs of a window of padding."""
        first = number * self.window.length
        cells = self.shares.cells(first, self.sequence.count - first)
        for position in self.v.line_outputs:
            cells.store(position, {coord: [Float32(0)] for coord in cells.coords})


class Windows(Walk):
    @cute.kernel
    def kernel(self, arguments: Any, bounds: Any, divisors: Any, strides: Any) -> None:
        self.run(arguments, bounds, divisors, strides)

    def run(self, arguments: Any, bounds: Any, divisors: Any, strides: Any) -> None:
        self.wait_for_previous_kernel()
        v, block = self.variant, cute.arch.block_idx()[0]
        sequence = Sequence(self, block, arguments, bounds, divisors, strides)
        rows = StateRows(self, sequence, bounds)

        def look_ahead() -> None:
            """A block computes for long with no load in flight, so it asks L2 for the state of a later one."""
            if v.ahead:
                exists = cute.arch.grid_dim()[0] - block > v.ahead
                later = Sequence(self, block + Int32(exists) * v.ahead, arguments, bounds, divisors, strides)
                Shares(v, later.tensors(), bounds, later.group.band).state(0, later.slot).prefetch(
                    exists & later.is_used
                )

        def pad() -> None:
            repeat((sequence.count + rows.window.length - 1) // rows.window.length, rows.write_zeros)

        either(sequence.is_used, lambda: rows.scan(look_ahead), pad)
