"""Running the driver: the memory that each thread works in, and how many threads there are."""

import contextlib
import ctypes
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

_FRAME_BYTES = 1 << 20


class Frame:
    """One thread's memory for one call. Only the pages that are used take up any."""

    __slots__ = ("address", "memory")

    def __init__(self, size: int) -> None:
        memory = np.empty(size + 64, np.uint8)
        self.memory = memory[-memory.ctypes.data % 64 :]
        self.address = self.memory.ctypes.data


#: Frames of the usual size that no call is using.
_spare: list[Frame] = []


def take_frame(size: int) -> Frame:
    if size <= _FRAME_BYTES:
        try:
            return _spare.pop()
        except IndexError:
            pass
    return Frame(max(size, _FRAME_BYTES))


def give_back(frame: Frame, size: int) -> None:
    if size <= _FRAME_BYTES:
        _spare.append(frame)


def allowed_threads() -> int:
    """The processors that this process may use, or fewer if a setting says so."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for name in ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS"):
        setting = os.environ.get(name, "").partition(",")[0].strip()
        if setting.isdecimal() and int(setting) > 0:
            return min(count, int(setting))
    return count


def _new_pool() -> None:
    """A pool starts its threads when they are first needed. After a fork, the child has none of the old ones."""
    global _pool
    _pool = ThreadPoolExecutor(os.cpu_count(), "geru")


_pool: ThreadPoolExecutor
_new_pool()
if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_new_pool)


def run_in_threads(count: int, frame_bytes: int, work: Callable[[Frame, int], None]) -> None:
    """Run `work(frame, taken)` here and in up to `count - 1` other threads. `taken` is the address of a shared 0."""
    taken, frames = ctypes.c_int64(), [take_frame(frame_bytes) for _ in range(count)]

    def share(frame: Frame) -> None:
        work(frame, ctypes.addressof(taken))

    helpers: list[Future[None]] = []
    try:
        with contextlib.suppress(RuntimeError):  # no thread can start, as while Python exits; this one then does all
            helpers.extend(_pool.submit(share, frame) for frame in frames[1:])
    finally:
        share(frames[0])
        for helper in helpers:
            if not helper.cancel():
                helper.result()
    for frame in frames:
        give_back(frame, frame_bytes)
