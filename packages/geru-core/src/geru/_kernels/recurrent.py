"""The `recurrent` family, for calls that sum along the caller's rows: steps, scans and updates with `reduce`.

A few long rows are split, so that every multiprocessor has work. The blocks of one launch cannot wait for each other,
so each leaves its totals in the workspace, and another launch combines those. A step uses some sums before it can go
on, and then has such a pair of launches for each of its passes.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from geru._base.positions import OUT, A
from geru._base.symbolic import maximum
from geru._ir.program import inputs_of, only_finish, passes_apart, with_input_moved, without_finish
from geru._kernels.job import Job, KernelLaunch
from geru._kernels.row_tiles import Block, RecurrentConfig, RowTiles
from geru._kernels.sizes import ceil_div, check_grid, divisors, needs_64_bits
from geru._kernels.space import Space, Tensor
from geru._kernels.specs import Deferral, LaunchArgs, RecurrentSpec, TensorSpec, Tokens
from geru._ops.deferred_step import DeferredStep
from geru._ops.engine_slots import STORE_LAST
from geru._ops.problem import Problem
from geru._ops.recipe import Shape, parse

#: Rows are split until there are `ENOUGH_BLOCKS`, or each block's loop has only `LEAST_ITERATIONS`.
ENOUGH_BLOCKS = 2048
LEAST_ITERATIONS = 4
#: A step that is split needs more launches, and cannot find its rows in L2 the second time. So each of its blocks takes
#: at least this many bytes, and it has at least this many splits or just one.
LEAST_BYTES_OF_A_STEP = 64 << 10
LEAST_SPLITS_OF_A_STEP = 4


def candidates(job: Job) -> list[RecurrentConfig]:
    return RowTiles(*in_kernel_order(job)).candidates()


def launches(job: Job, config: RecurrentConfig) -> list[KernelLaunch]:
    if 0 in job.space.shape[:-1] or not job.program.main.results:
        return []
    if parse(job.problem.recipe).has_tokens:
        return [_scan(job, config)]
    program, splits = job.program, _splits(job, config)
    if splits > 1 and (program.norms.results or program.probe.results):
        return _pass_by_pass(job, config)
    if splits > 1 and program.reductions:
        return _split_and_combined(job, config, splits)
    return [_step(job, config, splits)]


def in_kernel_order(job: Job) -> tuple[Job, int]:
    """The job with the finer of the matrix's two axes first, and which of those two is summed."""
    parsed = parse(job.problem.recipe)
    space = _with_tokens_and_entries(job) if parsed.has_tokens else job.space
    shape, strides = space.shape, space.strides[A if job.out is None else job.out]
    summed, *others = reversed(range(len(shape)))
    if not parsed.operation.batch_invariant:  # then any axis can stand for the rows, and the finest does best
        others.sort(key=lambda axis: (shape[axis] == 1, abs(strides[axis])))
    kept, *batch = others
    is_along = shape[summed] > 1 and (shape[kept] == 1 or abs(strides[summed]) <= abs(strides[kept]))
    order = [summed, kept, *batch] if is_along else [kept, summed, *batch]
    return replace(job, space=space.permuted(order)), 0 if is_along else 1


def _with_tokens_and_entries(job: Job) -> Space:
    """A scan's space, with an axis of tokens and then one of entries. The call may have just the first."""
    space, parsed = job.space, parse(job.problem.recipe)
    if parsed.offsets is None:
        return space.permuted([0, 3, 1, 2]) if len(space.shape) == 3 else space

    deferral = tokens_of(job).deferral
    counts = (deferral.at.row_counts, deferral.at.column_counts) if deferral else ()

    def with_both(position: int, tensor: Tensor) -> Tensor:
        first, *others = tensor.strides
        if len(others) == len(space.shape):  # the updates in a buffer have both already
            return tensor
        spans = parsed.roles[position].spans if position in parsed.indices else None
        if spans == "table":  # and so has this
            return tensor._replace(strides=(first, *others, 0))
        is_by_entry = position in (A, OUT, *counts) or spans in ("index", "bounds")
        return tensor._replace(strides=(0, first, *others) if is_by_entry else (first, 0, *others))

    bounds = job.problem.operands[parsed.offsets]
    assert bounds is not None
    shape = space.shape[0], bounds.shape[0] - 1, *space.shape[1:]
    return Space(shape, tuple(with_both(*each) for each in enumerate(space.tensors)))


def _tile_counts(space: Space, extents: Sequence[int]) -> list[int]:
    return [maximum(1, ceil_div(size, extent)) for size, extent in zip(space.shape[:2], extents, strict=True)]


