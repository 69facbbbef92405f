"""The `chunk` family, for scans that can take several tokens at once on tensor cores.

Tensor cores must get the 16-bit arrays as they are stored: rounding a normalised key would cost too much accuracy. So
each of `y`, `probe` and `query` must be such an array times something that is the same all along a row.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from geru._base.positions import OUT, A
from geru._ir.program import inputs_of
from geru._ir.tape import LEAVES, Formula
from geru._kernels.job import Job, KernelConfig, KernelLaunch
from geru._kernels.recurrent import deferral_of, in_kernel_order, is_even, scan_args, tokens_of
from geru._kernels.sizes import blocks_that_fit, ceil_div, needs_64_bits, power_of_two
from geru._kernels.space import Space
from geru._kernels.specs import ChunkSpec, Deferral, TensorSpec, Tile
from geru._ops.problem import as_stored
from geru._ops.recipe import lower_arguments, parse

MOST_TOKENS = 8
#: The warps, the rows for each thread and the registers that tuning tries.
TUNED_BLOCKS = ((4, 2, 128), (4, 4, 168), (8, 2, 80), (1, 2, 168))
#: A lane has the decay of one pending update, and shared memory holds all their `ys`.
MOST_UPDATES, MOST_PENDING_ELEMENTS = 32, 4096
#: The elements in a vector of a 16-bit array. A row must have a whole number of those, and fit in registers.
VECTOR, SHORTEST_ROW, LONGEST_ROW = 8, 32, 256
#: The kinds of a value that is the same all along a row, and of one that is neither that nor a multiple of one array.
_UNIFORM, _NEITHER = -1, -2


@dataclass(frozen=True)
class ChunkConfig(KernelConfig):
    family = "chunk"
    warps: int
    rows_per_thread: int
    max_registers: int


PLAIN = ChunkConfig(4, 2, 128)


def candidates(job: Job) -> list[ChunkConfig]:
    """None if the scan must go token by token. That does not depend on the batch, and nor do any config's bits."""
    if not (arithmetic := _arithmetic(job)):
        return []
    others = (ChunkConfig(warps, rows, registers) for warps, rows, registers in TUNED_BLOCKS)
    return list(dict.fromkeys([_best(job, arithmetic["decays_by_column"]), *others]))


def _best(job: Job, decays_by_column: bool) -> ChunkConfig:
    """From sweeps on an H100 and an H200. A block waits long for memory, so as many should fit as can without spilling.

    Four rows for each thread halve a warp's share of the work on the vectors, which counts unless memory is the limit.
    """
    (ordered, is_column_major), deferral = in_kernel_order(job), deferral_of(job.problem)
    rows = math.prod(ordered.space.shape[:-1]) // job.space.shape[-1]
    is_large, is_narrow = rows > 1024 * job.device.processors, job.space.itemsize == 2
    if rows <= 128 * job.device.processors:  # all the blocks fit at once
        return ChunkConfig(4, 2, 168)
    if is_column_major:
        return PLAIN
    if _is_looped(job):
        return ChunkConfig(4, 4, 168) if is_large else PLAIN
    if decays_by_column:
        return ChunkConfig(2, 4, 168) if not is_narrow else ChunkConfig(4, 4, 128) if is_large else PLAIN
    if job.store is not None or (deferral is None and parse(job.problem.recipe).writes_matrix):
        return PLAIN
    if is_narrow:
        return ChunkConfig(4, 4, 96) if is_large else ChunkConfig(4, 2, 80)
    has_wide_buffer = deferral is not None and job.space.tensors[deferral.at.pending.xs].itemsize > 2
    return PLAIN if has_wide_buffer else ChunkConfig(4, 2, 96)


def _is_looped(job: Job) -> bool:
    return parse(job.problem.recipe).offsets is not None or job.space.shape[0] > MOST_TOKENS


