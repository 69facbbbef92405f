"""The WebGPU devices that geru has met, and what it keeps for each."""

import functools
import threading
from contextvars import ContextVar
from typing import Any

import geru
from geru.plugin import uninterrupted
from geru_wgpu import _drivers
from geru_wgpu._memory import Heap
from geru_wgpu._queue import Queue
from geru_wgpu._quirks import SUBGROUPS, Quirks, quirks_of

#: Kernels work on the bits of a float64, so they need integers of that size too.
_FLOAT64 = {"shader-f64", "shader-int64"}


class Gpu:
    def __init__(self, device: Any, ordinal: int) -> None:
        self.device, self.ordinal, self.limits = device, ordinal, device.limits
        self.is_software = _drivers.is_software(device.adapter)
        self.has_float64 = set(device.features) >= _FLOAT64
        self.queue = Queue(device)
        self.heap = Heap(device, self.queue)
        #: The compiled pipelines by their source, which several specs may share.
        self.pipelines: dict[str, Any] = {}

    @functools.cached_property
    def quirks(self) -> Quirks:
        return quirks_of(self.device)


#: The devices by their ordinals. They last as long as the process, as do core's kernels.
gpus: list[Gpu] = []
#: The one that core is compiling for.
current: ContextVar[Gpu] = ContextVar("geru_wgpu.current")
_lock = threading.RLock()


@functools.cache
def _default_device() -> Any:
    """A device on the best adapter. wgpu gives it all of that adapter's limits."""
    adapters = _drivers.adapters()
    if not adapters:
        raise geru.BackendUnavailable(_drivers.NO_DRIVER)
    best = adapters[0]
    return best.request_device_sync(required_features=sorted((_FLOAT64 | SUBGROUPS) & best.features))


@uninterrupted
def gpu_of(device: Any = None) -> Gpu:
    """None stands for a device of geru's own, on the best adapter."""
    import ml_dtypes  # noqa: F401 (teaches NumPy the names of its types)
    import wgpu

    if not isinstance(device, wgpu.GPUDevice | None):
        raise TypeError(f"device must be a wgpu.GPUDevice, not {type(device).__name__}")
    with _lock:
        device = device or _default_device()
        if all(gpu.device is not device for gpu in gpus):
            gpus.append(Gpu(device, len(gpus)))
        return next(gpu for gpu in gpus if gpu.device is device)


def flush(*, wait: bool = False) -> None:
    """Submit the calls that have been gathered, on every device. With `wait`, return when they are done."""
    for gpu in gpus:
        if wait:
            gpu.queue.wait()
        else:
            gpu.queue.flush()
