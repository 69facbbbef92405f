"""A call that Ctrl-C or a lack of memory stops is done wholly, or not at all."""

import contextlib
import signal
import sys
import threading
import time

import numpy as np
from pytest import mark

import geru
from geru_conformance._processes import in_a_new_process

pytestmark = mark.clause("all-or-nothing")


@mark.parametrize("op", ["geru", "rank_k", "step", "scan"])
def test_an_interrupted_call(rig, op):
    """Each call takes every element from 0 to 1, or back. So a part of one would show."""
    rig.only(hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread(), "a timer signal")
    A, ones = rig.array(np.zeros((640, 512))), rig.array(np.ones((640, 2)))
    x, y = {"rank_k": (ones, ones[:512]), "scan": (ones.view(np.transpose)[:1], ones[:512, 0])}.get(
        op, (ones[:, 0], ones[:512, 0])
    )
    rest = {"geru": {"beta": -1.0}, "rank_k": {"alpha": 0.5, "beta": -1.0}}.get(op, {"decay": -1.0})
    for _ in range(2):
        rig.call(getattr(geru, op), A, x, y, **rest)

    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in (50e-6, 100e-6, 200e-6, 400e-6, 800e-6):
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                for _ in range(3):
                    rig.call(getattr(geru, op), A, x, y, **rest)
                for _ in range(10_000):  # one long sleep would miss a signal that goes to another thread
                    time.sleep(0.001)
                raise AssertionError("the interrupt was lost")
            assert np.unique(A.read()).tolist() in ([0], [1])
            assert signal.getsignal(signal.SIGALRM) is signal.default_int_handler
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


#: It allows each call a little more memory than the last, until the call succeeds.
SHORT_OF_MEMORY = """
import ctypes, resource
ctypes.CDLL(None).mallopt(-3, 1 << 16)  # M_MMAP_THRESHOLD, so that malloc keeps no large block for reuse
A, v = rig.array(np.zeros((2, 512, 512))), rig.array(np.ones(512))
limits = resource.getrlimit(resource.RLIMIT_AS)
for op, rest in [(geru.geru, {"beta": -1.0}), (geru.step, {"decay": -1.0, "query": v})]:
    try:
        rig.call(op, A, v, v, **rest)
    except geru.Unsupported:
        continue
    for spare in range(0, 1 << 28, 1 << 18):
        before = A.read()[0, 0, 0]
        in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + spare, limits[1]))
        try:
            rig.call(op, A, v, v, **rest)
            expected = 1 - before
        except (MemoryError, RuntimeError):
            expected = before
        resource.setrlimit(resource.RLIMIT_AS, limits)
        assert (A.read() == expected).all(), f"{op.__name__} was half done with {spare} bytes to spare"
        if expected != before:
            break
    else:
        raise AssertionError("256 MiB were not enough")
"""


@mark.slow
def test_a_call_that_runs_out_of_memory(rig):
    rig.only(rig.place.kind == "cpu" and sys.platform == "linux", "Linux's limit on the host's memory")
    rig.call(geru.plan, *rig.operands((2, 3, 4)))  # a backend that takes no batch refuses here
    in_a_new_process(rig, "", SHORT_OF_MEMORY)
