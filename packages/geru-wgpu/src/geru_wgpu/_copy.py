"""Copying between any two layouts: the flat `ger` kernel, with a program that does no arithmetic."""

import functools

from geru.toolkit import Formula, GerSpec, LaunchArgs, Program, TensorSpec, Tile
from geru_wgpu._device import Gpu
from geru_wgpu._ger import GerKernel
from geru_wgpu._queue import Work

#: An address, and strides in bytes.
View = tuple[int, tuple[int, ...]]


@functools.cache
def _kernel(gpu: Gpu, unit: int, rank: int) -> GerKernel:
    dtype = {1: "int8", 2: "bfloat16", 4: "float32"}[unit]
    tensor = TensorSpec(dtype, tuple(range(rank)), per_element=True, per_row=True)
    nothing = Formula((), ())
    program = Program(nothing, Formula((("input", 0, 0),), (0,)), (), nothing)
    tile = Tile(threads_n=128, threads_m=1, rows_per_thread=4, vector=1, vectorized=True)
    spec = GerSpec(flat=True, tile=tile, rank=rank, real="float32", program=program, tensors=(tensor, tensor), out=1)
    return GerKernel(gpu, spec)


def copy(gpu: Gpu, shape: tuple[int, ...], itemsize: int, source: View, target: View) -> None:
    """The two share no element. A wide element is copied as words, along an axis of its own."""
    if 0 in shape:
        return
    unit = min(itemsize, 4)
    axes = [(itemsize // unit, unit, unit), *zip(shape, source[1], target[1], strict=True)]
    axes = sorted([axis for axis in axes if axis[0] > 1] or axes[:1], key=lambda axis: abs(axis[2]))
    sizes, *steps = zip(*axes, strict=True)
    strides = tuple(tuple(step // unit for step in own) for own in steps)
    args = LaunchArgs(0, (), tuple((size, 0, 0) for size in sizes), strides)  # the kernel needs only these
    work: Work = []
    _kernel(gpu, unit, len(axes)).bind(args)(work, source[0], target[0])
    gpu.queue.add(work)
