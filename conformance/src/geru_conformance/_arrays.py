"""Test arrays: any layout, inside guard bands, with a copy on the host to check against."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from geru_conformance._place import Place


@dataclass(frozen=True)
class Layout:
    #: Axes from the finest, counted from the end. Those left out follow in row-major order.
    order: tuple[int, ...] = ()
    #: The step along the finest axes; negative ones run backwards.
    steps: tuple[int, ...] = ()
    #: Unused elements after each run along the finest axis, and before the first element.
    padding: int = 0
    offset: int = 0

    def strides(self, shape: tuple[int, ...], signed: bool) -> tuple[list[int], int]:
        """The strides in elements, and how many elements they cover."""
        axes = [len(shape) + axis for axis in self.order if -axis <= len(shape)]
        axes += [axis for axis in reversed(range(len(shape))) if axis not in axes]
        strides, covered = [0] * len(shape), 1
        for k, axis in enumerate(axes):
            step = self.steps[k] if k < len(self.steps) else 1
            strides[axis] = covered * (step if signed else abs(step))
            covered *= max(1, shape[axis]) * abs(step)
            covered += self.padding if k == 0 else 0
        return strides, covered


LAYOUTS = {
    "row": Layout(),
    "column": Layout(order=(-2, -1)),
    "padded": Layout(padding=8),
    "offset": Layout(offset=1),
    "view": Layout(padding=1, offset=3),
    "column view": Layout(order=(-2, -1), padding=3, offset=1),
    "stepped": Layout(steps=(2, 2)),
    "reversed": Layout(steps=(-1, -1)),
    "upside down": Layout(steps=(1, -1)),
    "batch first": Layout(order=(-3,)),
}


class Memory:
    """One allocation, and the bytes that it should hold."""

    def __init__(self, place: Place, size: int) -> None:
        self.place, self.expected, self.device = place, np.zeros(size, np.uint8), place.allocate(size)

    def push(self) -> None:
        self.place.upload(self.device, self.expected)


class Array:
    """`native` is the library's array. `host` is the same view of what its memory should hold."""

    def __init__(self, memory: Memory, host: NDArray[Any]) -> None:
        self.memory, self.host = memory, host
        self._offset = host.ctypes.data - memory.expected.ctypes.data if host.size else 0
        self.native = memory.place.view(memory.device, host.dtype.name, host.shape, host.strides, self._offset)
        self._lazy_bit = ""

    def set_lazy_bit(self, bit: str) -> None:
        """Make a tensor stand for the "conj" or the "neg" of what its memory holds."""
        self._lazy_bit, self.native = bit, self.native.conj() if bit == "conj" else self.native._neg_view()

    def meaning(self, stored: NDArray[Any]) -> NDArray[Any]:
        return stored.conj() if self._lazy_bit == "conj" else -stored if self._lazy_bit else stored

    @classmethod
    def of(cls, place: Place, values: NDArray[Any], layout: Layout, guard: float, margin: int) -> "Array":
        """`margin` bytes before and after the values hold `guard`, as do the gaps between them."""
        size = values.itemsize
        strides, covered = layout.strides(values.shape, place.negative_strides)
        memory = Memory(place, 2 * margin + (covered + layout.offset) * size)
        memory.expected.view(values.dtype)[:] = guard
        first = layout.offset + sum(-s * (max(1, n) - 1) for s, n in zip(strides, values.shape, strict=True) if s < 0)
        host = np.ndarray(
            values.shape, values.dtype, memory.expected, margin + first * size, [s * size for s in strides]
        )
        host[...] = values
        memory.push()
        return cls(memory, host)

    def view(self, function: Callable[[NDArray[Any]], NDArray[Any]]) -> "Array":
        view = Array(self.memory, function(self.host))
        if self._lazy_bit:
            view.set_lazy_bit(self._lazy_bit)
        return view

    def __getitem__(self, index: Any) -> "Array":
        return self.view(lambda host: host[index])

    def within(self, data: NDArray[np.uint8]) -> NDArray[Any]:
        """The same view of another copy of its memory."""
        return np.ndarray(self.host.shape, self.host.dtype, data, self._offset, self.host.strides)

    def read(self) -> NDArray[Any]:
        return self.within(self.memory.place.download(self.memory.device))


def native(value: Any) -> Any:
    return value.native if isinstance(value, Array) else value


def wide(value: Any) -> Any:
    """An argument's values now, in float64 or complex128."""
    if not isinstance(value, Array):
        return value
    return value.meaning(value.host.astype(np.complex128 if value.host.dtype.kind == "c" else np.float64))
