"""Where arrays live: a library and a device. Tests describe arrays in NumPy, and a place mirrors them."""

import functools
import importlib.metadata
import importlib.util
import os
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy the names of its types)
import numpy as np
from numpy.typing import NDArray

from geru.plugin import Backend


class Place:
    """NumPy on the host."""

    name, library, on_gpu = "numpy", "numpy", False
    negative_strides = True

    def has(self, dtype: Any) -> bool:
        return True

    def allocate(self, size: int) -> Any:
        """Bytes that start on a 16-byte boundary."""
        memory = np.empty(size + 16, np.uint8)
        return memory[-memory.ctypes.data % 16 :][:size]

    def upload(self, memory: Any, data: NDArray[np.uint8]) -> None:
        memory[:] = data

    def download(self, array: Any) -> NDArray[Any]:
        return np.array(array)

    def view(self, memory: Any, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Any:
        """`strides` and `offset` are in bytes."""
        return np.ndarray(shape, dtype, memory, offset, strides)

    def free_bytes(self) -> int:
        return (
            os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if "SC_AVPHYS_PAGES" in os.sysconf_names else 0
        )

    def capture(self, work: Any) -> Any:
        """Capture `work` in a CUDA graph, and return what replays it."""
        raise NotImplementedError

    def side_stream(self) -> Any:
        """A context manager for a stream that does not wait for the default one."""
        raise NotImplementedError

    def stall(self) -> None:
        """Keep the current stream busy for some tens of milliseconds."""
        raise NotImplementedError

    def synchronize(self) -> None:
        pass

    def stop_caching(self) -> None:
        """Make each array an allocation of its own."""


class TorchPlace(Place):
    library, negative_strides = "torch", False

    def __init__(self, device: str) -> None:
        import torch

        self.torch, self.device, self.name, self.on_gpu = torch, device, f"torch-{device}", device == "cuda"

    def allocate(self, size: int) -> Any:
        return self.torch.empty(size, dtype=self.torch.uint8, device=self.device)

    def upload(self, memory: Any, data: NDArray[np.uint8]) -> None:
        memory.copy_(self.torch.from_numpy(data))

    def download(self, array: Any) -> NDArray[Any]:
        plain = self.torch.empty(array.shape, dtype=array.dtype).copy_(array.detach())
        data = plain.reshape(-1).view(self.torch.uint8).numpy() if plain.numel() else np.empty(0, np.uint8)
        return data.view(str(array.dtype).removeprefix("torch.")).reshape(array.shape)

    def view(self, memory: Any, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Any:
        size = np.dtype(dtype).itemsize
        empty = self.torch.empty(0, dtype=getattr(self.torch, dtype), device=self.device)
        return empty.set_(memory.untyped_storage(), offset // size, shape, [stride // size for stride in strides])

    def free_bytes(self) -> int:
        if not self.on_gpu:
            return super().free_bytes()
        self.torch.cuda.empty_cache()
        return self.torch.cuda.mem_get_info()[0]

    def capture(self, work: Any) -> Any:
        graph = self.torch.cuda.CUDAGraph()
        with self.torch.cuda.graph(graph):
            work()
        return graph.replay

    def side_stream(self) -> Any:
        return self.torch.cuda.stream(self.torch.cuda.Stream())

    def stall(self) -> None:
        self.torch.cuda._sleep(50_000_000)

    def synchronize(self) -> None:
        if self.on_gpu:
            self.torch.cuda.synchronize()

    def stop_caching(self) -> None:
        os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"  # read at the first allocation


class CupyPlace(Place):
    name, library, on_gpu = "cupy", "cupy", True

    def __init__(self) -> None:
        import cupy

        self.cupy = cupy

    def has(self, dtype: Any) -> bool:
        return np.dtype(dtype).type.__module__ == "numpy"

    def allocate(self, size: int) -> Any:
        return self.cupy.empty(size, np.uint8)

    def upload(self, memory: Any, data: NDArray[np.uint8]) -> None:
        memory.set(data)

    def download(self, array: Any) -> NDArray[Any]:
        return array.get()

    def view(self, memory: Any, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Any:
        return self.cupy.ndarray(shape, dtype, memory.data + offset, strides)

    def free_bytes(self) -> int:
        self.cupy.get_default_memory_pool().free_all_blocks()
        return self.cupy.cuda.Device().mem_info[0]

    def capture(self, work: Any) -> Any:
        self.synchronize()
        with self.side_stream() as stream:
            stream.begin_capture()
            try:
                work()
            finally:
                graph = stream.end_capture()
        return graph.launch

    def side_stream(self) -> Any:
        return self.cupy.cuda.Stream(non_blocking=True)

    def stall(self) -> None:
        code = 'extern "C" __global__ void stall() { for (long long t = clock64(); clock64() - t < 50000000;); }'
        self.cupy.RawKernel(code, "stall")((1,), (1,), ())

    def synchronize(self) -> None:
        self.cupy.cuda.Device().synchronize()

    def stop_caching(self) -> None:
        self.cupy.cuda.set_allocator(None)


#: Each place's library and kind of device.
PLACES = {
    "numpy": ("numpy", "cpu"),
    "torch-cpu": ("torch", "cpu"),
    "torch-cuda": ("torch", "cuda"),
    "cupy": ("cupy", "cuda"),
}


def place_named(name: str) -> Place:
    library, kind = PLACES[name]
    return TorchPlace(kind) if library == "torch" else CupyPlace() if library == "cupy" else Place()


def _exists(library: str, kind: str) -> bool:
    if library not in importlib.metadata.entry_points(group="geru.arrays").names:
        return False
    if not importlib.util.find_spec(library):
        return False
    return kind == "cpu" or importlib.import_module(library).cuda.is_available()


@functools.cache
def declared(backend: str) -> Backend:
    """An instance of the backend, to read what it says of itself."""
    return importlib.metadata.entry_points(group="geru.backends")[backend].load()()


def places_of(backend: str) -> list[str]:
    """The places on this machine that the backend says it serves."""
    devices, libraries = declared(backend).devices, declared(backend).libraries
    kinds = devices and {"cuda" if kind == "hip" else kind for kind in devices}
    return [
        name
        for name, (library, kind) in PLACES.items()
        if library in (libraries or [library]) and kind in (kinds or [kind]) and _exists(library, kind)
    ]
