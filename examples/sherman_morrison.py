"""Replacing one row of a complex matrix, and updating its inverse in one pass, as quantum Monte Carlo does."""

import torch
from torch import Tensor

import geru


def replace_row(inverse: Tensor, k: int, row: Tensor) -> Tensor:
    """Make `inverse` that of the matrix with `row` as its row `k`. Returns the ratio of the determinants.

    With c as column k of the inverse, the new inverse is `inverse - c (row @ inverse - e_k) / (row @ c)`.
    Transposed, that is a step whose probe is the row: `row @ inverse` never goes to memory.
    """
    column = inverse[:, k]  # a view of what gets overwritten, so geru reads it first
    ratio = (row * column).sum()
    unit = torch.zeros_like(row)
    unit[k] = 1
    geru.step(inverse.mT, unit, column, 1 / ratio, probe=row)
    return ratio


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    matrix = torch.randn(200, 200, dtype=torch.complex128, device=device)
    running = matrix.inverse()
    for number in range(200):
        matrix[number] = torch.randn_like(matrix[number])
        replace_row(running, number, matrix[number])
    print(f"after 200 rows on {device}: largest error is {(running - matrix.inverse()).abs().max():.1e}")
