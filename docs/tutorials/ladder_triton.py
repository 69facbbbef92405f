"""The rank-1 update in Triton, rung by rung. Matrices are row-major, with fewer than 2³¹ elements."""

from typing import TypeAlias

import triton
import triton.language as tl
from torch import Tensor

T: TypeAlias = tl.tensor


# rung: elements
@triton.jit
def elements_kernel(a: T, x: T, y: T, alpha: T, count: T, n: T) -> None:
    at = tl.program_id(0) * 128 + tl.arange(0, 128)  # 128 threads, and one element for each
    inside = at < count
    term = alpha * tl.load(x + at // n, inside) * tl.load(y + at % n, inside)
    tl.store(a + at, tl.load(a + at, inside) + term, inside)


def elements(A: Tensor, x: Tensor, y: Tensor, alpha: float) -> None:
    elements_kernel[(triton.cdiv(A.numel(), 128),)](A, x, y, alpha, A.numel(), len(y))


# rung: tiles
@triton.jit
def tiles_kernel(a: T, x: T, y: T, alpha: T, m: T, n: T, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> None:
    tiles_n = tl.cdiv(n, WIDTH)
    i = tl.program_id(0) // tiles_n * HEIGHT + tl.arange(0, HEIGHT)[:, None]  # (HEIGHT, 1)
    j = tl.program_id(0) % tiles_n * WIDTH + tl.arange(0, WIDTH)[None, :]  # (1, WIDTH)
    inside = (i < m) & (j < n)
    term = alpha * tl.load(x + i, i < m) * tl.load(y + j, j < n)
    tl.store(a + i * n + j, tl.load(a + i * n + j, inside) + term, inside)


def tiles(A: Tensor, x: Tensor, y: Tensor, alpha: float) -> None:
    (m, n), width = A.shape, 256 * 16 // A.itemsize  # 16 bytes for each of 256 threads
    tiles_kernel[(triton.cdiv(m, 2) * triton.cdiv(n, width),)](A, x, y, alpha, m, n, 2, width, num_warps=8)


# rung: peeled
@triton.jit
def peeled_kernel(a: T, x: T, y: T, alpha: T, n: T, tiles_n: T, VECTOR: tl.constexpr) -> None:
    i, tile = tl.program_id(0) // tiles_n, tl.program_id(0) % tiles_n
    row, scale = a + i * n, alpha * tl.load(x + i)
    head = tl.minimum((-row.to(tl.int64) & 15).to(tl.int32) * VECTOR // 16, n)  # elements before a boundary
    body = (n - head) // VECTOR * VECTOR

    j = tile * 256 * VECTOR + tl.arange(0, 256 * VECTOR)
    at = tl.multiple_of(row + head + j, 16)  # the promise that lets Triton use 16-byte accesses
    term = scale * tl.load(y + head + j, j < body)
    tl.store(at, tl.load(at, j < body) + term, j < body)

    if tile == 0:  # the few elements before and after the body
        element = tl.arange(0, 2 * VECTOR)
        k = tl.where(element < head, element, element + body)
        tl.store(row + k, tl.load(row + k, k < n) + scale * tl.load(y + k, k < n), k < n)


def peeled(A: Tensor, x: Tensor, y: Tensor, alpha: float) -> None:
    (m, n), vector = A.shape, 16 // A.itemsize
    tiles_n = max(1, triton.cdiv(n // vector, 256))
    peeled_kernel[(m * tiles_n,)](A, x, y, alpha, n, tiles_n, vector)


# rung: end
RUNGS = {"update": [elements, tiles, peeled]}
