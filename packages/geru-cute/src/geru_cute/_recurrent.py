"""The `recurrent` family: steps, scans that go token by token, and updates with `reduce`.

A group of threads owns some rows of the caller's matrix, and makes up to three passes along them. The first sums the
norms, the second the product with the probe, and the last updates the rows and reduces them for the row outputs.
"""

from collections.abc import Callable, Sequence
from typing import Any

from cutlass import Boolean, Int32, Int64, cute

from geru.toolkit import Formula, RecurrentSpec
from geru_cute._blocks import Entry, Group
from geru_cute._kernel import BaseKernel, either, repeat, when
from geru_cute._memory import Coord, Results
from geru_cute._primitives import PART_TYPES, TABLE, evaluate
from geru_cute._reduction import OutputFragment, RowFragment, Totals, reduction_buffer, rows_of_a_thread, thread_bits


class StepKernel(BaseKernel[RecurrentSpec]):
    """A block makes its passes once."""

    @cute.kernel
    def kernel(self, arguments: Any, bounds: Any, divisors: Any, strides: Any) -> None:
        self.run(arguments, bounds, divisors, strides)

    def run(self, arguments: Any, bounds: Any, divisors: Any, strides: Any) -> None:
        spec, block, buffer = self.spec, cute.arch.block_idx()[0], reduction_buffer(self.spec)

        def rows_of(block: Int32) -> RowTile:
            group = Group(block, divisors, spec.tile.threads, spec.groups_per_block)
            matrices = self.matrices(arguments, list(map(Int64, bounds[:2])), group.batch, divisors, strides)
            return RowTile(spec, matrices, bounds, group, buffer)

        rows = rows_of(block)
        self.wait_for_previous_kernel()
        rows.apply_index()
        held = None if spec.looped else rows.hold()  # a short row is loaded once, and stays in registers
        if spec.prefetch_distance and not spec.looped:
            exists = cute.arch.grid_dim()[0] - block > spec.prefetch_distance
            later = rows_of(block + Int32(exists) * spec.prefetch_distance)
            later.apply_index()
            later.fragment(0).prefetch_tile(exists)
        rows.all_passes(held)


class ScanKernel(BaseKernel[RecurrentSpec]):
    """A block makes its passes once for each token of its entry."""

    @cute.kernel
    def kernel(self, arguments: Any, bounds: Any, divisors: Any, strides: Any) -> None:
        self.run(arguments, bounds, divisors, strides)

    def run(self, arguments: Any, bounds: Any, divisors: Any, strides: Any) -> None:
        spec, tile, tokens, real = self.spec, self.spec.tile, self.spec.tokens, PART_TYPES[self.spec.real]
        assert tokens is not None
        buffer = reduction_buffer(spec)
        registers = cute.make_rmem_tensor((tile.vector, tile.rows_per_thread, spec.tensors[0].parts), real)
        self.wait_for_previous_kernel()
        group = Group(cute.arch.block_idx()[0], divisors, tile.threads, spec.groups_per_block)
        entry = Entry(self, tokens, group, arguments, bounds, divisors, strides)

        def at_token(number: Any) -> ScanRowTile:
            return ScanRowTile(spec, entry, number, bounds, buffer, registers)

        def one_token(number: Int32) -> None:
            rows = at_token(number)
            slot = None if tokens.store is None else Int64(rows.matrices[tokens.store][0, 0])
            rows.all_passes(None if spec.looped else rows.hold())
            if slot is not None and tokens.target is not None:
                rows.save(tokens.target, slot)

        def scan() -> None:
            at_token(0).restore(entry.slot)
            repeat(entry.count, one_token)
            if tokens.store is None and tokens.target is not None:
                at_token(0).save(tokens.target, entry.slot)

        def write_zeros(number: Int32) -> None:
            zeros = [real(0)] * len(spec.program.finish.results)
            at_token(number).write_row_outputs(lambda outputs: dict.fromkeys(outputs.coords, zeros))

        # The groups of a block all have the same number of tokens. Those with no state run the scan too, with their
        # accesses masked, so that every thread reaches the shuffles and the barriers.
        has_work = entry.is_used if spec.groups_per_block == 1 else entry.count > 0
        either(has_work, scan, lambda: repeat(entry.count, write_zeros))


