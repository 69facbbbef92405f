"""Files in the user's cache directory. No state of that directory makes a call fail."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from geru._log import log

_DIGEST_BYTES = 32


def root() -> Path:
    if chosen := os.environ.get("GERU_CACHE_DIR"):
        return Path(chosen)
    import platformdirs

    return platformdirs.user_cache_path("geru")


def kernel_folder() -> Path:
    return root() / "kernels-v1"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def write(path: Path, data: bytes) -> bool:
    """Replace the file in one step, so that no reader sees half of it. Returns whether that worked."""
    import tempfile  # here, as it would add a tenth to the time of `import geru`

    draft = None
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        handle, draft = tempfile.mkstemp(dir=path.parent, suffix=".draft")
        with os.fdopen(handle, "wb") as file:
            file.write(data)
        os.replace(draft, path)
    except OSError as error:
        log.info("cannot write %s: %s", path, error)
        if draft is not None:
            with contextlib.suppress(OSError):
                os.unlink(draft)
        return False
    return True


def cached(key: str, make: Callable[[], bytes]) -> bytes:
    """The bytes that `make` gives, kept on disk under `key` for later processes.

    The key must name everything that they depend on. Loading damaged machine code can kill the process,
    so each file begins with a checksum of its key and contents, and one that fails it is made again.
    """
    path = kernel_folder() / f"{digest(key)}.bin"

    def checksum(payload: bytes) -> bytes:
        return hashlib.sha256(key.encode() + payload).digest()

    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        payload = stored[_DIGEST_BYTES:]
        if stored[:_DIGEST_BYTES] == checksum(payload):
            log.debug("disk cache hit: %s", path)
            return payload
    log.debug("disk cache miss: %s", path)
    payload = make()
    write(path, checksum(payload) + payload)
    return payload
