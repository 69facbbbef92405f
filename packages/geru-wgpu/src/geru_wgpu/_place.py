"""The device array, for the conformance suite. Only the suite imports this."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from geru_conformance import Place
from geru_wgpu._array import Layout, empty, strided
from geru_wgpu._device import flush, gpu_of


class WgpuPlace(Place):
    library, kind = "geru_wgpu", "wgpu"

    def __init__(self) -> None:
        self._gpu = gpu_of()

    def has(self, dtype: Any) -> bool:
        return self._gpu.has_float64 or np.dtype(dtype) not in (np.float64, np.complex128)

    def allocate(self, size: int) -> Any:
        return empty(Layout(self._gpu, np.uint8, (size,)))

    def upload(self, memory: Any, data: NDArray[np.uint8]) -> None:
        self._gpu.queue.write(memory._memory.buffer, data)

    def view(self, memory: Any, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Any:
        return strided(memory, dtype, tuple(shape), tuple(strides), offset)

    def free_bytes(self) -> int:
        """WebGPU does not say. The tests read their arrays back, so the host's memory is a limit too."""
        return min(2 * self._gpu.limits["max-buffer-size"], super().free_bytes())

    def synchronize(self) -> None:
        flush(wait=True)
