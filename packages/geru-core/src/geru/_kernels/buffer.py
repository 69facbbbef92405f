"""The `buffer` family, which appends to a deferred matrix's buffer, reads lines of its value, and accepts drafts.

These kernels move so little that they take about as long as their launch. So every access is of one element, and one
kernel serves all sizes and layouts.
"""

import math
from dataclasses import dataclass

from geru._base.positions import A, X, Y
from geru._base.symbolic import maximum
from geru._kernels.job import Job, KernelConfig, KernelLaunch
from geru._kernels.sizes import ceil_div, check_grid, divisors, needs_64_bits
from geru._kernels.specs import BufferSpec, LaunchArgs, TensorSpec, Tile
from geru._ops.buffer import ACCEPT, ACCEPT_AT, APPEND_AT, READ_AT, lane_strides
from geru._ops.recipe import parse


@dataclass(frozen=True)
class BufferConfig(KernelConfig):
    family = "buffer"
    threads: int


def candidates(job: Job) -> list[BufferConfig]:
    """Small blocks spread even one line over many multiprocessors. An accept has many, and starting them takes long."""
    return [BufferConfig(128 if parse(job.problem.recipe).operation is ACCEPT else 64)]


def launches(job: Job, config: BufferConfig) -> list[KernelLaunch]:
    problem, (*batch, m, n) = job.problem, job.problem.shape
    kind, index = problem.recipe.split()[0].split("_")[0], parse(problem.recipe).index
    at_decays, of_rows, of_columns = _lanes(kind, parse(problem.recipe).parts)
    decays = problem.operands[at_decays]
    assert decays is not None

    rank, parameters = len(problem.shape), parse(problem.recipe).parameters
    strides = lane_strides(problem)
    strides += [(0,) * rank] * (len(job.space.tensors) - len(strides))  # the imaginary parts of the numbers

    def spec(position: int, dtype: str) -> TensorSpec:
        has_lanes, has_updates = position in (*of_rows, *of_columns), "update" in parameters[position].axes
        return TensorSpec(dtype, (0,) * has_lanes + (1,) * has_updates + tuple(range(2, rank)), per_element=has_lanes)

    grid = ceil_div(maximum(m, n), config.threads), *batch
    check_grid(math.prod(grid), job.device)
    bounds = m, n, decays.shape[rank - 2], *[problem.a.shape[0]] * (index is not None)
    args = LaunchArgs(math.prod(grid), bounds, divisors(grid), tuple(strides))
    kernel = BufferSpec(
        kind=kind,
        of_rows=of_rows,
        of_columns=of_columns,
        index=index,
        tile=Tile(config.threads, 1, 1, 1, vectorized=False),
        rank=rank,
        real=job.real,
        program=job.program,
        tensors=tuple(spec(k, own.dtype) if own.dtype else TensorSpec() for k, own in enumerate(job.space.tensors)),
        out=None,
        int64_indexing=needs_64_bits(args),
    )
    return [KernelLaunch(kernel, args, job.space.tensors)]


def _lanes(kind: str, parts: tuple[str, ...]) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    """The positions of the decays, of the operands with a lane for each row, and of those with one for each column."""
    if kind == "read":
        return READ_AT.decays, (A, READ_AT.vectors, READ_AT.decays, READ_AT.counts, READ_AT.result), ()
    if kind != "accept":
        return APPEND_AT.decays, (X, APPEND_AT.xs, APPEND_AT.row_counts), (Y, APPEND_AT.ys, APPEND_AT.column_counts)
    at = ACCEPT_AT
    of_rows = at.draft_xs, at.xs, at.row_counts, *(at.draft_decays, at.decays) * ("m" in parts)
    return at.decays, of_rows, (at.draft_ys, at.ys, at.column_counts, *(at.draft_decays, at.decays) * ("n" in parts))
