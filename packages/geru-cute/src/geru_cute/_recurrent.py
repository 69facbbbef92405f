"""The `recurrent` family: steps, scans that go token by token, and updates with `reduce`.

A group of threads owns some rows of the state `S`, so every sum that a row needs stays inside the group. Matrices are
the caller's `(rows, columns)`, whichever way they lie in memory. `mXs` is the list of all the operands, with `S` first.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import cutlass
from cutlass import Boolean, Int32, Int64, const_expr, cute

from geru.toolkit import Formula, RecurrentSpec
from geru_cute._blocks import Entry, Group
from geru_cute._fragment import Fragment, Partition, Registers
from geru_cute._kernel import Arguments, BaseKernel, each
from geru_cute._primitives import PRIMITIVES, Values, evaluate
from geru_cute._reduction import COMBINE, RowReducer
from geru_cute._types import TYPES, round_into, widened


class StepKernel(BaseKernel[RecurrentSpec]):
    """One token."""

    @cute.kernel
    def kernel(self, args: Arguments) -> None:
        spec, block, reducer = self.spec, cute.arch.block_idx()[0], RowReducer(self.spec)
        group = Group(spec, args, block)
        self.wait_for_previous_kernel()
        rows = self.rows_of(group, reducer)
        held = hold(rows)
        if const_expr(spec.prefetch_distance and not spec.looped):
            # This block will compute for long with no load in flight, so it asks L2 for the tile of a later one.
            exists = cute.arch.grid_dim()[0] - block > spec.prefetch_distance
            later = Group(spec, args, block + Int32(exists) * spec.prefetch_distance)
            prefetch(self.rows_of(later, reducer), 0, exists)
        step(rows, held)

    def rows_of(self, group: Group, reducer: RowReducer) -> "Rows":
        """With an index, `S` and `out` move to the slots of the pool that the group's entry reads and writes."""
        spec = self.spec
        mXs = each(group.tensors, lambda mX: mX[(None, None, *group.batch)])  # (M, N)
        if spec.index is None:
            return Rows(spec, group, reducer, mXs, spec.out)
        pool, slot = mXs[0], Int64(mXs[spec.index][0, 0])
        mXs[0], is_stored = group.at_slot(pool, slot), Boolean(True)
        if spec.out is not None and spec.store is not None:
            target = Int64(mXs[spec.store][0, 0])
            mXs[spec.out], is_stored = group.at_slot(pool, target), group.in_pool(target)
        elif spec.out is not None:
            mXs[spec.out] = mXs[0]
        return Rows(spec, group, reducer, mXs, spec.out, group.in_pool(slot), is_stored)


class ScanKernel(BaseKernel[RecurrentSpec]):
    """Several tokens. Between them the state stays in registers, or in scratch memory if its rows are long."""

    @cute.kernel
    def kernel(self, args: Arguments) -> None:
        spec, tokens = self.spec, self.spec.tokens
        group = Group(spec, args, cute.arch.block_idx()[0])
        self.wait_for_previous_kernel()
        entry = Entry(tokens, args, group)
        first = self.rows_of(group, entry)

        # The groups of a block all have the same number of tokens. Those with no state run the scan too, with their
        # accesses masked, so that every thread reaches the shuffles and the barriers.
        if entry.is_used if const_expr(spec.groups_per_block == 1) else entry.count > 0:
            copy_state(at_slot(first, 0, entry.slot), 0, tokens.state)
            for token in cutlass.range(entry.count, unroll=1):
                rows = at_token(first, entry, token)
                slot = Int64(rows.mXs[tokens.store][0, 0]) if const_expr(tokens.store is not None) else entry.slot
                step(rows, hold(rows))
                if const_expr(tokens.store is not None):
                    save_state(first, slot)
            if const_expr(tokens.store is None):
                save_state(first, entry.slot)
        else:
            for token in cutlass.range(entry.count, unroll=1):
                write_outputs(replace(at_token(first, entry, token), is_used=False), None, None)

    def rows_of(self, group: Group, entry: Entry) -> "Rows":
        """At the entry's first token."""
        spec, tokens = self.spec, self.spec.tokens
        assert tokens is not None
        is_used = entry.is_used if spec.groups_per_block > 1 else True
        rows = at_token(Rows(spec, group, RowReducer(spec), [], tokens.state, is_used), entry, 0)
        if spec.looped:
            return rows
        dtype = spec.tensors[0].dtype if spec.tensors[0].parts == 2 else spec.real
        return replace(rows, in_registers={tokens.state: partition_of(rows).registers(TYPES[str(dtype)])})