def is_even(space: Space, extents: Sequence[int]) -> bool:
    return all(size > 0 and size % extent == 0 for size, extent in zip(space.shape[:2], extents, strict=True))


def _args(job: Job, groups: int, grid: Sequence[int], bounds: Shape, strides: Sequence[Shape]) -> LaunchArgs:
    blocks = ceil_div(math.prod(grid), groups)
    check_grid(blocks * groups, job.device)
    return LaunchArgs(blocks, (*job.space.shape[:2], *bounds), divisors(grid), tuple(strides))


def _tensor_specs(job: Job, block: Block) -> list[TensorSpec]:
    tensors = job.space.tiled_specs(block.tile.run, block.tile.vectorized)
    for k in job.row_outputs:  # they are written an element at a time, and always masked
        tensors[k] = TensorSpec(tensors[k].dtype, tuple(range(len(job.space.shape))), per_element=True, per_row=True)
    return tensors


def _step(job: Job, config: RecurrentConfig, splits: int = 1) -> KernelLaunch:
    """One launch. With several splits, the row outputs get a value for each, along the summed axis."""
    job, reduced = in_kernel_order(job)
    space, block = job.space, RowTiles(job, reduced).block(config)
    extents = block.tile.n, block.tile.m
    counts = _tile_counts(space, extents)

    strides, pool = list(space.strides), (0, 0)
    if job.index is not None:
        pool = job.problem.a.shape[0], strides[A][-1] if job.is_pooled else 0
        for k in space.matrices if job.is_pooled else ():  # the index moves them, so the batch coordinate must not
            strides[k] = (*strides[k][:-1], 0)
    grid, iterations = [counts[1 - reduced], splits, *space.shape[2:]], ceil_div(counts[reduced], splits)
    args = _args(job, block.groups_per_block, grid, (iterations, *pool), strides)
    spec = RecurrentSpec(
        reduced_axis=reduced,
        even=block.groups_per_block == 1 and is_even(space, extents) and counts[reduced] % splits == 0,
        int64_indexing=needs_64_bits(args),
        row_outputs=job.row_outputs,
        index=job.index,
        store=job.store,
        **block._asdict(),
        **job.spec_fields(_tensor_specs(job, block)),
    )
    return KernelLaunch(spec, args, space.tensors)


def _scan(job: Job, config: RecurrentConfig) -> KernelLaunch:
    job, reduced = in_kernel_order(job)
    block, tokens = RowTiles(job, reduced).block(config), tokens_of(job)
    extents, tensors, space = (block.tile.n, block.tile.m), _tensor_specs(job, block), job.space
    if block.looped:  # between tokens the state waits in scratch memory
        axes = range(len(space.shape) - 1)
        scratch = job.workspace.allocate((*space.shape[:-1], 1), axes, job.problem.arithmetic)
        space = space.with_tensor(tokens.state, scratch)
        tensors.append(TensorSpec(scratch.dtype, tuple(axes), per_element=True, per_row=True))
    program = with_input_moved(job.program, A, tokens.state)
    job = replace(job, space=space, program=program, out=tokens.state if block.looped else None)
    args = scan_args(job, reduced, extents, block.groups_per_block)
    spec = RecurrentSpec(
        reduced_axis=reduced,
        even=block.groups_per_block == 1 and is_even(space, extents),
        int64_indexing=needs_64_bits(args),
        row_outputs=job.row_outputs,
        tokens=tokens,
        **block._asdict(),
        **job.spec_fields(tensors),
    )
    return KernelLaunch(spec, args, space.tensors)


def deferral_of(problem: Problem) -> Deferral | None:
    """What a step or a scan does with the buffer of a deferred matrix. Any other call gives None."""
    if not isinstance(operation := parse(problem.recipe).operation, DeferredStep):
        return None
    at = operation.positions(len(problem.operands))
    decays = problem.operands[at.pending.decays]
    assert decays is not None
    return Deferral(kind=operation.kind, capacity=int(decays.shape[0]), at=at, is_step=not operation.plain.has_tokens)


def tokens_of(job: Job) -> Tokens:
    parsed, deferral = parse(job.problem.recipe), deferral_of(job.problem)
    target = OUT if parsed.writes_matrix else None
    at = {role.name: k for k, role in enumerate(parsed.roles)}
    return Tokens(
        state=len(job.space.tensors),
        target=target,
        index=job.index,
        store=job.store,
        offsets=parsed.offsets,
        accepted=at.get("accepted"),
        index_width=at.get("index_width"),
        store_width=at.get("store_width"),
        stores_last=STORE_LAST in parsed.parts,
        deferral=deferral,
    )


