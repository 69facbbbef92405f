"""The `chunk` family, for scans that can take several tokens at once on tensor cores.

Tensor cores must get the 16-bit arrays as they are stored: rounding a normalised key would cost too much accuracy. So
each of `y`, `probe` and `query` must be such an array times something that is the same all along a row.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from geru._base.positions import OUT, A
from geru._ir.program import inputs_of
from geru._ir.tape import LEAVES, Formula
from geru._kernels.job import Job, KernelConfig, KernelLaunch
from geru._kernels.recurrent import in_kernel_order, is_even, scan_args, tokens_of
from geru._kernels.sizes import blocks_that_fit, ceil_div, needs_64_bits, power_of_two
from geru._kernels.specs import ChunkSpec, Tile
from geru._ops.problem import as_stored
from geru._ops.recipe import lower_arguments, parse

ROWS_OF_A_WARP = 16
#: The elements in a vector of a 16-bit array. A row must have a whole number of those, and fit in registers.
VECTOR, SHORTEST_ROW, LONGEST_ROW = 8, 32, 256
#: The kinds of a value that is the same all along a row, and of one that is neither that nor a multiple of one array.
_UNIFORM, _NEITHER = -1, -2


@dataclass(frozen=True)
class ChunkConfig(KernelConfig):
    family = "chunk"
    warps: int


def candidates(job: Job) -> list[ChunkConfig]:
    """None if the scan must go token by token. That does not depend on the batch."""
    return [ChunkConfig(warps) for warps in (4, 1, 2, 8)] if _arithmetic(job) else []


def launches(job: Job, config: ChunkConfig) -> list[KernelLaunch]:
    """Four threads share two rows. In a column-major matrix those rows are neighbours, and make a vector."""
    if 0 in job.space.shape[:-1]:
        return []
    arithmetic, (job, reduced) = _arithmetic(job), in_kernel_order(job)
    space, device, tokens = job.space, job.device, tokens_of(job)
    warps = power_of_two(ceil_div(space.shape[1 - reduced], ROWS_OF_A_WARP), most=config.warps)
    head_dim, rows = power_of_two(space.shape[reduced]), warps * ROWS_OF_A_WARP
    chunk_size = 8 if tokens.offsets is None and space.shape[-1] <= 8 else 16
    vector = 2 if reduced else space.full_vector

    tensors = [replace(spec, per_element=True, per_row=True) for spec in space.tiled_specs(1, vectorized=False)]
    for k in (A, OUT):
        tensors[k] = replace(tensors[k], alignment=0 if space.shape[0] % vector else space.alignment(k, vector))
    for k in job.row_outputs:
        tensors[k] = replace(tensors[k], axes=tuple(range(len(space.shape))))
    along_rows = space.permuted([reduced, 1 - reduced, *range(2, len(space.shape))])
    for k in {arithmetic[name] for name in ("key", "probe", "query")} - {None}:
        tensors[k] = replace(along_rows.tiled_specs(VECTOR, vectorized=True)[k], per_row=True)
        space = space.with_tensor(k, along_rows.tensors[k])

    # Cap registers where few would spill. Left alone a thread takes 220, and too few blocks fit on a multiprocessor.
    is_capped, registers = head_dim <= 128 and warps > 1, 128 if chunk_size == 8 else 168
    # Only here is memory the limit. On an H200, prefetching slowed every other kind of chunk.
    prefetches = (space.itemsize, chunk_size, reduced) == (4, 8, 0) and tokens.target is not None
    extents = (rows, head_dim) if reduced else (head_dim, rows)
    args = scan_args(replace(job, space=space), reduced, extents)
    spec = ChunkSpec(
        tile=Tile(4, warps * device.warp // 4, head_dim // 2 // vector, vector, vectorized=True),
        reduced_axis=reduced,
        even=is_even(space, extents),
        int64_indexing=needs_64_bits(args),
        min_blocks_per_sm=blocks_that_fit(warps * device.warp, registers) if is_capped else 0,
        prefetch_distance=device.prefetch_bytes // (head_dim * rows * space.itemsize) if prefetches else 0,
        row_outputs=job.row_outputs,
        tokens=tokens,
        chunk_size=chunk_size,
        head_dim=head_dim,
        rows=rows,
        **arithmetic,
        **job.spec_fields(tensors),
    )
    return [KernelLaunch(spec, args, space.tensors)]


def _arithmetic(job: Job) -> dict[str, Any]:
    """The fields of `ChunkSpec` from `key` to `values`; or none, if tensor cores cannot serve the scan."""
    problem, space, norms = job.problem, job.space, job.program.norms
    parsed, (tokens, *_, columns) = parse(problem.recipe), space.shape
    fits = SHORTEST_ROW <= columns <= LONGEST_ROW and columns % VECTOR == 0
    if not fits or problem.arithmetic != "float32" or problem.a.neg or (parsed.offsets is None and tokens == 1):
        return {}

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
    if not are_norms_of_arrays or not varying.isdisjoint(inputs_of(formula("decay"))):
        return {}
    return {
        "key": arrays["y"],
        "probe": arrays.get("probe"),
        "query": arrays.get("query"),
        "normed": tuple(position for _, position, _ in squared),
        "gates": formula("decay", "alpha"),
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
