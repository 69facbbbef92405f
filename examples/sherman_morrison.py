"""Replacing one row of a complex matrix, and updating its inverse in one pass, as quantum Monte Carlo does."""

import numpy as np
from arrays import Array, library_of

import geru


def replace_row(inverse: Array, k: int, row: Array) -> Array:
    """Make `inverse` that of the matrix with `row` as its row `k`. Returns the ratio of the determinants.

    With c as column k of the inverse, the new inverse is `inverse - c (row @ inverse - e_k) / (row @ c)`.
    Transposed, that is a step whose probe is the row: `row @ inverse` never goes to memory.
    """
    column = inverse[:, k]  # a view of what gets overwritten, so geru reads it first
    ratio = (row * column).sum()
    unit = library_of(row).zeros_like(row)
    unit[k] = 1
    geru.step(inverse.mT, unit, column, 1 / ratio, probe=row)
    return ratio


if __name__ == "__main__":
    real, imaginary = np.random.default_rng(0).standard_normal((2, 2, 200, 200))
    first, last = real + 1j * imaginary
    running = np.linalg.inv(first)
    for number in range(200):
        replace_row(running, number, last[number])
    print(f"after 200 rows, the largest error is {abs(running - np.linalg.inv(last)).max():.1e}")
