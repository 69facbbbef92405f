"""Ctrl-C and errors lose no call that has returned, and leave none half done."""

import signal
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from pytest import mark

import geru
from geru_wgpu import _queue, asarray, flush
from tests.ctrl_c import interrupted_everywhere

# Python reports and drops an interrupt that lands in a finalizer.
pytestmark = [mark.usefixtures("driver"), mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")]


@pytest.fixture
def counter():
    """A matrix of zeros, and what adds 1 to all of it. Its rows are unaligned, so tiles take two dispatches."""
    A, x, y = asarray(np.zeros((3, 1033), "f4"))[:, 1:], asarray(np.ones(3, "f4")), asarray(np.ones(1032, "f4"))
    plan = geru.plan(A, x, y, config={"family": "ger", "kernel": "tiled", "threads": 128, "rows_per_thread": 2})
    assert "unaligned" in plan.source()
    return A, lambda: plan(A, x, y)


def test_reading_back_loses_no_call(counter):
    A, add = counter
    add()
    np.asarray(A)
    add()
    for count, _ in enumerate(interrupted_everywhere(lambda: np.asarray(A)), 2):
        assert (np.asarray(A) == count).all()
        add()


@mark.parametrize("is_shared", [False, True])
def test_an_update_is_all_or_none(counter, is_shared, monkeypatch):
    """The call that is interrupted also has to submit the one before it."""
    monkeypatch.setattr(_queue, "_DISPATCHES", 1)
    A, add = counter
    if is_shared:
        assert A.buffer
    add()
    least = 1
    for _ in interrupted_everywhere(add):
        (value,) = np.unique(np.asarray(A))
        assert value in (least, least + 1)
        add()
        least = value + 1


def test_an_assignment_is_all_or_none(counter):
    A, add = counter
    A[...] = 0
    add()
    before = 1
    for _ in interrupted_everywhere(lambda: A.__setitem__(..., 1000)):
        (value,) = np.unique(np.asarray(A))
        assert value in (before, 1000)
        A[...] = before
        add()
        before += 1


def test_a_submit_that_fails_loses_no_call(counter, monkeypatch):
    A, add = counter
    add()

    def fail(commands):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(A.device.queue, "submit", fail)
        with pytest.raises(MemoryError):
            flush()
    assert (np.asarray(A) == 1).all()


def test_ctrl_c_ends_a_wait_for_the_device(counter, monkeypatch):
    A, add = counter
    add()
    never_done = threading.Event()

    def wait(seconds):
        signal.raise_signal(signal.SIGINT)
        return never_done.wait(seconds)

    with monkeypatch.context() as patch:
        promise = SimpleNamespace(_thread_event=SimpleNamespace(wait=wait))
        patch.setattr(A.device.queue, "on_submitted_work_done_async", lambda: promise)
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            with pytest.raises(KeyboardInterrupt):
                np.asarray(A)
        finally:
            signal.signal(signal.SIGINT, handler)
    assert (np.asarray(A) == 1).all()
