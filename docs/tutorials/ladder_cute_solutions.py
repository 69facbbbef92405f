"""Solutions to the exercises of the CuTe tutorial."""

from typing import Any

import cutlass
from cute_launch import needs
from cutlass import Float32, cute
from ladder_cute import tiles_kernel
from ladder_cute_copies import predicated_kernel, tiled_copy


@cute.jit
def eight_rows_of_threads(a: cute.Tensor, x: cute.Tensor, y: cute.Tensor, alpha: Float32, stream: Any) -> None:
    """Exercise 2. A warp still takes 512 contiguous bytes, and a thread still has 32 bytes in flight."""
    vector = 128 // a.element_type.width
    needs(a.shape[1] % vector == 0, "rows of whole vectors")
    threads = cute.make_ordered_layout((8, 32), order=(1, 0))
    tiler, layout = cute.make_layout_tv(threads, cute.make_ordered_layout((2, vector), order=(1, 0)))
    wide_x = cute.make_tensor(x.iterator, cute.make_layout(a.shape, stride=(1, 0)))
    wide_y = cute.make_tensor(y.iterator, cute.make_layout(a.shape, stride=(0, 1)))
    cut = [cute.zipped_divide(t, tiler) for t in (a, wide_x, wide_y, cute.make_identity_tensor(a.shape))]
    tiles_m, tiles_n = cut[0].shape[1]
    tiles_kernel(*cut, alpha, layout, a.shape).launch(grid=[tiles_n, tiles_m, 1], block=[256, 1, 1], stream=stream)


@cute.jit
def four_rows(mA: cute.Tensor, x: cute.Tensor, y: cute.Tensor, alpha: Float32, stream: Any) -> None:
    """Exercise 3. The threads' pattern repeats four times down the tile, so `tAgA` is ((vector, 1), 4, 1)."""
    vector = 128 // mA.element_type.width
    needs(mA.shape[1] % vector == 0, "rows of whole vectors")
    copy, tiler = tiled_copy(mA.element_type, 1, 256), (4, 256 * vector)
    mX = cute.make_tensor(x.iterator, cute.make_layout(mA.shape, stride=(1, 0)))
    mY = cute.make_tensor(y.iterator, cute.make_layout(mA.shape, stride=(0, 1)))
    tiles_m, tiles_n = cute.ceil_div(mA.shape, tiler)
    predicated_kernel(mA, mX, mY, alpha, copy, tiler).launch(
        grid=[tiles_n, tiles_m, 1], block=[256, 1, 1], stream=stream
    )


def half_warp_sum(values: cute.TensorSSA) -> Float32:
    """The round at a distance of 16 is gone, since it would add in the other row of the warp."""
    total = values.reduce(cute.ReductionOp.ADD, 0.0, 0)
    for distance in (8, 4, 2, 1):
        total += cute.arch.shuffle_sync_bfly(total, distance)
    return total


@cute.kernel
def half_warps_kernel(mS: cute.Tensor, operands: tuple[cute.Tensor, ...], copy: cute.TiledCopy) -> None:
    x, y, query, alpha, decay, out = operands
    thread, (block_m, b, _) = cute.arch.thread_idx()[0], cute.arch.block_idx()
    mine = copy.get_slice(thread)
    mY, mQ = [cute.make_tensor(v[b, None].iterator, cute.make_layout(mS.shape[1:], stride=(0, 1))) for v in (y, query)]
    matrices = mS[b, None, None], mY, mQ, cute.make_identity_tensor(mS.shape[1:])
    tSgS, tSgY, tSgQ, tSgC = [mine.partition_S(cute.local_tile(t, (16, 128), (block_m, 0))) for t in matrices]
    tSrS = cute.make_rmem_tensor_like(tSgS)  # ((4, 1), 2 rows, 2 repeats along a row)
    cute.copy(copy, tSgS, tSrS)

    key, reader = tSgY[None, 0, None].load(), tSgQ[None, 0, None].load()
    for row in cutlass.range_constexpr(cute.size(tSgS, mode=[1])):
        i = tSgC[0, row, 0][0]
        state = tSrS[None, row, None].load() * decay[b]
        state += key * (alpha[b] * (x[b, i] - half_warp_sum(state * key)))
        tSrS[None, row, None].store(state)
        result = half_warp_sum(state * reader)
        if thread % 16 == 0:
            out[b, i] = result
    cute.copy(copy, tSrS, tSgS)


@cute.jit
def half_warps(
    mS: cute.Tensor,
    x: cute.Tensor,
    y: cute.Tensor,
    query: cute.Tensor,
    alpha: cute.Tensor,
    decay: cute.Tensor,
    out: cute.Tensor,
    stream: Any,
) -> None:
    """Exercise 4."""
    batch, m, n = mS.shape
    needs((mS.element_type, m % 16, n) == (Float32, 0, 128), "float32, 128 columns and a multiple of 16 rows")
    half_warps_kernel(mS, (x, y, query, alpha, decay, out), tiled_copy(Float32, 8, 16)).launch(
        grid=[m // 16, batch, 1], block=[128, 1, 1], stream=stream
    )


RUNGS = {"update": [eight_rows_of_threads, four_rows], "step": [half_warps]}
