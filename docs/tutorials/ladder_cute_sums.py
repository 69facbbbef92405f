"""A row sum and the recurrent step in the CuTe DSL."""

from typing import Any

import cutlass
from cute_launch import needs
from cutlass import Float32, cute
from ladder_cute_copies import tiled_copy


# part: warp_sum
def warp_sum(values: cute.TensorSSA) -> Float32:
    """Add up the values of a warp's 32 threads. Every thread gets the total."""
    total = values.reduce(cute.ReductionOp.ADD, 0.0, 0)
    for distance in (16, 8, 4, 2, 1):
        total += cute.arch.shuffle_sync_bfly(total, distance)  # that of thread `lane ^ distance`
    return total


# rung: row_sum
@cute.kernel
def row_sum_kernel(
    mA: cute.Tensor, x: cute.Tensor, mY: cute.Tensor, totals: cute.Tensor, alpha: Float32, copy: cute.TiledCopy
) -> None:
    thread, i = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]  # one block owns a whole row
    n, mine, scale = mA.shape[1], copy.get_slice(thread), alpha * x[i].to(Float32)
    gA, gC = cute.local_tile(mA, (1, n), (i, 0)), cute.make_identity_tensor((1, n))
    tAgA, tAgY, tAgC = [mine.partition_S(t) for t in (gA, mY, gC)]  # ((vector, 1), 1, repeats)
    tArA, tArY = cute.make_rmem_tensor_like(tAgA[None, 0, 0]), cute.make_rmem_tensor_like(tAgY[None, 0, 0])

    partial = cute.make_rmem_tensor(tArA.shape, Float32)
    partial.fill(0)
    for repeat in range(cute.size(tAgA, mode=[2])):
        if tAgC[0, 0, repeat][1] < n:
            cute.copy(copy, tAgA[None, 0, repeat], tArA)
            cute.copy(copy, tAgY[None, 0, repeat], tArY)
            new = tArA.load().to(Float32) + tArY.load().to(Float32) * scale
            tArA.store(new.to(mA.element_type))
            cute.copy(copy, tArA, tAgA[None, 0, repeat])
            partial.store(partial.load() + new)  # each thread adds up its own elements

    sums = cute.make_tensor(cute.arch.alloc_smem(Float32, 8), cute.make_layout(8))  # one for each warp
    total = warp_sum(partial.load())
    if thread % 32 == 0:
        sums[thread // 32] = total
    cute.arch.sync_threads()
    if thread == 0:
        totals[i] = sums.load().reduce(cute.ReductionOp.ADD, 0.0, 0)


@cute.jit
def row_sum(mA: cute.Tensor, x: cute.Tensor, y: cute.Tensor, totals: cute.Tensor, alpha: Float32, stream: Any) -> None:
    m, n = mA.shape
    needs(n * mA.element_type.width % 128 == 0, "rows of whole vectors")
    mY, copy = cute.make_tensor(y.iterator, cute.make_layout((1, n))), tiled_copy(mA.element_type, 1, 256)
    row_sum_kernel(mA, x, mY, totals, alpha, copy).launch(grid=[m, 1, 1], block=[256, 1, 1], stream=stream)


# rung: step
@cute.kernel
def step_kernel(mS: cute.Tensor, operands: tuple[cute.Tensor, ...], copy: cute.TiledCopy) -> None:
    x, y, query, alpha, decay, out = operands
    thread, (block_m, b, _) = cute.arch.thread_idx()[0], cute.arch.block_idx()  # b says which state
    mine = copy.get_slice(thread)
    gS = cute.local_tile(mS[b, None, None], (16, 128), (block_m, 0))
    gC = cute.local_tile(cute.make_identity_tensor(mS.shape[1:]), (16, 128), (block_m, 0))
    tSgS, tSgC = mine.partition_S(gS), mine.partition_S(gC)  # ((4, 1), 4 rows, 1)
    tSrS = cute.make_rmem_tensor_like(tSgS)
    cute.copy(copy, tSgS, tSrS)

    def columns_of(vector: cute.Tensor) -> cute.TensorSSA:
        spread = cute.make_tensor(vector.iterator, cute.make_layout((16, 128), stride=(0, 1)))
        return mine.partition_S(spread)[None, 0, 0].load()  # (4, 1)

    key, reader, rows = columns_of(y[b, None]), columns_of(query[b, None]), range(cute.size(tSgS, mode=[1]))
    values, strength, keep = [x[b, tSgC[0, row, 0][0]] for row in rows], alpha[b], decay[b]
    for row in cutlass.range_constexpr(len(rows)):
        state = tSrS[None, row, 0].load() * keep
        error = values[row] - warp_sum(state * key)
        state += key * (strength * error)
        tSrS[None, row, 0].store(state)
        result = warp_sum(state * reader)
        if thread % 32 == 0:
            out[b, tSgC[0, row, 0][0]] = result
    cute.copy(copy, tSrS, tSgS)


@cute.jit
def step(
    mS: cute.Tensor,
    x: cute.Tensor,
    y: cute.Tensor,
    query: cute.Tensor,
    alpha: cute.Tensor,
    decay: cute.Tensor,
    out: cute.Tensor,
    stream: Any,
) -> None:
    batch, m, n = mS.shape
    needs((mS.element_type, m % 16, n) == (Float32, 0, 128), "float32, 128 columns and a multiple of 16 rows")
    step_kernel(mS, (x, y, query, alpha, decay, out), tiled_copy(Float32, 4, 32)).launch(
        grid=[m // 16, batch, 1], block=[128, 1, 1], stream=stream
    )


# rung: end
RUNGS = {"row sum": [row_sum], "step": [step]}
