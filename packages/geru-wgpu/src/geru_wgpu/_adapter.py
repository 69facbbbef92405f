"""What core needs to know of the device array."""

import functools
import operator
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from geru.plugin import Adapter, ArrayInfo, Device, Guard, Operand, guards_on
from geru_wgpu._array import Array, Layout, asarray, copied, empty, strided
from geru_wgpu._device import current, gpu_of, gpus
from geru_wgpu._drivers import name_of

#: Scratch arrays repeat this many random values, a prime number of them.
_RANDOM_VALUES = 65_521

_row_major = functools.lru_cache(maxsize=256)(Layout)


class WgpuAdapter(Adapter):
    api_version = 1
    array_type = Array
    address = staticmethod(operator.attrgetter("_address"))  # type: ignore[assignment]

    def signature(self, array: Any) -> tuple[Any, int]:
        return (type(array), array._layout.key, array._address & 15), array._address

    def guards(self, arrays: Sequence[Any], any_size: bool) -> Sequence[Guard] | None:
        return None if any_size else guards_on(arrays, "_layout.key")

    def describe(self, array: Any) -> ArrayInfo:
        layout = array._layout
        return ArrayInfo(
            shape=layout.shape,
            byte_strides=layout.strides,
            dtype=layout.type_name,
            device=Device("wgpu", layout.gpu.ordinal),
            address=array._address,
        )

    def copy(self, array: Any) -> Any:
        return copied(array)

    def empty(self, like: Any, shape: tuple[int, ...], temporary: bool = False) -> Any:
        return empty(_row_major(like._layout.gpu, like._layout.type_name, shape))

    def empty_of_type(self, like: Any, shape: tuple[int, ...], dtype: str) -> Any:
        return empty(_row_major(like._layout.gpu, dtype, shape))

    def scratch(self, operand: Operand, device: Device) -> Any:
        (low, high), size = operand.span, operand.itemsize
        first = -low + (operand.misalignment // size + low) % (16 // size)
        if operand.dtype in ("int32", "int64"):
            values = np.arange(-first, high, dtype=operand.dtype)
        else:
            random = np.random.default_rng(0).standard_normal(_RANDOM_VALUES).astype(operand.dtype)
            values = np.resize(random, first + high)
        run = asarray(values, device=gpus[device.ordinal].device)
        return strided(run, run.dtype, operand.shape, tuple(s * size for s in operand.strides), first * size)

    def has(self, device: Device) -> bool:
        """Ordinals are given to devices as they are met, so the first question opens one."""
        return device.kind == "wgpu" and device.ordinal < len(gpus or [gpu_of()])

    @contextmanager
    def on_device(self, device: Device) -> Iterator[None]:
        token = current.set(gpus[device.ordinal])
        try:
            yield
        finally:
            current.reset(token)

    def device_name(self, device: Device) -> str:
        return name_of(gpus[device.ordinal].device.adapter)

    def stopwatch(self, work: Callable[[], object], device: Device) -> Callable[[], float]:
        """By the host's clock, as timestamps are optional. So the time includes that of the calls and submits."""
        queue = gpus[device.ordinal].queue

        def seconds() -> float:
            queue.wait()
            start = time.perf_counter()
            work()
            queue.wait()
            return time.perf_counter() - start

        return seconds
