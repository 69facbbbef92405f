"""How many threads a call may have, and the Python side of its helpers. `_team.py` is what they run."""

import contextlib
import ctypes
import functools
import os
import sys
from array import array
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from geru.plugin import uninterrupted
from geru_numba import _words as w
from geru_numba._machine import load

MOST_THREADS = os.cpu_count() or 1


def allowed_threads(library: str) -> int:
    """The processors that this process may use, or fewer if a setting says so."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else MOST_THREADS
    if library == "torch":
        count = min(count, sys.modules["torch"].get_num_threads())
    return min(count, _threads_by_environment())


@functools.cache
def _threads_by_environment() -> int:
    """It is read once, as reading it for every call would add a tenth to the time of a matrix of a few MiB."""
    for name in ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS"):
        setting = os.environ.get(name, "").partition(",")[0].strip()
        if setting.isdecimal() and int(setting) > 0:
            return int(setting)
    return MOST_THREADS


@functools.cache
def team_code() -> Callable[..., None]:
    def write() -> tuple[str, str]:
        from geru_numba._team import compile_team

        function = compile_team()
        return function.inspect_llvm(), function.native_name

    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 5)(load("team", write, has_helpers=True))


def _address_of_yield() -> int:
    """Where the system's function is that lets another thread have this thread's processor."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.c_size_t.from_buffer(function).value


class _Team:
    """One call at a time has the helpers. Another meanwhile works alone, as their processors are busy anyway."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(MOST_THREADS, "geru")
        self._board = array("q", [0]) * w.BOARD_WORDS
        self._board[w.YIELD] = _address_of_yield()
        #: The helpers that are awake, or soon will be.
        self._helpers: set[Future[None]] = set()

    def run(self, threads: int, driver: int, job: bytes, frame: int) -> None:
        """`frame` is the caller's, in a ring that has one for each thread."""
        address = self._board.buffer_info()[0]
        if len(self._helpers) < threads - 1 and not self._board[w.TAKEN]:
            self._wake(threads - 1, address)
        team_code()(address, threads, driver, job, frame)

    @uninterrupted
    def _wake(self, count: int, address: int) -> None:
        """Ctrl-C in here could leave a lock of the pool held, or a helper counted as awake for good."""
        with contextlib.suppress(RuntimeError):  # no thread can start, as while Python exits; the caller does all
            for _ in range(count - len(self._helpers)):
                helper = self._pool.submit(team_code(), address, 0, 0, 0, 0)
                self._helpers.add(helper)
                helper.add_done_callback(self._helpers.discard)


team = _Team()
if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=team.__init__)  # type: ignore[misc]  # a child has none of the threads
    os.register_at_fork(after_in_child=_threads_by_environment.cache_clear)