def scan_args(job: Job, reduced: int, extents: Sequence[int], groups: int = 1) -> LaunchArgs:
    """For a job in the kernel's order. `extents` are a tile's columns and rows."""
    space, pool = job.space, job.problem.a.shape
    counts, (*batch, entries, tokens) = _tile_counts(space, extents), space.shape[2:]
    # Packed tokens have two more entries, for the tokens that none owns: see `Tokens.offsets`.
    padding = 2 * (parse(job.problem.recipe).offsets is not None)
    bounds = counts[reduced], pool[0] if len(pool) > 2 else 1, space.strides[A][-2], tokens, entries
    strides = [(*own[:-2], 0, 0) if k in (A, OUT) else own for k, own in enumerate(space.strides)]
    return _args(job, groups, [counts[1 - reduced], 1, *batch, entries + padding, 1], bounds, strides)


def _splits(job: Job, config: RecurrentConfig) -> int:
    """Into how many parts each row is split. A step ignores its batch, or its bits would depend on that."""
    job, reduced = in_kernel_order(job)
    space, block = job.space, RowTiles(job, reduced).block(config)
    if not block.looped:
        return 1
    counts, is_step = (
        _tile_counts(space, (block.tile.n, block.tile.m)),
        parse(job.problem.recipe).operation.batch_invariant,
    )
    least = (
        ceil_div(LEAST_BYTES_OF_A_STEP, block.tile.n * block.tile.m * space.itemsize) if is_step else LEAST_ITERATIONS
    )
    wanted = ceil_div(ENOUGH_BLOCKS, counts[1 - reduced] * (1 if is_step else math.prod(space.shape[2:])))
    splits = ceil_div(counts[reduced], maximum(least, ceil_div(counts[reduced], wanted)))
    return 1 if splits < (LEAST_SPLITS_OF_A_STEP if is_step else 2) else splits


def _with_totals(job: Job, space: Space, shapes: Sequence[Shape]) -> tuple[Space, tuple[int, ...]]:
    """The space with an array of the workspace for each shape, and their positions."""
    first = len(space.tensors)
    for position, shape in enumerate(shapes, first):
        *batch, m, n = range(len(shape))
        finer = [m, n] if shape[m] > shape[n] else [n, m]  # the longer axis, for whole cache lines in both launches
        space = space.with_tensor(position, job.workspace.allocate(shape, finer + batch[::-1], job.real))
    return space, tuple(range(first, first + len(shapes)))


def _split_and_combined(job: Job, config: RecurrentConfig, splits: int) -> list[KernelLaunch]:
    program, shape = job.program, (*job.space.shape[:-1], splits)
    space, partials = _with_totals(job, job.space, [shape] * len(program.reductions))
    first = replace(job, space=space, program=without_finish(program), row_outputs=partials)

    # The sums of a padding entry are zeros. Only a finish that adds to them needs to know which entries those are.
    index = [job.index] if job.index is not None and inputs_of(program.finish) else []
    positions = [*partials, *inputs_of(program.finish), *job.row_outputs, *index]
    combining = job.derived(
        Space(shape, tuple(space.tensors[k] for k in positions), matrices=(A,)),
        only_finish(program, positions),
        out=None,
        row_outputs=tuple(map(positions.index, job.row_outputs)),
        index=len(positions) - 1 if index else None,
        is_pooled=False,
    )
    return [_step(first, config, splits), _step(combining, job.first_supported(candidates(combining)))]


def _pass_by_pass(job: Job, config: RecurrentConfig) -> list[KernelLaunch]:
    """A step whose passes are launched one by one. The totals of the first two go through the workspace."""
    program, (*batch, m, _) = job.program, job.space.shape
    of_norms, of_probe, of_main = passes_apart(program, len(job.space.tensors))
    space, norms = _with_totals(job, job.space, [(*batch, 1, 1)] * len(program.norm_reductions))
    space, probed = _with_totals(job, space, [(*batch, m, 1)] * len(program.probe_reductions))

    # A norm is the same for every row, so its pass takes one row, and reads no matrix.
    unread = Tensor(space.tensors[A].pick, (0,) * len(space.shape), job.real)
    passes = [
        job.derived(space.with_size(-2, 1).with_tensor(A, unread), of_norms, None, row_outputs=norms),
        replace(job, space=space, program=of_probe, out=None, store=None, row_outputs=probed),
        replace(job, space=space, program=of_main),
    ]
    return [launch for own in passes for launch in launches(own, config)]