@dataclass(frozen=True)
class Rows:
    """A group's rows, at one token. They fit in one tile, unless the kernel is `looped`."""

    spec: RecurrentSpec
    group: Group
    reducer: RowReducer
    #: The operands, as matrices.
    mXs: list[Any]
    #: The position of the operand that takes the new state, if any does.
    out: int | None
    #: Whether the slot that is read, and the one that is written, are inside the pool.
    is_used: Any = True
    is_stored: Any = True
    #: The state of a scan, if it stays in registers.
    in_registers: Registers = field(default_factory=dict)


def step(rows: Rows, held: Registers | None) -> None:
    """The recurrence, in up to three passes along the rows. Core's formulas do the arithmetic on each element."""
    program, reducer = rows.spec.program, rows.reducer

    # norms = |y|², |query|², for lazy vectors that are normalised. They are the same in every row.
    partials = one_pass(rows, held, program.norms, program.norm_reductions, (), ())
    norms = [reducer.all_reduce(partial[0, None].reshape((1, 1)), "sum") for partial in partials]

    # probed = (decay * S) @ probe
    partials = one_pass(rows, held, program.probe, program.probe_reductions, (), norms)
    probed = [reducer.all_reduce(partial, "sum") for partial in partials]

    # S = decay * S + alpha * (x - probed) yᵀ, and totals = S @ query
    partials = one_pass(rows, held, program.main, program.reductions, probed, norms)
    totals = list(map(reducer.reduce, partials, program.reductions))

    # out = (totals + skip) * gate
    write_outputs(rows, held, totals)


@cute.jit
def one_pass(rows: Any, held: Any, formula: Any, reductions: Any, probed: Any, norms: Any) -> list[Values]:
    """Evaluate a formula along the rows. For each reduction, returns the thread's own part of each row's total."""
    spec = rows.spec
    partials = [identity(rows, op) for op in reductions]  # (rows, 1)
    if const_expr(len(formula.results) > 0):
        for iteration in cutlass.range(iterations_of(rows), unroll=1):
            if const_expr(spec.looped and not spec.tile.vectorized):
                # Warps that drift apart would write their parts of a cache line at different times, at half the speed.
                cute.arch.sync_threads()
            if const_expr(spec.looped and spec.prefetch_distance):
                later = iteration + spec.prefetch_distance
                prefetch(rows, later, later < iterations_of(rows))
            fragment = fragment_of(rows, iteration)
            inputs = load(rows, fragment, spec_inputs(spec, formula)) if const_expr(held is None) else held
            results = evaluate(spec, formula, inputs, probed, norms)  # each (rows, columns)

            # The results are any new state, and then a term and a factor for each reduction.
            first_term = len(results) - 2 * len(reductions)
            if const_expr(first_term > 0):
                store(rows, fragment, rows.out, results[:first_term])
            for k in cutlass.range_constexpr(len(reductions)):
                accumulate(partials[k], reductions[k], *results[first_term + 2 * k :][:2], fragment)
    return [partial.load() for partial in partials]


def spec_inputs(spec: RecurrentSpec, formula: Formula) -> tuple[int, ...]:
    return spec.inputs_of(formula)


def identity(rows: Rows, op: str) -> cute.Tensor:
    partial = cute.make_rmem_tensor((partition_of(rows).shape[0], 1), TYPES[rows.spec.real])
    partial.fill(rows.spec.program.identity(op))
    return partial


def accumulate(partial: cute.Tensor, op: str, term: Values, factor: Values, fragment: Fragment) -> None:
    """Add in the fragment's columns, in their order. A sum takes each product in one fused instruction."""
    total, shape = partial.load(), fragment.partition.shape
    term, factor = term.broadcast_to(shape), factor.broadcast_to(shape)
    for j, inside in enumerate(fragment.has_column):
        term_j, factor_j = term[None, j].reshape(total.shape), factor[None, j].reshape(total.shape)
        more = PRIMITIVES["fma"](term_j, factor_j, total) if op == "sum" else COMBINE[op](total, term_j)
        total = cute.where(cute.full(total.shape, inside, Boolean), more, total)
    partial.store(total)


@cute.jit
def write_outputs(rows: Any, held: Any, totals: Any) -> None:
    """Finish each row's totals, and write them. With no totals, or for a padding entry, the outputs are zeros."""
    spec, group = rows.spec, rows.group
    if const_expr(len(spec.row_outputs) > 0):
        partition, is_first = rows.reducer.output_partition(group.thread)
        if is_first:
            finish(rows, held, totals, partition)


