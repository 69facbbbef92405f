"""Solutions to the Triton tutorial's exercises. Arrays are row-major, with fewer than 2³¹ elements."""

from typing import TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

T: TypeAlias = tl.tensor


@triton.jit
def more_elements_kernel(a: T, x: T, y: T, alpha: T, count: T, n: T) -> None:
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)  # there are still 128 threads, so each has 8 elements
    inside = at < count
    term = alpha * tl.load(x + at // n, inside) * tl.load(y + at % n, inside)
    tl.store(a + at, tl.load(a + at, inside) + term, inside)


def more_elements(A: Tensor, x: Tensor, y: Tensor, alpha: float) -> None:
    """Exercise 1."""
    more_elements_kernel[(triton.cdiv(A.numel(), 1024),)](A, x, y, alpha, A.numel(), len(y))


@triton.jit
def two_rows_kernel(a: T, x: T, y: T, alpha: T, m: T, n: T, VECTOR: tl.constexpr) -> None:
    tile, pair = tl.program_id(0), tl.program_id(1)
    first = pair // VECTOR * 2 * VECTOR + pair % VECTOR
    i = first + tl.arange(0, 2)[:, None] * VECTOR  # (2, 1)
    rows, scale = a + i * n, alpha * tl.load(x + i, i < m)
    head = tl.minimum((-(a + first * n).to(tl.int64) & 15).to(tl.int32) * VECTOR // 16, n)  # the same for both rows
    body = (n - head) // VECTOR * VECTOR

    j = tile * 256 * VECTOR + tl.arange(0, 256 * VECTOR)[None, :]
    at, inside = tl.multiple_of(rows + head + j, [16, 16]), (i < m) & (j < body)
    term = scale * tl.load(y + head + j, j < body)
    tl.store(at, tl.load(at, inside) + term, inside)

    if tile == 0:
        element = tl.arange(0, 2 * VECTOR)[None, :]
        k = tl.where(element < head, element, element + body)
        edge = (i < m) & (k < n)
        tl.store(rows + k, tl.load(rows + k, edge) + scale * tl.load(y + k, k < n), edge)


def two_rows(A: Tensor, x: Tensor, y: Tensor, alpha: float) -> None:
    """Exercise 3."""
    (m, n), vector = A.shape, 16 // A.itemsize
    grid = max(1, triton.cdiv(n // vector, 256)), triton.cdiv(m, 2 * vector) * vector
    two_rows_kernel[grid](A, x, y, alpha, m, n, vector, num_warps=8)


@triton.jit
def split_rows_kernel(a: T, x: T, y: T, partials: T, alpha: T, n: T, WIDTH: tl.constexpr) -> None:
    split, i = tl.program_id(0), tl.program_id(1)
    j = split * WIDTH + tl.arange(0, WIDTH)
    new = tl.load(a + i * n + j, j < n) + alpha * tl.load(x + i) * tl.load(y + j, j < n)
    tl.store(a + i * n + j, new, j < n)
    tl.store(partials + i * tl.num_programs(0) + split, tl.sum(tl.where(j < n, new, 0.0)))


@triton.jit
def combine_kernel(partials: T, totals: T, splits: T, WIDTH: tl.constexpr) -> None:
    i, split = tl.program_id(0), tl.arange(0, WIDTH)
    tl.store(totals + i, tl.sum(tl.load(partials + i * splits + split, split < splits, other=0.0)))


def split_rows(A: Tensor, x: Tensor, y: Tensor, totals: Tensor, alpha: float) -> None:
    """Exercise 4."""
    (m, n), width = A.shape, 2048
    splits = triton.cdiv(n, width)
    partials = torch.empty(m, splits, device=A.device)
    split_rows_kernel[(splits, m)](A, x, y, partials, alpha, n, width)
    combine_kernel[(m,)](partials, totals, splits, triton.next_power_of_2(splits))


# rung: scan
@triton.jit
def scan_kernel(
    pool: T,
    index: T,
    x: T,
    y: T,
    query: T,
    alpha: T,
    decay: T,
    out: T,
    m: T,
    n: T,
    TOKENS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    entry = tl.program_id(1)
    i = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)[:, None]  # (HEIGHT, 1)
    j = tl.arange(0, WIDTH)[None, :]  # (1, WIDTH)
    at, inside = pool + (tl.load(index + entry) * m + i) * n + j, (i < m) & (j < n)
    state = tl.load(at, inside, other=0.0)
    for token in range(TOKENS):
        b = token * tl.num_programs(1) + entry
        value = tl.load(x + b * m + i, i < m)
        key = tl.load(y + b * n + j, j < n, other=0.0)
        reader = tl.load(query + b * n + j, j < n, other=0.0)

        state *= tl.load(decay + b)
        error = value - tl.sum(state * key, axis=1, keep_dims=True)
        state += tl.load(alpha + b) * error * key
        tl.store(out + b * m + i, tl.sum(state * reader, axis=1, keep_dims=True), i < m)
    tl.store(at, state, inside)


# rung: end
def scan(
    pool: Tensor, index: Tensor, x: Tensor, y: Tensor, query: Tensor, alpha: Tensor, decay: Tensor, out: Tensor
) -> None:
    """Exercise 5. The first two axes of the vectors and the gates are the token and the entry."""
    (tokens, entries, m), n = x.shape, y.shape[-1]
    width = triton.next_power_of_2(n)
    height = max(1, 2048 // width)
    grid = triton.cdiv(m, height), entries
    scan_kernel[grid](pool, index, x, y, query, alpha, decay, out, m, n, tokens, height, width)


@triton.jit
def several_tiles_kernel(a: T, x: T, y: T, alpha: T, m: T, n: T, K: tl.constexpr, TILE_K: tl.constexpr) -> None:
    j = tl.program_id(0) * 128 + tl.arange(0, 128)[None, :]
    k = tl.arange(0, TILE_K)
    columns = tl.load(y + j * K + k[:, None], (j < n) & (k[:, None] < K), other=0.0)  # once for all four tiles
    for tile in range(4):
        i = (tl.program_id(1) * 4 + tile) * 64 + tl.arange(0, 64)[:, None]
        inside = (i < m) & (j < n)
        old = tl.load(a + i * n + j, inside)
        rows = tl.load(x + i * K + k[None, :], (i < m) & (k[None, :] < K), other=0.0)
        tl.store(a + i * n + j, old + alpha * tl.dot(rows, columns), inside)


def several_tiles(A: Tensor, X: Tensor, Y: Tensor, alpha: float) -> None:
    """Exercise 6."""
    (m, n), k = A.shape, X.shape[1]
    tile_k = max(16, triton.next_power_of_2(k))
    several_tiles_kernel[(triton.cdiv(n, 128), triton.cdiv(m, 4 * 64))](A, X, Y, alpha, m, n, k, tile_k)


RUNGS = {"update": [more_elements, two_rows], "row sum": [split_rows], "rank k": [several_tiles]}
