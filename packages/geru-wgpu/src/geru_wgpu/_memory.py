"""Buffers, and the made-up addresses by which core knows them: a buffer's number, and then 40 bits of offset."""

import itertools
import threading
import weakref
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from geru.plugin import uninterrupted
from geru_wgpu._queue import Dispatch, Queue

OFFSET_BITS = 40
#: A few small buffers of each size are used again, so that a step's results need no new buffers or bind groups.
#: Their sizes are powers of two, so they come to less than 32 MiB.
_SPARE_BYTES, _SPARES_OF_A_SIZE = 4 << 20, 4
_MAX_BOUND = 4096
#: Queued calls keep the buffers of dropped arrays alive. Past this many bytes of those, a new buffer waits for them.
_MAX_DROPPED_BYTES = 256 << 20


class Memory:
    """One buffer. All its arrays hold this, and the last to go frees it."""

    __slots__ = ("__weakref__", "_heap", "address", "buffer", "is_spare")

    def __init__(self, heap: "Heap", buffer: Any, address: int, is_spare: bool) -> None:
        self._heap, self.buffer, self.address = heap, buffer, address
        #: Whether it may be used again afterwards.
        self.is_spare = is_spare

    def __del__(self) -> None:
        self._heap.release(self)


class Heap:
    """The buffers of one device. `release` can run inside any other call, so it takes no lock."""

    def __init__(self, device: Any, queue: Queue) -> None:
        self._device, self._numbers, self._lock = device, itertools.count(1), threading.Lock()
        self._queue, self._dropped_bytes = queue, 0
        self._spares: dict[int, list[tuple[Any, int]]] = defaultdict(list)
        #: The memory of each buffer that the program holds too, by that buffer's `id`.
        self._shared: weakref.WeakValueDictionary[int, Memory] = weakref.WeakValueDictionary()
        self.buffers: dict[int, Any] = {}
        #: The dispatches for a launch and its addresses. Their bind groups keep buffers alive.
        self.bound: dict[tuple[Hashable, tuple[int, ...]], list[Dispatch]] = {}

    def allocate(self, size: int) -> Memory:
        is_small = size <= _SPARE_BYTES
        size = 1 << max(size - 1, 15).bit_length() if is_small else -(-size // 16) * 16
        try:
            buffer, address = self._spares.get(size, []).pop()
        except IndexError:
            return self._numbered(self._create(size), is_small)
        return Memory(self, buffer, address, is_spare=True)

    def _create(self, size: int) -> Any:
        from wgpu import GPUOutOfMemoryError

        if size > (limit := self._device.limits["max-buffer-size"]):
            raise MemoryError(f"an array of {size} bytes is too large: this device's buffers hold up to {limit}")
        if self._dropped_bytes > _MAX_DROPPED_BYTES:
            self._queue.wait()
            self._dropped_bytes = 0
        try:
            # Ctrl-C could come when the memory is taken and no Python object owns it yet.
            return uninterrupted(self._device.create_buffer)(size=size, usage="STORAGE|COPY_SRC|COPY_DST")
        except GPUOutOfMemoryError as error:
            raise MemoryError(f"the device has no room for an array of {size} bytes") from error

    def _numbered(self, buffer: Any, is_spare: bool) -> Memory:
        number = next(self._numbers)
        self.buffers[number] = buffer
        return Memory(self, buffer, number << OFFSET_BITS, is_spare)

    def share(self, memory: Memory) -> None:
        """The program is about to be given its buffer."""
        memory.is_spare, self._shared[id(memory.buffer)] = False, memory
        self._queue.shared.add(memory.address >> OFFSET_BITS)

    def adopt(self, buffer: Any) -> Memory:
        """A buffer has one address however often it is wrapped, or core would miss overlaps."""
        with self._lock:
            memory = self._shared.get(id(buffer)) or self._numbered(buffer, is_spare=False)
            self.share(memory)
        return memory

    def remember(self, launch: Hashable, addresses: tuple[int, ...], dispatches: list[Dispatch]) -> None:
        if len(self.bound) >= _MAX_BOUND:
            self.bound.clear()
        self.bound[launch, addresses] = dispatches

    def release(self, memory: Memory) -> None:
        """wgpu frees a buffer once nothing here, and no unfinished work, refers to it."""
        if memory.is_spare and len(spares := self._spares[memory.buffer.size]) < _SPARES_OF_A_SIZE:
            spares.append((memory.buffer, memory.address))
        else:
            self._forget(memory)

    @uninterrupted
    def _forget(self, memory: Memory) -> None:
        number = memory.address >> OFFSET_BITS
        del self.buffers[number]
        self._queue.shared.discard(number)
        self._dropped_bytes += memory.buffer.size
        for key in self.bound.copy():
            if any(address >> OFFSET_BITS == number for address in key[1]):
                self.bound.pop(key, None)
