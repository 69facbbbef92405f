"""Unblocked LU with partial pivoting: each column is one rank-1 update of the trailing matrix."""

import numpy as np
from arrays import Array, library_of

import geru


def lu(A: Array) -> Array:
    """Overwrite a square or tall `A` with U, and below the diagonal with L. Returns the order of the rows."""
    xp = library_of(A)
    rows, order = (xp.arange(len(A), device=A.device) for _ in range(2))
    for k in range(min(len(A) - 1, A.shape[1])):
        column = A[k:, k]
        size = abs(column.real) + abs(column - column.real)  # as LAPACK has it
        pivot = k + size.argmax()  # which stays on the device
        pair, swapped = xp.stack([rows[k], pivot]), xp.stack([pivot, rows[k]])
        A[pair], order[pair] = A[swapped], order[swapped]
        A[k + 1 :, k] /= A[k, k]
        # These three views interleave in memory but share no element, so geru copies none of them.
        geru.geru(A[k + 1 :, k + 1 :], A[k + 1 :, k], A[k, k + 1 :], -1.0)
    return order


if __name__ == "__main__":
    real, imaginary = np.random.default_rng(0).standard_normal((2, 256, 256))
    for original in (real, real + 1j * imaginary):
        factors = original.copy()
        order = lu(factors)
        product = (np.tril(factors, -1) + np.eye(256)) @ np.triu(factors)
        print(f"{original.dtype}: the largest error of L U is {abs(product - original[order]).max():.1e}")
