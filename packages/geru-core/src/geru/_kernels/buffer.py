"""The `buffer` family, which appends to a deferred matrix's buffer and reads lines of its value.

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
from geru._ops.buffer import APPEND_AT, READ, READ_AT, SETTLE, lane_strides
from geru._ops.recipe import parse


@dataclass(frozen=True)
class BufferConfig(KernelConfig):
    family = "buffer"
    threads: int


def candidates(job: Job) -> list[BufferConfig]:
    """Small blocks spread even one line over many multiprocessors."""
    return [BufferConfig(64)]


def launches(job: Job, config: BufferConfig) -> list[KernelLaunch]:
    problem, (*batch, m, n) = job.problem, job.problem.shape
    kind = problem.recipe if problem.recipe in (READ.name, SETTLE.name) else "append"
    of_rows: tuple[int, ...]
    of_columns: tuple[int, ...]
    if kind == "read":
        at_decays, of_rows, of_columns = READ_AT.decays, (A, READ_AT.vectors, READ_AT.counts, READ_AT.result), ()
    else:
        at_decays = APPEND_AT.decays
        of_rows, of_columns = (X, APPEND_AT.xs, APPEND_AT.row_counts), (Y, APPEND_AT.ys, APPEND_AT.column_counts)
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
    args = LaunchArgs(math.prod(grid), (m, n, decays.shape[-1]), divisors(grid), tuple(strides))
    kernel = BufferSpec(
        kind=kind,
        of_rows=of_rows,
        of_columns=of_columns,
        tile=Tile(config.threads, 1, 1, 1, vectorized=False),
        rank=rank,
        real=job.real,
        program=job.program,
        tensors=tuple(spec(k, own.dtype) if own.dtype else TensorSpec() for k, own in enumerate(job.space.tensors)),
        out=None,
        int64_indexing=needs_64_bits(args),
    )
    return [KernelLaunch(kernel, args, job.space.tensors)]
