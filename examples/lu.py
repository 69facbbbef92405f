"""Unblocked LU with partial pivoting: each column is one rank-1 update of the trailing matrix."""

import torch
from torch import Tensor

import geru


def lu(A: Tensor) -> Tensor:
    """Overwrite a square or tall `A` with U, and below the diagonal with L. Returns the order of the rows."""
    order = torch.arange(len(A), device=A.device)
    for k in range(min(len(A) - 1, A.shape[1])):
        column = A[k:, k]
        size = column.real.abs() + column.imag.abs() if A.is_complex() else column.abs()  # as LAPACK has it
        pair = torch.stack([order.new_full((), k), k + size.argmax()])
        A[pair], order[pair] = A[pair.flip(0)], order[pair.flip(0)]
        A[k + 1 :, k] /= A[k, k]
        # These three views interleave in memory but share no element, so geru copies none of them.
        geru.geru(A[k + 1 :, k + 1 :], A[k + 1 :, k], A[k, k + 1 :], -1.0)
    return order


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for dtype in (torch.float64, torch.complex128):
        original = torch.randn(256, 256, dtype=dtype, device=device)
        factors = original.clone()
        rows = lu(factors)
        product = (factors.tril(-1) + torch.eye(256, device=device)) @ factors.triu()
        print(f"{dtype} on {device}: largest error of L U is {(product - original[rows]).abs().max():.1e}")
