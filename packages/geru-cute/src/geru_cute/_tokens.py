"""The "tokens" walk. A block owns some lines of one state, and makes its passes along them for each token in turn."""

from collections.abc import Callable
from typing import Any

from cutlass import Int32, Int64, cute

from geru.toolkit import Variant
from geru_cute._entries import Sequence
from geru_cute._memory import Coord, Results
from geru_cute._passes import Band
from geru_cute._primitives import PART_TYPES
from geru_cute._shared import Shared
from geru_cute._tile import Tile
from geru_cute._walk import Walk, either, repeat, when


class Token(Band):
    """The band at one token. The state is in `registers`, or for long lines in scratch memory.

    There a thread reads only what it has written itself.
    """

    def __init__(
        self, v: Variant, sequence: Sequence, number: Any, bounds: Any, shared: Shared, registers: cute.Tensor
    ) -> None:
        super().__init__(v, sequence.matrices(number), bounds, sequence.group, shared)
        assert v.tokens is not None
        if v.stack > 1:
            self.is_used = sequence.is_used
        self._state, self._registers, self._parts = v.tokens.state, registers, range(v.slots[0].parts)

    def fetch(self, tile: Tile, inputs: tuple[int, ...]) -> Callable[[Coord, int, int], Any]:
        """What reads those inputs, and the state as it is now."""
        read = tile.fetch(inputs)
        if self.v.looped:
            return read
        state = {(c, part): self._registers[(*c, part)] for c in tile.coords for part in self._parts}
        return lambda coord, k, part: state[coord, part] if k == self._state else read(coord, k, part)

    def store(self, tile: Tile, results: Results) -> None:
        if self.v.looped:
            return tile.store(self._state, results)
        for coord, values in results.items():
            for part in self._parts:
                self._registers[(*coord, part)] = values[part]

    def _copy(self, source: int, write: Callable[[Tile, Results], None]) -> None:
        def one_chunk(chunk: Any) -> None:
            tile = self.tile(chunk)
            is_in_memory = source < len(self.v.slots)
            read = tile.fetch([source]) if is_in_memory else self.fetch(tile, ())
            write(tile, {coord: [read(coord, source, part) for part in self._parts] for coord in tile.coords})

        repeat(Int32(self.chunks), lambda chunk: one_chunk(Int64(chunk))) if self.v.looped else one_chunk(0)

    def restore(self, slot: Int64) -> None:
        self.matrices[0] = self.at_slot(slot)[0]
        self._copy(0, self.store)

    def save(self, target: int, slot: Int64) -> None:
        # The target is the pool that was read. If the compiler can see that, it keeps the addresses of `restore` in
        # registers while the tokens pass, which pays unless every element has its own.
        self.matrices[target], exists = self.at_slot(slot, 0 if self.v.packed else target)
        when(exists, lambda: self._copy(self._state, lambda tile, values: tile.store(target, values)))


class TokenLoop(Walk):
    @cute.kernel
    def kernel(self, arguments: Any, bounds: Any, divisors: Any, strides: Any) -> None:
        self.run(arguments, bounds, divisors, strides)

    def run(self, arguments: Any, bounds: Any, divisors: Any, strides: Any) -> None:
        v, tokens, shared, real = self.variant, self.variant.tokens, Shared(self.variant), self.variant.real
        assert tokens is not None
        registers = cute.make_rmem_tensor((v.vector, v.unroll, v.slots[0].parts), PART_TYPES[real])
        self.wait_for_previous_kernel()
        sequence = Sequence(self, cute.arch.block_idx()[0], arguments, bounds, divisors, strides)

        def token(number: Any) -> Token:
            return Token(v, sequence, number, bounds, shared, registers)

        def one_token(number: Int32) -> None:
            band = token(number)
            slot = None if tokens.store is None else Int64(band.matrices[tokens.store][0, 0])
            band.all_passes(None if v.looped else band.hold())
            if slot is not None and tokens.target is not None:
                band.save(tokens.target, slot)

        def scan() -> None:
            token(0).restore(sequence.slot)
            repeat(sequence.count, one_token)
            if tokens.store is None and tokens.target is not None:
                token(0).save(tokens.target, sequence.slot)

        def write_zeros(number: Int32) -> None:
            zeros = [PART_TYPES[real](0)] * len(v.program.finish.results)
            token(number).write_lines(lambda ends: dict.fromkeys(ends.coords, zeros))

        # The groups of a stack all have the same tokens. They keep in step, so those with no state go along.
        has_work = sequence.is_used if v.stack == 1 else sequence.count > 0
        either(has_work, scan, lambda: repeat(sequence.count, write_zeros))
