"""The rank-k update on tensor cores, with CuTe's `TiledMma`."""

from typing import Any

from cute_launch import needs
from cutlass import Float16, Float32, cute
from ladder_cute_copies import tiled_copy

# part: product
HEIGHT, WIDTH = 64, 128


def tiled_mma() -> cute.TiledMma:
    """2 × 2 warps, of which each multiplies 16×16 by 16×8 with one instruction."""
    return cute.make_tiled_mma(cute.nvgpu.warp.MmaF16BF16Op(Float16, Float32, (16, 8, 16)), (2, 2, 1))


def product(mX: cute.Tensor, mY: cute.Tensor, mma: cute.TiledMma) -> cute.Tensor:
    """This thread's share of its block's tile of X Yᵀ, in registers."""
    (block_n, block_m, _), k = cute.arch.block_idx(), mX.shape[1]
    mine = mma.get_slice(cute.arch.thread_idx()[0])
    tCgX = mine.partition_A(cute.local_tile(mX, (HEIGHT, k), (block_m, 0)))  # (8 values, 2 along m, k / 16)
    tCgY = mine.partition_B(cute.local_tile(mY, (WIDTH, k), (block_n, 0)))  # (4 values, 8 along n, k / 16)
    tCrX, tCrY = mma.make_fragment_A(tCgX), mma.make_fragment_B(tCgY)
    cute.autovec_copy(tCgX, tCrX)
    cute.autovec_copy(tCgY, tCrY)
    tCrC = cute.make_rmem_tensor(mma.partition_shape_C((HEIGHT, WIDTH)), Float32)  # (4 values, 2 along m, 8 along n)
    tCrC.fill(0)
    cute.gemm(mma, tCrC, tCrX, tCrY, tCrC)
    return tCrC


def grid_of(mA: cute.Tensor, mX: cute.Tensor) -> list[int]:
    (m, n), k = mA.shape, mX.shape[1]
    needs((mX.element_type, m % HEIGHT, n % WIDTH, k % 16) == (Float16, 0, 0, 0), "float16 factors and whole tiles")
    return [n // WIDTH, m // HEIGHT, 1]


# rung: fragments
@cute.kernel
def fragments_kernel(mA: cute.Tensor, mX: cute.Tensor, mY: cute.Tensor, alpha: Float32, mma: cute.TiledMma) -> None:
    thread, (block_n, block_m, _) = cute.arch.thread_idx()[0], cute.arch.block_idx()
    tCgA = mma.get_slice(thread).partition_C(cute.local_tile(mA, (HEIGHT, WIDTH), (block_m, block_n)))
    tCrA = cute.make_rmem_tensor(tCgA.shape, mA.element_type)
    cute.autovec_copy(tCgA, tCrA)  # first, so that it is on its way during the product
    tCrC = product(mX, mY, mma)
    tCrA.store((tCrA.load().to(Float32) + tCrC.load() * alpha).to(mA.element_type))
    cute.autovec_copy(tCrA, tCgA)


@cute.jit
def fragments(mA: cute.Tensor, mX: cute.Tensor, mY: cute.Tensor, alpha: Float32, stream: Any) -> None:
    fragments_kernel(mA, mX, mY, alpha, tiled_mma()).launch(grid=grid_of(mA, mX), block=[128, 1, 1], stream=stream)


# rung: staged
@cute.kernel
def staged_kernel(
    mA: cute.Tensor, mX: cute.Tensor, mY: cute.Tensor, alpha: Float32, mma: cute.TiledMma, copy: cute.TiledCopy
) -> None:
    thread, (block_n, block_m, _) = cute.arch.thread_idx()[0], cute.arch.block_idx()
    mine = copy.get_slice(thread)
    tAgA = mine.partition_S(cute.local_tile(mA, (HEIGHT, WIDTH), (block_m, block_n)))  # ((vector, 1), rows, columns)
    tArA = cute.make_rmem_tensor_like(tAgA)
    cute.copy(copy, tAgA, tArA)

    padded = cute.make_layout((HEIGHT, WIDTH), stride=(WIDTH + 8, 1))  # so that rows start in different banks
    sC = cute.make_tensor(cute.arch.alloc_smem(Float32, cute.cosize(padded), alignment=16), padded)
    cute.autovec_copy(product(mX, mY, mma), mma.get_slice(thread).partition_C(sC))  # in, as the product lies
    cute.arch.sync_threads()
    tArC = cute.make_rmem_tensor(tAgA.shape, Float32)
    cute.autovec_copy(mine.partition_S(sC), tArC)  # out, as the matrix lies

    tArA.store((tArA.load().to(Float32) + tArC.load() * alpha).to(mA.element_type))
    cute.copy(copy, tArA, tAgA)


@cute.jit
def staged(mA: cute.Tensor, mX: cute.Tensor, mY: cute.Tensor, alpha: Float32, stream: Any) -> None:
    staged_kernel(mA, mX, mY, alpha, tiled_mma(), tiled_copy(mA.element_type, 8, 16)).launch(
        grid=grid_of(mA, mX), block=[128, 1, 1], stream=stream
    )


# rung: end
RUNGS = {"rank k": [fragments, staged]}
