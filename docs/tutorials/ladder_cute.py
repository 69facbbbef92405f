"""The rank-1 update in the CuTe DSL, rung by rung. Each kernel is compiled for the exact shape of its matrix."""

from typing import Any

import cutlass
from cute_launch import needs
from cutlass import Float32, cute

THREADS = 256


# rung: elements
@cute.kernel
def elements_kernel(a: cute.Tensor, x: cute.Tensor, y: cute.Tensor, alpha: Float32) -> None:
    number = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]
    if number < cute.size(a):
        j, i = cute.idx2crd(number, a.shape[::-1])  # the first coordinate varies fastest
        a[i, j] = (a[i, j].to(Float32) + alpha * x[i].to(Float32) * y[j].to(Float32)).to(a.element_type)


@cute.jit
def elements(a: cute.Tensor, x: cute.Tensor, y: cute.Tensor, alpha: Float32, stream: Any) -> None:
    blocks = cute.ceil_div(cute.size(a), THREADS)
    elements_kernel(a, x, y, alpha).launch(grid=[blocks, 1, 1], block=[THREADS, 1, 1], stream=stream)


# rung: vectors
@cute.kernel
def vectors_kernel(a: cute.Tensor, x: cute.Tensor, y: cute.Tensor, alpha: Float32) -> None:
    number = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]
    if number < cute.size(a, mode=[1]):
        j, i = cute.idx2crd(number, a.shape[1][::-1])
        mine = a[(0, None), (i, j)]  # (vector,)
        term = y[None, j].load().to(Float32) * (alpha * x[i].to(Float32))
        mine.store((mine.load().to(Float32) + term).to(a.element_type))


@cute.jit
def vectors(a: cute.Tensor, x: cute.Tensor, y: cute.Tensor, alpha: Float32, stream: Any) -> None:
    vector = 128 // a.element_type.width
    needs(a.shape[1] % vector == 0, "rows of whole vectors")
    cut_a = cute.zipped_divide(a, (1, vector))  # ((1, vector), (m, n / vector))
    cut_y = cute.logical_divide(y, cute.make_layout(vector))  # (vector, n / vector)
    blocks = cute.ceil_div(cute.size(cut_a, mode=[1]), THREADS)
    vectors_kernel(cut_a, x, cut_y, alpha).launch(grid=[blocks, 1, 1], block=[THREADS, 1, 1], stream=stream)


# rung: tiles
@cute.kernel
def tiles_kernel(
    a: cute.Tensor,
    x: cute.Tensor,
    y: cute.Tensor,
    coords: cute.Tensor,
    alpha: Float32,
    layout: cute.Layout,
    shape: cute.Shape,
) -> None:
    thread, (block_n, block_m, _) = cute.arch.thread_idx()[0], cute.arch.block_idx()
    # Each argument is (tile, tiles). Take this block's tile, then this thread's (vector, rows) of it.
    a, x, y, coords = [
        cute.composition(t[(None, None), (block_m, block_n)], layout)[thread, (None, None)] for t in (a, x, y, coords)
    ]
    held = cute.make_rmem_tensor(a.shape, a.element_type)
    for row in cutlass.range_constexpr(cute.size(a, mode=[1])):  # every load before any store
        if cute.elem_less(coords[0, row], shape):
            cute.autovec_copy(a[None, row], held[None, row])
    for row in cutlass.range_constexpr(cute.size(a, mode=[1])):
        if cute.elem_less(coords[0, row], shape):
            term = y[None, row].load().to(Float32) * (alpha * x[0, row].to(Float32))
            a[None, row].store((held[None, row].load().to(Float32) + term).to(a.element_type))


@cute.jit
def tiles(a: cute.Tensor, x: cute.Tensor, y: cute.Tensor, alpha: Float32, stream: Any) -> None:
    vector = 128 // a.element_type.width
    needs(a.shape[1] % vector == 0, "rows of whole vectors")
    threads = cute.make_ordered_layout((1, THREADS), order=(1, 0))
    values = cute.make_ordered_layout((2, vector), order=(1, 0))
    tiler, layout = cute.make_layout_tv(threads, values)  # (thread, value) -> a coordinate in the tile
    # A stride of 0 spreads a vector over the matrix, so that one layout cuts all four alike.
    wide_x = cute.make_tensor(x.iterator, cute.make_layout(a.shape, stride=(1, 0)))
    wide_y = cute.make_tensor(y.iterator, cute.make_layout(a.shape, stride=(0, 1)))
    cut = [cute.zipped_divide(t, tiler) for t in (a, wide_x, wide_y, cute.make_identity_tensor(a.shape))]
    tiles_m, tiles_n = cut[0].shape[1]
    tiles_kernel(*cut, alpha, layout, a.shape).launch(grid=[tiles_n, tiles_m, 1], block=[THREADS, 1, 1], stream=stream)


# rung: end
RUNGS = {"update": [elements, vectors, tiles]}