class RowTile:
    """The rows of one group of threads. If they are longer than a tile, each pass loops along them."""

    def __init__(
        self, spec: RecurrentSpec, matrices: list[Any], bounds: Any, group: Group, buffer: cute.Pointer | None
    ) -> None:
        self.spec, self.matrices, self.group, self._buffer = spec, matrices, group, buffer
        *self._bounds, self.iterations, self._slots, self._pool_stride = map(Int64, bounds[:5])  # offsets need 64 bits
        #: Whether the slot that is read, and the one that is written, are inside the pool.
        self.is_used = self.is_stored = Boolean(True)

    def _size(self, has_rows: Boolean) -> list[Int64]:
        """The size on each axis. A group past the end or a padding entry has no rows, and so touches no state."""
        size, kept = list(self._bounds), 1 - self.spec.reduced_axis
        size[kept] = TABLE["where"](has_rows & self.group.exists, size[kept], Int64(0))
        return size

    def _position(self, along_row: Any) -> tuple[Any, Any]:
        return (self.group.row_tile, along_row) if self.spec.reduced_axis else (along_row, self.group.row_tile)

    def at_slot(self, slot: Int64, pool: int = 0) -> tuple[cute.Tensor, Boolean]:
        """The state in that slot of the operand at position `pool`, and whether there is such a slot."""
        state = self.matrices[pool]
        start = state.iterator + slot * self._pool_stride * self.spec.tensors[0].parts
        return cute.make_tensor(start, state.layout), (slot >= 0) & (slot < self._slots)

    def apply_index(self) -> None:
        """Move to the slots of the pool that a step reads and writes, if it has an index."""
        spec, matrices = self.spec, self.matrices
        if spec.index is not None:
            state, self.is_used = self.at_slot(Int64(matrices[spec.index][0, 0]))
            if spec.out is not None and spec.store is not None:
                matrices[spec.out], self.is_stored = self.at_slot(Int64(matrices[spec.store][0, 0]))
            elif spec.out is not None:
                matrices[spec.out] = state
            matrices[0] = state

    def fragment(self, iteration: Any) -> RowFragment:
        size, position = self._size(self.is_used), self._position(self.group.split * self.iterations + iteration)
        return RowFragment(self.spec, self.matrices, size, position, self.group.thread)

    def fetch(self, fragment: RowFragment, inputs: tuple[int, ...]) -> Callable[[Coord, int, int], Any]:
        return fragment.fetch(inputs)

    def hold(self) -> tuple[RowFragment, Any]:
        """For a kernel that is not looped: the thread's only fragment, and what reads its inputs in every pass."""
        spec, program, fragment = self.spec, self.spec.program, self.fragment(0)
        if spec.reduce_scatter_width > 1:  # a thread finishes few of its rows, and loads the inputs for those later
            return fragment, self.fetch(fragment, spec.inputs_of(program.norms, program.probe, program.main))
        return fragment, self.fetch(fragment, spec.inputs)

    def store(self, fragment: RowFragment, results: Results) -> None:
        out = self.spec.out
        assert out is not None
        if self.spec.store is None:
            fragment.store(out, results)
        else:
            when(self.is_stored, lambda: fragment.store(out, results))

    def all_passes(self, held: tuple[RowFragment, Any] | None) -> None:
        """`held` is what `hold` gave, or None if the kernel is looped."""
        spec, program, rows = self.spec, self.spec.program, rows_of_a_thread(self.spec)
        norms, probed = [], None
        if program.norms.results:  # a norm is the same for every row, so a thread works it out for just one
            of_norms = self._one_pass(held, program.norms, Totals(spec, program.norm_reductions, 1))
            norms = [of_norms.of_own_rows((0, 0), k) for k in range(len(program.norm_reductions))]
        if program.probe.results:
            of_probe = self._one_pass(held, program.probe, Totals(spec, program.probe_reductions, rows), norms)
            probed = of_probe.of_all_rows()
        totals = self._one_pass(held, program.main, Totals(spec, program.reductions, rows), norms, probed)

        def finish(outputs: OutputFragment) -> Results:
            read = held[1] if held and spec.reduce_scatter_width == 1 else outputs.fetch(spec.finish_inputs)
            results = evaluate(program.finish, spec.real, outputs.coords, read, totals.of_own_rows)
            zero = PART_TYPES[spec.real](0)
            return {coord: [TABLE["where"](self.is_used, r, zero) for r in own] for coord, own in results.items()}

        self.write_row_outputs(finish)

    def _one_pass(
        self, held: Any, formula: Formula, totals: Totals, norms: Sequence[Any] = (), probed: Any = None
    ) -> Totals:
        """Evaluate the formula along the rows, and reduce its terms. Any results before those are the new matrix."""
        spec, distance = self.spec, self.spec.prefetch_distance

        def visit(fragment: RowFragment, read: Any) -> None:
            coords = [coord for coord in fragment.coords if coord[1 - spec.reduced_axis] in totals.rows]
            results = evaluate(formula, spec.real, coords, read, probed, norms)
            if len(formula.results) > 2 * len(totals.reductions):
                self.store(fragment, results)
            totals.add(fragment, results)

        def one_iteration(iteration: Int64) -> None:
            # Warps that drift apart would write their parts of a cache line at different times, at half the speed.
            if not spec.tile.vectorized:
                cute.arch.sync_threads()
            if distance:
                later = self.fragment(iteration + distance)
                later.prefetch_tile(later.is_wanted(0) & (iteration + distance < self.iterations))
            fragment = self.fragment(iteration)
            visit(fragment, self.fetch(fragment, spec.inputs_of(formula)))

        if held:
            visit(*held)
        else:
            repeat(Int32(self.iterations), lambda iteration: one_iteration(Int64(iteration)))
        totals.combine(self._buffer)
        return totals

    def write_row_outputs(self, values: Callable[[OutputFragment], Results]) -> None:
        """Write those values to the row outputs. The first of the threads that have a row's total does it."""
        spec, (first, end) = self.spec, thread_bits(self.spec)

        def write() -> None:
            at = (0, self.group.split) if spec.reduced_axis else (self.group.split, 0)
            matrices = [cute.domain_offset(at, m) if k in spec.row_outputs else m for k, m in enumerate(self.matrices)]
            size, position = self._size(Boolean(True)), self._position(Int64(0))
            outputs = OutputFragment(spec, matrices, size, position, self.group.thread)
            results = values(outputs)
            for number, k in enumerate(spec.row_outputs):
                outputs.store(k, results, number)

        when(cute.arch.thread_idx()[0] & (end - first * spec.reduce_scatter_width) == 0, write)