def launches(job: Job, config: ChunkConfig) -> list[KernelLaunch]:
    """In a column-major matrix a thread's rows are neighbours, and make a vector."""
    if 0 in job.space.shape[:-1]:
        return []
    arithmetic, looped, (job, reduced) = _arithmetic(job), _is_looped(job), in_kernel_order(job)
    space, device, tokens, rows_per_thread = job.space, job.device, tokens_of(job), config.rows_per_thread
    rows_of_a_warp, head_dim = device.warp // 4 * rows_per_thread, power_of_two(space.shape[reduced])
    bytes_of_a_warp = rows_of_a_warp * head_dim * (4 if looped else space.itemsize)
    most_warps = min(config.warps, power_of_two(device.shared_bytes // 3 // bytes_of_a_warp + 1) // 2)
    warps = power_of_two(ceil_div(space.shape[1 - reduced], rows_of_a_warp), most=max(1, most_warps))
    rows, vector = warps * rows_of_a_warp, rows_per_thread if reduced else space.full_vector
    space, tensors = _tensors(job, reduced, vector, 2 * rows_per_thread)

    extents = (rows, head_dim) if reduced else (head_dim, rows)
    args = scan_args(replace(job, space=space), reduced, extents)
    spec = ChunkSpec(
        tile=Tile(4, warps * device.warp // 4, head_dim * rows_per_thread // 4 // vector, vector, vectorized=True),
        reduced_axis=reduced,
        even=is_even(space, extents),
        int64_indexing=needs_64_bits(args),
        min_blocks_per_sm=blocks_that_fit(warps * device.warp, config.max_registers) if head_dim <= 128 else 0,
        row_outputs=job.row_outputs,
        tokens=tokens,
        chunk_size=MOST_TOKENS if looped or space.shape[-1] > 4 else 4 if space.shape[-1] > 1 else 1,
        looped=looped,
        head_dim=head_dim,
        rows_per_thread=rows_per_thread,
        **arithmetic,
        **job.spec_fields(tensors),
    )
    return [KernelLaunch(spec, args, space.tensors)]


def _tensors(job: Job, reduced: int, of_state: int, of_values: int) -> tuple[Space, list[TensorSpec]]:
    """The space with each vector's own stride on axis 0, and the specs for accesses of those lengths."""
    space, parsed = job.space, parse(job.problem.recipe)
    others = range(2, len(space.shape))
    specs = space.tiled_specs(1, vectorized=False)
    for k in (A, OUT):
        specs[k] = replace(specs[k], alignment=0 if space.shape[0] % of_state else space.alignment(k, of_state))
    for k, parameter in enumerate(parsed.parameters):
        is_along_row = parameter.axes == ("n",) or (parameter.axes == ("m", "n") and job.space.strides[k][reduced] != 0)
        if k not in (A, OUT) and (is_along_row or parameter.axes == ("m",)) and space.tensors[k].dtype:
            axis, length = (reduced, VECTOR) if is_along_row else (1 - reduced, of_values)
            along = job.space.permuted([axis, 1 - axis, *others])
            spec = along.tiled_specs(length, vectorized=along.shape[0] % length == 0)[k]
            # What is written needs a mask even if it has one element.
            is_masked = spec.per_element or parameter.written or parameter.is_internal
            specs[k] = replace(spec, per_element=is_masked, per_row=is_masked and is_along_row)
            space = space.with_tensor(k, along.tensors[k])
    return space, specs


def _buffer_fits(job: Job, deferral: Deferral) -> bool:
    """Whether tensor cores can take its pending updates."""
    xs, _, decays = (job.space.tensors[k] for k in deferral.at.pending)
    most = min(MOST_UPDATES, MOST_PENDING_ELEMENTS // power_of_two(job.space.shape[-1]))
    by_row, by_column = decays.strides[-2:]
    has_decays = not by_row and (deferral.is_step or not by_column)
    return has_decays and deferral.capacity <= most and xs.itemsize <= 4 and deferral.kind != "fold"


def _arithmetic(job: Job) -> dict[str, Any]:
    """The fields of `ChunkSpec` from `key` to `values`; or none, if tensor cores cannot serve the scan."""
    problem, space, norms = job.problem, job.space, job.program.norms
    parsed, (tokens, *_, columns) = parse(problem.recipe), space.shape
    fits = SHORTEST_ROW <= columns <= LONGEST_ROW and columns % VECTOR == 0
    deferral = deferral_of(problem)
    suits = _buffer_fits(job, deferral) if deferral else parsed.offsets is not None or tokens > 1
    if not (fits and suits) or problem.arithmetic != "float32" or problem.a.neg:
        return {}
    decays_by_column = bool(deferral and space.strides[deferral.at.pending.decays][-1])

    def formula(*names: str) -> Formula:
        return lower_arguments(problem.recipe, as_stored(problem), names)

    varying = {k for k, own in enumerate(space.strides) if any(own[-2:])}
    arrays: dict[str, Any] = {}
    for name in ("y", *(name for name in ("probe", "query") if name in parsed.parts)):
        arrays[name] = _multiplied_array(formula(name), varying)
        if arrays[name] is None or any(space.tensors[k].itemsize > 2 for k in inputs_of(formula(name))):
            return {}
    squared = [norms.instructions[number] for number in norms.results[::2]]
    are_norms_of_arrays = all(i[0] == "input" and i[1] in arrays.values() for i in squared)
    of_decay = [space.strides[k] for k in inputs_of(formula("decay"))]
    decay_varies = any(own[-2] or (own[-1] and not decays_by_column) for own in of_decay)
    if not are_norms_of_arrays or decay_varies:
        return {}
    return {
        "key": arrays["y"],
        "probe": arrays.get("probe"),
        "query": arrays.get("query"),
        "normed": tuple(position for _, position, _ in squared),
        "decays_by_column": decays_by_column,
        "decay": formula("decay"),
        "alpha": formula("alpha"),
        "scales": _with_ones(formula(*arrays), arrays.values()),
        "values": formula("x"),
    }


def _multiplied_array(formula: Formula, varying: Collection[int]) -> int | None:
    """The position of the varying operand of which the result is a uniform multiple, if it is one."""
    kinds: list[int] = []  # for each instruction, such a position or one of the two constants
    for name, *arguments in formula.instructions:
        if name in LEAVES:
            kinds.append(arguments[0] if name == "input" and arguments[0] in varying else _UNIFORM)
        elif not (others := [kinds[k] for k in arguments if kinds[k] != _UNIFORM]):
            kinds.append(_UNIFORM)
        else:
            kinds.append(others[0] if name in ("mul", "neg") and len(others) == 1 else _NEITHER)
    return kinds[formula.results[0]] if kinds[formula.results[0]] >= 0 else None


def _with_ones(formula: Formula, positions: Collection[int]) -> Formula:
    instructions = (("const", 1.0) if i[0] == "input" and i[1] in positions else i for i in formula.instructions)
    return Formula(tuple(instructions), formula.results)
