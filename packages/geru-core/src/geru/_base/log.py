"""Warnings, and the `geru` logger, which `GERU_LOG=debug` sends to standard error."""

import inspect
import logging
import os
import warnings

log = logging.getLogger("geru")

if _level := os.environ.get("GERU_LOG", "").upper():
    if _level in logging.getLevelNamesMapping():
        _handler = logging.StreamHandler()
        _handler.setFormatter(logging.Formatter("geru: %(message)s"))
        log.addHandler(_handler)
        log.setLevel(_level)
    else:
        warnings.warn(f"GERU_LOG={_level.lower()} is not a level; use debug, info or warning", stacklevel=1)


def warn_the_caller(message: str) -> None:
    """The warning names the first line outside geru."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("geru", "geru_torch"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)