class ScanRowTile(RowTile):
    """The rows at one token of a scan.

    The state is in `registers`, or for long rows in scratch memory, where a thread reads only what it wrote itself.
    """

    def __init__(
        self,
        spec: RecurrentSpec,
        entry: Entry,
        token: Any,
        bounds: Any,
        buffer: cute.Pointer | None,
        registers: cute.Tensor,
    ) -> None:
        super().__init__(spec, entry.matrices(token), bounds, entry.group, buffer)
        if spec.groups_per_block > 1:
            self.is_used = entry.is_used
        self._state, self._registers, self._parts = entry.tokens.state, registers, range(spec.tensors[0].parts)

    def fetch(self, fragment: RowFragment, inputs: tuple[int, ...]) -> Callable[[Coord, int, int], Any]:
        """What reads those inputs, and the state as it is now."""
        read = fragment.fetch(inputs)
        if self.spec.looped:
            return read
        state = {(c, part): self._registers[(*c, part)] for c in fragment.coords for part in self._parts}
        return lambda coord, k, part: state[coord, part] if k == self._state else read(coord, k, part)

    def store(self, fragment: RowFragment, results: Results) -> None:
        if self.spec.looped:
            return fragment.store(self._state, results)
        for coord, values in results.items():
            for part in self._parts:
                self._registers[(*coord, part)] = values[part]

    def _copy(self, source: int, write: Callable[[RowFragment, Results], None]) -> None:
        def one_iteration(iteration: Any) -> None:
            fragment = self.fragment(iteration)
            is_in_memory = source < len(self.spec.tensors)
            read = fragment.fetch([source]) if is_in_memory else self.fetch(fragment, ())
            write(fragment, {coord: [read(coord, source, part) for part in self._parts] for coord in fragment.coords})

        if self.spec.looped:
            repeat(Int32(self.iterations), lambda iteration: one_iteration(Int64(iteration)))
        else:
            one_iteration(0)

    def restore(self, slot: Int64) -> None:
        """Take the state from that slot of the pool."""
        self.matrices[0] = self.at_slot(slot)[0]
        self._copy(0, self.store)

    def save(self, target: int, slot: Int64) -> None:
        """Write the state to that slot of the operand at position `target`, if there is such a slot."""
        # That operand is the pool that was read. If the compiler can see this, it keeps the addresses of `restore` in
        # registers while the tokens pass, which pays unless every element has its own.
        self.matrices[target], exists = self.at_slot(slot, 0 if self.spec.tile.vectorized else target)
        when(exists, lambda: self._copy(self._state, lambda fragment, values: fragment.store(target, values)))
