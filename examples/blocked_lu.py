"""Blocked LU with partial pivoting. The trailing matrix gets one pass for each panel, and not one for each column."""

import numpy as np
from arrays import Array, library_of
from lu import lu

import geru


def blocked_lu(A: Array, width: int = 32) -> Array:
    """Overwrite a square `A` with U, and below the diagonal with L. Returns the order of the rows."""
    xp = library_of(A)
    order = xp.arange(len(A), device=A.device)
    for start in range(0, len(A), width):
        end = min(start + width, len(A))
        rows = start + lu(A[start:, start:end])
        for rest in (A[:, :start], A[:, end:], order):  # the panel's rows have moved, and these must follow
            rest[start:] = rest[rows]
        corner, below, beside = A[start:end, start:end], A[end:, start:end], A[start:end, end:]
        lower = xp.tril(corner, -1) + xp.eye(end - start, dtype=A.dtype, device=A.device)
        beside[...] = xp.linalg.solve(lower, beside)
        # The factors lie in the same matrix, but share no element with the target, so geru copies neither.
        geru.rank_k(A[end:, end:], below, beside.mT, -1.0)
    return order


if __name__ == "__main__":
    original = np.random.default_rng(0).standard_normal((512, 512))
    factors = original.copy()
    order = blocked_lu(factors)
    product = (np.tril(factors, -1) + np.eye(512)) @ np.triu(factors)
    print(f"the largest error of L U is {abs(product - original[order]).max():.1e}")
