"""Locks that `fork` waits for. A child has only the thread that forked, so a lock held by another would stay held."""

import os
import threading


def _fork_safe_lock() -> threading.RLock:
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):  # Windows has no fork
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


#: Held for a moment, while an entry goes into a cache.
storing = _fork_safe_lock()
#: Held while importing, discovering or compiling. Those take locks of their own, and no compiler is safe to enter
#: from two threads. `fork` takes the lock that was made last first, which is the order in which a call takes them.
preparing = _fork_safe_lock()
