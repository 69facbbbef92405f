"""Gathering dispatches into few submits, as one submit costs the host as much as dozens of dispatches.

wgpu does not recover from Ctrl-C: it may keep a lock, or never hear that work is done. So Ctrl-C waits for each use of
its queue.
"""

import threading
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from geru.plugin import uninterrupted

#: How many dispatches are gathered.
_DISPATCHES = 256
#: The dispatches of one submit have at most this many bytes of parameters. Most have 256 each.
_PARAMETER_BYTES = 1 << 16
#: Data goes to the device and back through a staging buffer of at most this size.
_TRANSFER_BYTES = 64 << 20
#: How often a wait for the device lets Ctrl-C through.
_WAIT_SECONDS = 0.05


class Dispatch(NamedTuple):
    pipeline: Any
    bind_group: Any
    workgroups: tuple[int, int]
    #: Its parameters after the numbers of the call, up to where those of another dispatch may start.
    sizes: bytes
    #: The numbers of the buffers that it binds.
    buffers: tuple[int, ...]


#: Dispatches, each with the numbers of its call.
Work = list[tuple[Dispatch, bytes]]


class Queue:
    def __init__(self, device: Any) -> None:
        self._device, self._lock = device, threading.RLock()
        #: Every kernel finds its parameters here, at an offset that comes with the dispatch.
        self.parameters = device.create_buffer(size=_PARAMETER_BYTES, usage="UNIFORM|COPY_DST")
        #: The numbers of the buffers that the program holds too. It may use those at any time, in commands of its own.
        self.shared: set[int] = set()
        self._waiting: Work = []

    def add(self, work: Work) -> None:
        """Queue all of one call in a single step, which Ctrl-C cannot split."""
        with self._lock:
            if self.shared and any(not self.shared.isdisjoint(dispatch.buffers) for dispatch, _ in work):
                self.flush()
                self._submit(work)
                return
            if len(self._waiting) + len(work) > _DISPATCHES:
                self.flush()
            self._waiting += work

    def flush(self) -> None:
        with self._lock:
            if self._waiting:
                self._submit(self._waiting)

    @uninterrupted
    def _submit(self, work: Work) -> None:
        """A dispatch leaves the list only once it is submitted, so an error such as a lack of memory loses none."""
        while work:
            encoder = self._device.create_command_encoder()
            compute, current, data, count = encoder.begin_compute_pass(), None, bytearray(), 0
            for dispatch, numbers in work:
                parameters = numbers + dispatch.sizes
                if len(data) + len(parameters) > _PARAMETER_BYTES:
                    break
                if dispatch.pipeline is not current:
                    compute.set_pipeline(current := dispatch.pipeline)
                compute.set_bind_group(0, dispatch.bind_group, (len(data),))
                compute.dispatch_workgroups(*dispatch.workgroups)
                data += parameters
                count += 1
            compute.end()
            self._device.queue.write_buffer(self.parameters, 0, data)
            self._device.queue.submit([encoder.finish()])
            del work[:count]

    def wait(self) -> None:
        """wgpu's own wait has no time limit, so this waits on the event behind it."""
        self.flush()
        promise = uninterrupted(self._device.queue.on_submitted_work_done_async)()
        while not uninterrupted(promise._thread_event.wait)(_WAIT_SECONDS):
            pass
        promise.sync_wait()  # which raises if the work failed

    def write(self, buffer: Any, data: NDArray[np.uint8]) -> None:
        """Write the data at the start of the buffer, padded with zeros to a whole word."""
        self.flush()
        for start in range(0, len(data), _TRANSFER_BYTES):
            self._write_part(buffer, start, data[start : start + _TRANSFER_BYTES])
            if start:
                self.wait()

    @uninterrupted
    def _write_part(self, buffer: Any, start: int, part: NDArray[np.uint8]) -> None:
        self._device.queue.write_buffer(buffer, start, np.pad(part, (0, -len(part) % 4)) if len(part) % 4 else part)
        self._device.queue.submit([])  # the staging buffer lives until a submit is done

    def read(self, buffer: Any, offset: int, size: int) -> NDArray[np.uint8]:
        self.wait()  # here, where Ctrl-C gets through
        before = offset % 4
        words = np.empty(-(-(before + size) // 4) * 4, np.uint8)
        for start in range(0, len(words), _TRANSFER_BYTES):
            part = words[start : start + _TRANSFER_BYTES]
            part[:] = uninterrupted(self._device.queue.read_buffer)(buffer, offset - before + start, len(part))
        return words[before : before + size]
