"""The rank-k update in Triton. Arrays are row-major, with fewer than 2³¹ elements."""

from typing import TypeAlias

import triton
import triton.language as tl
from torch import Tensor

T: TypeAlias = tl.tensor


# rung: outer_products
@triton.jit
def outer_products_kernel(a: T, x: T, y: T, alpha: T, m: T, n: T, K: tl.constexpr) -> None:
    i = tl.program_id(1) * 32 + tl.arange(0, 32)[:, None]  # (32, 1)
    j = tl.program_id(0) * 128 + tl.arange(0, 128)[None, :]  # (1, 128)
    product = tl.zeros([32, 128], tl.float32)
    for k in range(K):
        product += tl.load(x + i * K + k, i < m).to(tl.float32) * tl.load(y + j * K + k, j < n).to(tl.float32)
    inside = (i < m) & (j < n)
    tl.store(a + i * n + j, tl.load(a + i * n + j, inside) + alpha * product, inside)


def outer_products(A: Tensor, X: Tensor, Y: Tensor, alpha: float) -> None:
    m, n = A.shape
    outer_products_kernel[(triton.cdiv(n, 128), triton.cdiv(m, 32))](A, X, Y, alpha, m, n, X.shape[1])


# rung: tensor_cores
@triton.jit
def tensor_cores_kernel(a: T, x: T, y: T, alpha: T, m: T, n: T, K: tl.constexpr, TILE_K: tl.constexpr) -> None:
    i = tl.program_id(1) * 64 + tl.arange(0, 64)[:, None]  # (64, 1)
    j = tl.program_id(0) * 128 + tl.arange(0, 128)[None, :]  # (1, 128)
    k = tl.arange(0, TILE_K)
    inside = (i < m) & (j < n)
    old = tl.load(a + i * n + j, inside)  # first, so that it is on its way during the product
    rows = tl.load(x + i * K + k[None, :], (i < m) & (k[None, :] < K), other=0.0)  # (64, TILE_K)
    columns = tl.load(y + j * K + k[:, None], (j < n) & (k[:, None] < K), other=0.0)  # (TILE_K, 128)
    tl.store(a + i * n + j, old + alpha * tl.dot(rows, columns), inside)


def tensor_cores(A: Tensor, X: Tensor, Y: Tensor, alpha: float) -> None:
    (m, n), k = A.shape, X.shape[1]
    tile_k = max(16, triton.next_power_of_2(k))  # one instruction takes 16 of k
    tensor_cores_kernel[(triton.cdiv(n, 128), triton.cdiv(m, 64))](A, X, Y, alpha, m, n, k, tile_k)


# rung: end
RUNGS = {"rank k": [outer_products, tensor_cores]}
