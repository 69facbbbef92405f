"""The rank-1 update in CuPy, rung by rung. Matrices are row-major, with fewer than 2³¹ elements."""

import functools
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


# rung: vectors
VECTORS = r"""
#include <cuda_fp16.h>
constexpr int VECTOR = 16 / sizeof(T), ROWS = 2;
struct alignas(16) Pack { T items[VECTOR]; };  // moves with one 16-byte instruction

extern "C" __global__ void update(Pack* a, const T* x, const Pack* y, float alpha, int m, int packs) {
    const int j = blockIdx.x * 256 + threadIdx.x, i = blockIdx.y * ROWS;
    if (j >= packs) return;
    const Pack ys = y[j];
    Pack held[ROWS];
    for (int r = 0; r < ROWS; ++r)  // every load before any store
        if (i + r < m) held[r] = a[(i + r) * packs + j];
    for (int r = 0; r < ROWS; ++r) {
        if (i + r >= m) break;
        const float scale = alpha * float(x[i + r]);
        for (int k = 0; k < VECTOR; ++k) held[r].items[k] = float(held[r].items[k]) + scale * float(ys.items[k]);
        a[(i + r) * packs + j] = held[r];
    }
}
"""


@functools.cache
def vectors_kernel(itemsize: int) -> cupy.RawKernel:
    return cupy.RawKernel(
        VECTORS.replace("constexpr", f"using T = {'__half' if itemsize == 2 else 'float'};\nconstexpr"), "update"
    )


def vectors(A: cupy.ndarray, x: cupy.ndarray, y: cupy.ndarray, alpha: float) -> None:
    m, (packs, rest) = len(x), divmod(y.nbytes, 16)
    if rest:
        raise ValueError("rows must be whole vectors")
    # A RawKernel converts nothing: a Python float would arrive as the bits of a double.
    scalars = cupy.float32(alpha), cupy.int32(m), cupy.int32(packs)
    vectors_kernel(A.itemsize)((-(-packs // 256), -(-m // 2)), (256,), (A, x, y, *scalars))


# rung: end
RUNGS = (elementwise, python, vectors)
