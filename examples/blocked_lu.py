"""Blocked LU with partial pivoting. The trailing matrix gets one pass for each panel, and not one for each column."""

import torch
from lu import lu
from torch import Tensor

import geru


def blocked_lu(A: Tensor, width: int = 32) -> Tensor:
    """Overwrite a square `A` with U, and below the diagonal with L. Returns the order of the rows."""
    order = torch.arange(len(A), device=A.device)
    for start in range(0, len(A), width):
        end = min(start + width, len(A))
        rows = start + lu(A[start:, start:end])
        for rest in (A[:, :start], A[:, end:], order):  # the panel's rows have moved, and these must follow
            rest[start:] = rest[rows]
        corner, below, beside = A[start:end, start:end], A[end:, start:end], A[start:end, end:]
        beside.copy_(torch.linalg.solve_triangular(corner, beside, upper=False, unitriangular=True))
        # The factors lie in the same matrix, but share no element with the target, so geru copies neither.
        geru.rank_k(A[end:, end:], below, beside.mT, -1.0)
    return order


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    original = torch.randn(512, 512, dtype=torch.float64, device=device)
    factors = original.clone()
    rows = blocked_lu(factors)
    product = (factors.tril(-1) + torch.eye(512, device=device)) @ factors.triu()
    print(f"on {device}, the largest error of L U is {(product - original[rows]).abs().max():.1e}")
