"""The rank-1 update with CuTe's `TiledCopy`, for any width."""

from typing import Any

import cutlass
from cute_launch import needs
from cutlass import Boolean, Float32, Int32, cute


# part: tiled_copy
def tiled_copy(dtype: Any, threads_m: int, threads_n: int) -> cute.TiledCopy:
    """`threads_m` × `threads_n` threads, of which each moves 16 bytes of one row."""
    atom = cute.make_copy_atom(cute.nvgpu.CopyUniversalOp(), dtype, num_bits_per_copy=128)
    threads = cute.make_ordered_layout((threads_m, threads_n), order=(1, 0))
    values = cute.make_layout((1, 128 // dtype.width))
    return cute.make_tiled_copy_tv(atom, threads, values)


# rung: predicated
@cute.kernel
def predicated_kernel(
    mA: cute.Tensor, mX: cute.Tensor, mY: cute.Tensor, alpha: Float32, copy: cute.TiledCopy, tiler: cutlass.Constexpr
) -> None:
    thread, (block_n, block_m, _) = cute.arch.thread_idx()[0], cute.arch.block_idx()
    mC = cute.make_identity_tensor(mA.shape)  # holds each element's own coordinates
    gA, gX, gY, gC = [cute.local_tile(t, tiler, (block_m, block_n)) for t in (mA, mX, mY, mC)]  # this block's tile

    mine = copy.get_slice(thread)
    tAgA, tAgX, tAgY, tAgC = [mine.partition_S(t) for t in (gA, gX, gY, gC)]  # ((vector, 1), rows, 1)
    tApA = cute.make_rmem_tensor((1, cute.size(tAgA, mode=[1]), 1), Boolean)  # one for each 16-byte copy
    for row in cutlass.range_constexpr(cute.size(tApA)):
        tApA[row] = cute.elem_less(tAgC[0, row, 0], mA.shape)

    tArA, tArY = cute.make_rmem_tensor_like(tAgA), cute.make_rmem_tensor(tAgA.shape, mY.element_type)
    tArA.fill(0)
    tArY.fill(0)
    cute.copy(copy, tAgA, tArA, pred=tApA)
    cute.copy(copy, tAgY, tArY, pred=tApA)
    for row in cutlass.range_constexpr(cute.size(tApA)):
        if tApA[row]:
            term = tArY[None, row, 0].load().to(Float32) * (alpha * tAgX[0, row, 0].to(Float32))
            tArA[None, row, 0].store((tArA[None, row, 0].load().to(Float32) + term).to(mA.element_type))
    cute.copy(copy, tArA, tAgA, pred=tApA)


@cute.jit
def predicated(mA: cute.Tensor, x: cute.Tensor, y: cute.Tensor, alpha: Float32, stream: Any) -> None:
    vector = 128 // mA.element_type.width
    needs(mA.shape[1] % vector == 0, "rows of whole vectors")
    copy, tiler = tiled_copy(mA.element_type, 1, 256), (2, 256 * vector)
    mX = cute.make_tensor(x.iterator, cute.make_layout(mA.shape, stride=(1, 0)))
    mY = cute.make_tensor(y.iterator, cute.make_layout(mA.shape, stride=(0, 1)))
    tiles_m, tiles_n = cute.ceil_div(mA.shape, tiler)
    predicated_kernel(mA, mX, mY, alpha, copy, tiler).launch(
        grid=[tiles_n, tiles_m, 1], block=[256, 1, 1], stream=stream
    )


# rung: peeled
@cute.kernel
def peeled_kernel(mA: cute.Tensor, x: cute.Tensor, y: cute.Tensor, alpha: Float32, copy: cute.TiledCopy) -> None:
    thread, (block_n, i, _) = cute.arch.thread_idx()[0], cute.arch.block_idx()
    n, dtype, vector = mA.shape[1], mA.element_type, 128 // mA.element_type.width
    row, scale = mA[i, None], alpha * x[i].to(Float32)
    boundary = row.iterator.align(16)  # rounds the pointer up, and records the alignment in its type
    head = cutlass.min(Int32(boundary.toint() - row.iterator.toint()) // (dtype.width // 8), n)
    body = (n - head) // vector * vector

    def partition(pointer: cute.Pointer) -> cute.Tensor:
        tile = cute.local_tile(cute.make_tensor(pointer, cute.make_layout((1, n))), (1, 256 * vector), (0, block_n))
        return copy.get_slice(thread).partition_S(tile)  # ((vector, 1), 1, 1)

    tAgA, tAgY = partition(boundary), partition(y.iterator + head)
    tArA = cute.make_rmem_tensor_like(tAgA)
    if (block_n * 256 + thread) * vector < body:
        cute.copy(copy, tAgA, tArA)
        for k in cutlass.range_constexpr(vector):  # y + head is not aligned, so y comes an element at a time
            tArA[k] = (tArA[k].to(Float32) + scale * tAgY[k].to(Float32)).to(dtype)
        cute.copy(copy, tArA, tAgA)

    j = thread if thread < head else thread + body  # the few elements before and after the body
    if block_n == 0 and j < n:
        row[j] = (row[j].to(Float32) + scale * y[j].to(Float32)).to(dtype)


@cute.jit
def peeled(mA: cute.Tensor, x: cute.Tensor, y: cute.Tensor, alpha: Float32, stream: Any) -> None:
    (m, n), vector = mA.shape, 128 // mA.element_type.width
    grid = [max(1, cute.ceil_div(n // vector, 256)), m, 1]
    peeled_kernel(mA, x, y, alpha, tiled_copy(mA.element_type, 1, 256)).launch(
        grid=grid, block=[256, 1, 1], stream=stream
    )


# rung: end
RUNGS = {"update": [predicated, peeled]}
