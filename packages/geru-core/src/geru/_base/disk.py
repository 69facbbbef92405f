"""Files in the user's cache directory. No state of that directory makes a call fail."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from geru._base.locks import preparing
from geru._base.log import log

_DIGEST_BYTES = 32
_MAX_KERNEL_BYTES = 256 << 20


def folder(name: str) -> Path:
    """The folder of that name in the cache directory."""
    return _folder_in(os.environ.get("GERU_CACHE_DIR", ""), name)


@functools.lru_cache(maxsize=8)
def _folder_in(chosen: str, name: str) -> Path:
    with preparing:
        import platformdirs

    try:
        return Path(chosen or platformdirs.user_cache_dir("geru")).expanduser() / name
    except RuntimeError:  # the user has no home, as in a container that runs under a bare number
        return Path(os.devnull, name)


def kernel_folder() -> Path:
    return folder("kernels-v1")


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def write(path: Path, data: bytes) -> bool:
    """Replace the file in one step, so that no reader sees half of it. Returns whether that worked."""
    draft = path.with_name(f"{os.urandom(8).hex()}.draft")  # not tempfile's, whose mode ignores the umask
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(data)
        draft.replace(path)
    except OSError as error:
        log.info("cannot write %s: %s", path, error)
        with contextlib.suppress(OSError):
            draft.unlink()
        return False
    return True


def read(path: Path, limit: int) -> bytes:
    """The contents; or nothing, if it is not a readable regular file of at most `limit` bytes."""
    try:
        return path.read_bytes() if path.is_file() and path.stat().st_size <= limit else b""
    except OSError:
        return b""


def cached(key: str, make: Callable[[], bytes]) -> bytes:
    """The bytes that `make` gives, kept on disk under `key` for later processes.

    The key must name everything that they depend on. Loading damaged machine code can kill the process,
    so each file begins with a checksum of its key and contents, and one that fails it is made again.
    """
    path = kernel_folder() / f"{digest(key)}.bin"

    def checksum(payload: bytes) -> bytes:
        return hashlib.sha256(key.encode() + payload).digest()

    stored = read(path, _MAX_KERNEL_BYTES)
    payload = stored[_DIGEST_BYTES:]
    if stored[:_DIGEST_BYTES] == checksum(payload):
        log.debug("disk cache hit: %s", path)
        return payload
    log.debug("disk cache miss: %s", path)
    payload = make()
    write(path, checksum(payload) + payload)
    return payload
