"""What launches the row sum and the recurrent step of ladder.cu."""

import cupy
from cupy import ndarray
from ladder_cupy import C_TYPES, kernel, vectors_in


def row_sum(A: ndarray, x: ndarray, y: ndarray, totals: ndarray, alpha: float) -> None:
    scalars = cupy.float32(alpha), cupy.int32(vectors_in(y))
    kernel(f"row_sum<{C_TYPES[A.dtype.name]}>")((len(x),), (256,), (A, x, y, totals, *scalars))


def step(S: ndarray, x: ndarray, y: ndarray, query: ndarray, alpha: ndarray, decay: ndarray, out: ndarray) -> None:
    batch, m, n = S.shape
    if (S.dtype.name, m % 16, n) != ("float32", 0, 128):
        raise ValueError("this rung needs float32, 128 columns and a multiple of 16 rows")
    kernel("step")((m // 16, batch), (128,), (S, x, y, query, alpha, decay, out, cupy.int32(m)))


RUNGS = {"row sum": [row_sum], "step": [step]}
