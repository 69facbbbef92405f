"""A row sum and the recurrent step in Triton. Arrays are row-major, with fewer than 2³¹ elements."""

from typing import TypeAlias

import triton
import triton.language as tl
from torch import Tensor

T: TypeAlias = tl.tensor


# rung: row_sum
@triton.jit
def row_sum_kernel(a: T, x: T, y: T, totals: T, alpha: T, n: T, WIDTH: tl.constexpr) -> None:
    i = tl.program_id(0)  # one program owns a whole row
    scale = alpha * tl.load(x + i)
    partial = tl.zeros([WIDTH], tl.float32)
    for start in range(0, n, WIDTH):
        j = start + tl.arange(0, WIDTH)
        new = tl.load(a + i * n + j, j < n) + scale * tl.load(y + j, j < n)
        tl.store(a + i * n + j, new, j < n)
        partial += tl.where(j < n, new, 0.0)  # each thread adds up its own elements
    tl.store(totals + i, tl.sum(partial))  # the threads meet only here


def row_sum(A: Tensor, x: Tensor, y: Tensor, totals: Tensor, alpha: float) -> None:
    width = 256 * 16 // A.itemsize  # 16 bytes for each of 256 threads
    row_sum_kernel[(len(x),)](A, x, y, totals, alpha, len(y), width, num_warps=8)


# rung: step
@triton.jit
def step_kernel(
    s: T, x: T, y: T, query: T, alpha: T, decay: T, out: T, m: T, n: T, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    b = tl.program_id(1)  # which state
    i, j = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT), tl.arange(0, WIDTH)
    at, inside = s + (b * m + i[:, None]) * n + j[None, :], (i < m)[:, None] & (j < n)[None, :]
    value = tl.load(x + b * m + i, i < m)  # (HEIGHT,)
    key = tl.load(y + b * n + j, j < n, other=0.0)[None, :]  # (1, WIDTH)
    reader = tl.load(query + b * n + j, j < n, other=0.0)[None, :]

    state = tl.load(decay + b) * tl.load(at, inside, other=0.0)  # (HEIGHT, WIDTH)
    error = value - tl.sum(state * key, axis=1)
    state += (tl.load(alpha + b) * error)[:, None] * key
    tl.store(at, state, inside)
    tl.store(out + b * m + i, tl.sum(state * reader, axis=1), i < m)


def step(S: Tensor, x: Tensor, y: Tensor, query: Tensor, alpha: Tensor, decay: Tensor, out: Tensor) -> None:
    batch, m, n = S.shape
    width = triton.next_power_of_2(n)
    height = max(1, 2048 // width)  # 16 elements for each of 128 threads
    step_kernel[(triton.cdiv(m, height), batch)](S, x, y, query, alpha, decay, out, m, n, height, width)


# rung: end
RUNGS = {"row sum": [row_sum], "step": [step]}
