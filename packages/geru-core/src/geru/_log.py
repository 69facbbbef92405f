"""The `geru` logger, which `GERU_LOG=debug` sends to standard error."""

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
