"""The rank-1 update in CuPy, rung by rung. Matrices are row-major, with fewer than 2³¹ elements."""

import functools
from pathlib import Path
from typing import Any

import cupy
from cupyx import jit

# rung: elementwise
elementwise_kernel = cupy.ElementwiseKernel(
    "T x, T y, float32 alpha", "T a", "a = float(a) + alpha * float(x) * float(y)", "rank_one"
)


def elementwise(A: cupy.ndarray, x: cupy.ndarray, y: cupy.ndarray, alpha: float) -> None:
    elementwise_kernel(x[:, None], y, alpha, A)


# rung: python
def python_kernel(a: Any, x: Any, y: Any, alpha: Any, m: Any, n: Any) -> None:
    j, i = jit.blockIdx.x * 256 + jit.threadIdx.x, jit.blockIdx.y * 4
    if j < n:
        scale = alpha * cupy.float32(y[j])
        for row in range(i, min(i + 4, m)):
            a[row * n + j] = cupy.float32(a[row * n + j]) + scale * cupy.float32(x[row])


python_jitted = jit.rawkernel()(python_kernel)


def python(A: cupy.ndarray, x: cupy.ndarray, y: cupy.ndarray, alpha: float) -> None:
    m, n = A.shape
    scalars = cupy.float32(alpha), cupy.uint32(m), cupy.uint32(n)
    python_jitted((-(-n // 256), -(-m // 4)), (256,), (A.ravel(), x, y, *scalars))


# part: module
SOURCE = Path(__file__).with_name("ladder.cu").read_text()
C_TYPES = {"float16": "__half", "float32": "float"}


@functools.cache
def kernel(name: str) -> cupy.RawKernel:
    """The name is as in C++, such as "vectors<float>"."""
    return cupy.RawModule(code=SOURCE, options=("--std=c++17",), name_expressions=[name]).get_function(name)


def vectors_in(vector: cupy.ndarray) -> int:
    if vector.nbytes % 16:
        raise ValueError("this rung needs rows of whole vectors")
    return vector.nbytes // 16


def vectors(A: cupy.ndarray, x: cupy.ndarray, y: cupy.ndarray, alpha: float) -> None:
    m, n_vectors = len(x), vectors_in(y)
    # A RawKernel converts nothing: a Python float would arrive as the bits of a double.
    scalars = cupy.float32(alpha), cupy.int32(m), cupy.int32(n_vectors)
    kernel(f"vectors<{C_TYPES[A.dtype.name]}>")((-(-n_vectors // 256), -(-m // 2)), (256,), (A, x, y, *scalars))


# part: peeled
def peeled(A: cupy.ndarray, x: cupy.ndarray, y: cupy.ndarray, alpha: float) -> None:
    grid = -(-y.nbytes // (16 * 256)), len(x)
    kernel(f"peeled<{C_TYPES[A.dtype.name]}>")(grid, (256,), (A, x, y, cupy.float32(alpha), cupy.int32(len(y))))


# rung: end
RUNGS = {"update": [elementwise, python, vectors, peeled]}
