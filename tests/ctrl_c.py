"""Pressing Ctrl-C at each place where Python could notice it."""

import contextlib
import signal
import sys

from geru.plugin import uninterrupted


def interrupted_everywhere(action):
    """Run the action again and again, with Ctrl-C at a new place each time. Yields after each run."""
    places, pressed = set(), []

    def press_at_a_new_place(frame, event, _):
        place = frame.f_code, frame.f_lasti
        is_ours = frame.f_code.co_filename in (__file__, uninterrupted.__code__.co_filename)
        if event in ("call", "c_return") and not (pressed or is_ours or place in places):
            places.add(place)
            pressed.append(place)
            signal.raise_signal(signal.SIGINT)

    while True:
        pressed.clear()
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            with contextlib.suppress(KeyboardInterrupt):
                sys.setprofile(press_at_a_new_place)
                try:
                    action()
                finally:
                    sys.setprofile(None)
        finally:
            signal.signal(signal.SIGINT, handler)
        if not pressed:
            assert places
            return
        yield
