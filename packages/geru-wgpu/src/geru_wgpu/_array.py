"""The device array."""

import math
import operator
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from geru_wgpu._device import Gpu, gpu_of
from geru_wgpu._memory import Memory

#: The address of a NumPy array whose memory is never read.
_NOWHERE = 1 << 60
#: The types that geru's calls take, and bytes.
_TYPES: tuple[str, ...] = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128", "int32", "int64")
_TYPES += ("float8_e4m3fn", "float8_e5m2", "int8", "uint8")


class Layout:
    """A view of a buffer on a device, but for its offset. Asking NumPy for a type's name is slow, so this keeps it."""

    __slots__ = ("dtype", "gpu", "key", "nbytes", "shape", "strides", "type_name")

    def __init__(self, gpu: Gpu, dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...] | None = None) -> None:
        self.gpu, self.dtype, self.shape = gpu, np.dtype(dtype), shape
        self.type_name, self.nbytes = self.dtype.name, math.prod(shape) * self.dtype.itemsize
        if self.type_name not in _TYPES or not self.dtype.isnative:
            raise TypeError(f"a device array cannot have type {self.dtype}; use one of {', '.join(_TYPES)}")
        self.strides = self._row_major() if strides is None else strides
        self.key = gpu.ordinal, self.type_name, shape, self.strides

    def _row_major(self) -> tuple[int, ...]:
        return tuple(math.prod(self.shape[d + 1 :]) * self.dtype.itemsize for d in range(len(self.shape)))

    def is_row_major(self) -> bool:
        return all(n == 1 or own == s for n, own, s in zip(self.shape, self.strides, self._row_major(), strict=True))


class Array:
    """An array on a WebGPU device. `asarray` and `wrap` make one, and `np.asarray` reads it back.

    Indexing by integers, slices, `None` and `...` gives a view. Such a view can be assigned a number, host values or
    another device array. It has no arithmetic but geru's calls.
    """

    __slots__ = ("__weakref__", "_address", "_layout", "_memory")
    _address: int
    _layout: Layout
    _memory: Memory

    def __init__(self) -> None:
        raise TypeError("make an array with geru_wgpu.asarray or geru_wgpu.wrap")

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return self._layout.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._layout.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of its elements, as NumPy has it."""
        return self._layout.dtype

    @property
    def strides(self) -> tuple[int, ...]:
        """Its stride on each axis, in bytes."""
        return self._layout.strides

    @property
    def offset(self) -> int:
        """Where its first element is in the buffer, in bytes."""
        return self._address - self._memory.address

    @property
    def device(self) -> Any:
        """Its `wgpu.GPUDevice`."""
        return self._layout.gpu.device

    @property
    def buffer(self) -> Any:
        """Its `wgpu.GPUBuffer`. Asking for it submits the gathered calls. Later calls on it are submitted at once."""
        self._layout.gpu.heap.share(self._memory)
        self._layout.gpu.queue.flush()
        return self._memory.buffer

    @property
    def T(self) -> "Array":
        """A view with the axes reversed."""
        return self._view(self._phantom().T)

    @property
    def mT(self) -> "Array":
        """A view with the last two axes swapped."""
        return self._view(self._phantom().swapaxes(-1, -2))

    def tolist(self) -> Any:
        """Its values, as nested lists."""
        return np.asarray(self).tolist()

    def __len__(self) -> int:
        return len(self._phantom())

    def __repr__(self) -> str:
        return f"geru_wgpu.Array(shape={self.shape}, dtype={self.dtype})"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a device array cannot be pickled or copied; read it back with np.asarray")

    def __getitem__(self, index: Any) -> "Array":
        parts = index if isinstance(index, tuple) else (index,)
        for part in parts:
            if isinstance(part, bool) or not (
                part is None or part is ... or isinstance(part, int | np.integer | slice)
            ):
                raise TypeError(f"a device array takes integers, slices, None and ..., not {type(part).__name__}")
        return self._view(self._phantom()[parts if ... in parts else (*parts, ...)])  # which gives no scalar

    def __setitem__(self, index: Any, values: Any) -> None:
        target = self[index]
        source = asarray(values, self.dtype, device=self.device)
        if source._memory is self._memory:
            source = copied(source)
        _copy(source._view(np.broadcast_to(source._phantom(), target.shape)), target)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        from wgpu import BufferUsage

        if copy is False:
            raise ValueError("a device array cannot be read without a copy")
        layout, buffer = self._layout, self._memory.buffer
        if not (layout.is_row_major() and buffer.usage & BufferUsage.COPY_SRC):
            return np.asarray(copied(self), dtype)
        data = layout.gpu.queue.read(buffer, self.offset, layout.nbytes)
        return np.asarray(data.view(self.dtype).reshape(self.shape), dtype)

    def _phantom(self) -> NDArray[Any]:
        """A NumPy array with this layout, which works out views. Its memory does not exist, and is never read."""
        interface = {"shape": self.shape, "strides": self.strides, "typestr": f"|V{self.dtype.itemsize}"}
        return np.asarray(SimpleNamespace(__array_interface__=interface | {"version": 3, "data": (_NOWHERE, True)}))

    def _view(self, phantom: NDArray[Any]) -> "Array":
        offset = self.offset + phantom.ctypes.data - _NOWHERE if phantom.size else 0
        return _array(Layout(self._layout.gpu, self.dtype, phantom.shape, phantom.strides), self._memory, offset)


def _array(layout: Layout, memory: Memory, offset: int) -> Array:
    array = object.__new__(Array)
    array._layout, array._memory, array._address = layout, memory, memory.address + offset
    return array


def empty(layout: Layout) -> Array:
    """A new array. The layout must be row-major."""
    return _array(layout, layout.gpu.heap.allocate(layout.nbytes), 0)


def strided(array: Array, dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Array:
    """Any view of an array's buffer. Unlike `wrap`, this checks nothing, and calls on the view are still gathered."""
    return _array(Layout(array._layout.gpu, dtype, shape, strides), array._memory, offset)


