"""Holding Ctrl-C back until a write that takes several steps is complete."""

# `signal` wraps these functions to return enums, which makes each of them ten times as slow.
import _signal  # type: ignore[import-not-found]
import contextlib
import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_SIGNALS = sorted(_signal.valid_signals())


def uninterrupted(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Wrap a function so that Python's signal handlers, Ctrl-C's among them, run only after it has ended.

    A handler may raise between any two lines of Python, and would leave an update half done.
    """

    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        handlers = {number: handler for number in _SIGNALS if callable(handler := _signal.getsignal(number))}
        received: set[int] = set()

        def hold(number: int, frame: FrameType | None) -> None:
            received.add(number)

        try:
            try:
                _install(dict.fromkeys(handlers, hold))
            except ValueError:  # this is not the main thread, and only that one runs handlers
                handlers = {}
            return function(*args, **kwargs)
        finally:
            try:
                _install(handlers)
            except BaseException:  # a handler that was back in place raised before the others were
                _install(handlers)
                raise
            if received:
                with contextlib.ExitStack() as stack:  # which runs every handler, even if one raises
                    for number in received:
                        stack.callback(handlers[number], number, sys._getframe(1))

    return wrapper


def _install(handlers: Mapping[int, object]) -> None:
    for number, handler in handlers.items():
        _signal.signal(number, handler)
