"""Gathering dispatches into few submits, as one submit costs the host as much as dozens of dispatches."""

import threading
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

#: A submit is made when its dispatches have this many bytes of parameters. Most have 256.
_PARAMETER_BYTES = 1 << 16
#: Data goes to the device and back through a staging buffer of at most this size.
_TRANSFER_BYTES = 64 << 20


class Dispatch(NamedTuple):
    pipeline: Any
    bind_group: Any
    groups: tuple[int, int]
    #: Its parameters after the numbers of the call, up to where those of another dispatch may start.
    sizes: bytes


#: Dispatches, each with the numbers of its call.
Work = list[tuple[Dispatch, bytes]]


class Queue:
    def __init__(self, device: Any) -> None:
        self._device, self._lock = device, threading.RLock()
        #: Every kernel finds its parameters here, at an offset that comes with the dispatch.
        self.parameters = device.create_buffer(size=_PARAMETER_BYTES, usage="UNIFORM|COPY_DST")
        self._waiting: list[tuple[Dispatch, int]] = []
        self._data = bytearray()

    def add(self, work: Work) -> None:
        with self._lock:
            for dispatch, numbers in work:
                parameters = numbers + dispatch.sizes
                if len(self._data) + len(parameters) > _PARAMETER_BYTES:
                    self.flush()
                offset = len(self._data)
                self._data += parameters
                self._waiting.append((dispatch, offset))

    def flush(self) -> None:
        with self._lock:
            waiting, data, self._waiting, self._data = self._waiting, self._data, [], bytearray()
            if not waiting:
                return
            encoder = self._device.create_command_encoder()
            compute, current = encoder.begin_compute_pass(), None
            for (pipeline, bind_group, groups, _), offset in waiting:
                if pipeline is not current:
                    compute.set_pipeline(current := pipeline)
                compute.set_bind_group(0, bind_group, (offset,))
                compute.dispatch_workgroups(*groups)
            compute.end()
            self._device.queue.write_buffer(self.parameters, 0, data)
            self._device.queue.submit([encoder.finish()])

    def wait(self) -> None:
        self.flush()
        self._device.queue.on_submitted_work_done_sync()

    def write(self, buffer: Any, data: NDArray[np.uint8]) -> None:
        """Write the data at the start of the buffer, padded with zeros to a whole word."""
        self.flush()
        for start in range(0, len(data), _TRANSFER_BYTES):
            part = data[start : start + _TRANSFER_BYTES]
            self._device.queue.write_buffer(buffer, start, np.pad(part, (0, -len(part) % 4)) if len(part) % 4 else part)
            self._device.queue.submit([])  # the staging buffer lives until a submit is done
            if start:
                self.wait()

    def read(self, buffer: Any, offset: int, size: int) -> NDArray[np.uint8]:
        self.flush()
        before = offset % 4
        words = np.empty(-(-(before + size) // 4) * 4, np.uint8)
        for start in range(0, len(words), _TRANSFER_BYTES):
            part = words[start : start + _TRANSFER_BYTES]
            part[:] = self._device.queue.read_buffer(buffer, offset - before + start, len(part))
        return words[before : before + size]