def finish(rows: Rows, held: Registers | None, totals: Sequence[Values] | None, partition: Partition) -> None:
    spec, group, tile_m = rows.spec, rows.group, partition_of(rows).tiler[0]
    first = group.row_tile * tile_m
    mXs = each(rows.mXs, lambda mX: cute.domain_offset((first, group.split), mX))  # each split has a column
    count = Int64(cutlass.min(group.size[0] - first, Int64(tile_m)))
    outputs = Fragment(spec, mXs, partition, (0, 0), (count, Int64(1)))
    outputs.has_row = [inside & group.exists for inside in outputs.has_row]
    zero = cute.full((1, 1), 0, TYPES[spec.real])
    results = [zero] * len(spec.program.finish.results)
    if totals is not None:
        inputs = held if held and spec.reduce_scatter_width == 1 else outputs.load(spec.finish_inputs)
        is_used = cute.full((1, 1), rows.is_used, Boolean)
        results = [PRIMITIVES["where"](is_used, r, zero) for r in evaluate(spec, spec.program.finish, inputs, totals)]
    for number, k in enumerate(spec.row_outputs):
        outputs.store(k, results[number : number + spec.tensors[k].parts])


def partition_of(rows: Rows) -> Partition:
    return Partition(rows.spec.tile, rows.group.thread, is_column_major=rows.spec.reduced_axis == 1)


def iterations_of(rows: Rows) -> Any:
    return Int32(rows.group.iterations) if rows.spec.looped else 1


def fragment_of(rows: Rows, iteration: Any, partition: Partition | None = None) -> Fragment:
    """The thread's part of the tile, with none of the masks that the spec makes needless."""
    spec, group = rows.spec, rows.group
    position = group.row_tile, group.split * group.iterations + Int64(iteration) if spec.looped else Int64(0)
    fragment = Fragment(spec, rows.mXs, partition or partition_of(rows), position, group.size)
    if spec.static_n:
        fragment.has_column[:-1] = [Boolean(True)] * (len(fragment.has_column) - 1)
    if spec.even:
        fragment.has_row, fragment.has_column = ([Boolean(True)] * count for count in fragment.partition.shape)
    fragment.has_row = [inside & group.exists & rows.is_used for inside in fragment.has_row]
    return fragment


def hold(rows: Rows) -> Registers | None:
    """Rows that fit in a tile are loaded once, and stay in registers through all the passes."""
    spec, program = rows.spec, rows.spec.program
    if spec.looped:
        return None
    # After a reduce-scatter a thread finishes only a few of its rows, and loads the inputs for those later.
    formulas = program.norms, program.probe, program.main, *[program.finish] * (spec.reduce_scatter_width == 1)
    return load(rows, fragment_of(rows, 0), spec.inputs_of(*formulas))


def load(rows: Rows, fragment: Fragment, positions: Sequence[int]) -> Registers:
    return fragment.load(k for k in positions if k not in rows.in_registers) | rows.in_registers


def store(rows: Rows, fragment: Fragment, k: int, parts: Sequence[Values]) -> None:
    if k in rows.in_registers:
        round_into(rows.in_registers[k], parts)
    else:
        fragment.store(k, parts, rows.is_stored)


def prefetch(rows: Rows, iteration: Any, wanted: Boolean) -> None:
    """Each thread asks for neighbouring elements, whether or not it will load them as a vector."""
    spec = rows.spec
    partition = Partition(replace(spec.tile, vectorized=True), rows.group.thread, spec.reduced_axis == 1)
    fragment_of(rows, iteration, partition).prefetch(wanted)


def at_token(rows: Rows, entry: Entry, token: Any) -> Rows:
    return replace(rows, mXs=each(entry.tensors, lambda mX: mX[None, None, Int64(token)]))


def at_slot(rows: Rows, k: int, slot: Int64) -> Rows:
    """With the pool at position `k` moved to that slot."""
    # That operand is the pool that was read. If the compiler can see this, it keeps the addresses of the first load in
    # registers while the tokens pass, which pays unless every element has its own.
    state = rows.group.at_slot(rows.mXs[0 if rows.spec.tile.vectorized else k], slot)
    return replace(rows, mXs=[state if position == k else mX for position, mX in enumerate(rows.mXs)])


@cute.jit
def copy_state(rows: Any, source: Any, destination: Any) -> None:
    for iteration in cutlass.range(iterations_of(rows), unroll=1):
        fragment = fragment_of(rows, iteration)
        store(rows, fragment, destination, widened(load(rows, fragment, [source])[source], TYPES[rows.spec.real]))


@cute.jit
def save_state(rows: Any, slot: Int64) -> None:
    """Write a scan's state to that slot of the pool, if the call writes states and there is such a slot."""
    tokens = rows.spec.tokens
    if const_expr(tokens.target is not None):  # noqa: SIM102 (this condition is static, and the next is not)
        if rows.group.in_pool(slot):
            copy_state(at_slot(rows, tokens.target, slot), tokens.state, tokens.target)