def copied(array: Array) -> Array:
    """A copy in new, row-major memory."""
    target = empty(Layout(array._layout.gpu, array.dtype, array.shape))
    _copy(array, target)
    return target


def _copy(source: Array, target: Array) -> None:
    from geru_wgpu._copy import copy

    each = [(array._address, array.strides) for array in (source, target)]
    copy(target._layout.gpu, target.shape, target.dtype.itemsize, *each)


def asarray(values: Any, dtype: Any = None, *, device: Any = None) -> Array:
    """A row-major copy, on a device, of whatever `np.asarray` takes. An array that is there already is returned.

    `device` is a `wgpu.GPUDevice`. The default is one of geru's own, on the machine's best adapter.
    """
    if isinstance(values, Array) and device in (None, values.device):
        if dtype is None or np.dtype(dtype) == values.dtype:
            return values
        device = values.device
    if isinstance(values, np.ma.MaskedArray):
        raise TypeError("values is a masked array, whose mask would be lost; pass its .data")
    gpu = gpu_of(device)
    host = np.asarray(values, dtype)
    array = empty(Layout(gpu, host.dtype, host.shape))
    gpu.queue.write(array._memory.buffer, host.ravel().view(np.uint8))
    return array


def wrap(
    buffer: Any, device: Any, shape: Sequence[int], dtype: Any, *, offset: int = 0, strides: Sequence[int] | None = None
) -> Array:
    """An array in your own `wgpu.GPUBuffer`, which has the usage STORAGE and was made by `device`.

    `offset` and `strides` are in bytes, and are whole elements. Without `strides` it is row-major. Each call
    on the array is submitted at once, so it is in order with your own commands.
    """
    import wgpu

    if not isinstance(buffer, wgpu.GPUBuffer):
        raise TypeError(f"buffer must be a wgpu.GPUBuffer, not {type(buffer).__name__}")
    if not buffer.usage & wgpu.BufferUsage.STORAGE:
        raise ValueError("buffer lacks the usage STORAGE; create it with that")
    if buffer.map_state != "unmapped":
        raise ValueError("buffer is mapped; unmap it first")
    shape, offset = tuple(map(operator.index, shape)), operator.index(offset)
    layout = Layout(gpu_of(device), dtype, shape, None if strides is None else tuple(map(operator.index, strides)))
    if buffer._device is not layout.gpu.device:  # wgpu would abort the process at the first submit
        raise ValueError("buffer was made by another device; pass that as device")
    if min(shape, default=0) < 0 or len(layout.strides) != len(shape):
        raise ValueError(f"shape {shape} needs lengths of 0 or more, and a stride for each, not {layout.strides}")
    if any(step % layout.dtype.itemsize for step in (offset, *layout.strides)):
        raise ValueError(
            f"offset {offset} and strides {layout.strides} must be whole {layout.dtype} elements, in bytes"
        )
    if 0 in shape:
        return empty(layout)
    reaches = [(n - 1) * stride for n, stride in zip(shape, layout.strides, strict=True)]
    low = offset + sum(reach for reach in reaches if reach < 0)
    high = offset + sum(reach for reach in reaches if reach > 0) + layout.dtype.itemsize
    if low < 0 or high > buffer.size // 4 * 4:
        raise ValueError(
            f"the array covers bytes {low} to {high}, but buffer has {buffer.size // 4 * 4} in whole words"
        )
    return _array(layout, layout.gpu.heap.adopt(buffer), offset)
