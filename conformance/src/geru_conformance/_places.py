"""The places that the suite brings, and finding those of plugins."""

import functools
import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from geru.plugin import Backend
from geru_conformance._place import Place


def _is_installed(library: str) -> bool:
    has_adapter = library in importlib.metadata.entry_points(group="geru.arrays").names
    return has_adapter and bool(importlib.util.find_spec(library))


class NumpyPlace(Place):
    library, kind = "numpy", "cpu"

    def allocate(self, size: int) -> Any:
        memory = np.empty(size + 16, np.uint8)
        return memory[-memory.ctypes.data % 16 :][:size]

    def upload(self, memory: Any, data: NDArray[np.uint8]) -> None:
        memory[:] = data

    def view(self, memory: Any, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Any:
        return np.ndarray(shape, dtype, memory, offset, strides)


class TorchPlace(Place):
    library, kind, negative_strides = "torch", "cpu", False

    def __init__(self) -> None:
        import torch

        self.torch = torch

    @classmethod
    def exists(cls) -> bool:
        return _is_installed("torch")

    def allocate(self, size: int) -> Any:
        return self.torch.empty(size, dtype=self.torch.uint8, device=self.kind)

    def upload(self, memory: Any, data: NDArray[np.uint8]) -> None:
        memory.copy_(self.torch.from_numpy(data))

    def download(self, array: Any) -> NDArray[Any]:
        plain = self.torch.empty(array.shape, dtype=array.dtype).copy_(array.detach())
        data = plain.reshape(-1).view(self.torch.uint8).numpy() if plain.numel() else np.empty(0, np.uint8)
        return data.view(str(array.dtype).removeprefix("torch.")).reshape(array.shape)

    def view(self, memory: Any, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Any:
        size = np.dtype(dtype).itemsize
        empty = self.torch.empty(0, dtype=getattr(self.torch, dtype), device=self.kind)
        return empty.set_(memory.untyped_storage(), offset // size, shape, [stride // size for stride in strides])


class TorchCudaPlace(TorchPlace):
    kind, capabilities = "cuda", frozenset({"streams", "graphs"})

    @classmethod
    def exists(cls) -> bool:
        return super().exists() and cls().torch.cuda.is_available()

    def free_bytes(self) -> int:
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
        self.torch.cuda.synchronize()

    @contextmanager
    def sync_debug_mode(self, mode: str) -> Iterator[None]:
        """In the mode "error", torch raises where it would wait for the device."""
        self.torch.cuda.set_sync_debug_mode(mode)
        try:
            yield
        finally:
            self.torch.cuda.set_sync_debug_mode("default")

    def stop_caching(self) -> None:
        os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"  # read at the first allocation


class CupyPlace(Place):
    library, kind, capabilities = "cupy", "cuda", frozenset({"streams", "graphs"})

    def __init__(self) -> None:
        import cupy

        self.cupy = cupy

    @classmethod
    def exists(cls) -> bool:
        return _is_installed("cupy") and cls().cupy.cuda.is_available()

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


@functools.cache
def known_places() -> dict[str, type[Place]]:
    """The suite's own, and then those of plugins. One that fails to load must not stop the judging of another."""
    found: dict[str, type[Place]] = {
        "numpy": NumpyPlace,
        "torch-cpu": TorchPlace,
        "torch-cuda": TorchCudaPlace,
        "cupy": CupyPlace,
    }
    for point in importlib.metadata.entry_points(group="geru.places"):
        try:
            place = point.load()
            if not (issubclass(place, Place) and place.library and place.kind):
                raise TypeError(f"{point.value} is not a geru_conformance.Place with a library and a kind")
            if found.setdefault(point.name, place) is not place:
                raise ValueError("another has that name")
        except Exception as error:
            print(f"the place {point.name!r} is ignored: {error!r}", file=sys.stderr)
    return found


def place_named(name: str) -> Place:
    place = known_places()[name]()
    place.name = name
    return place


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
        for name, place in known_places().items()
        if place.library in (libraries or [place.library]) and place.kind in (kinds or [place.kind]) and place.exists()
    ]
