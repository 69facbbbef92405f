"""Replacing attributes for a while. Patches may overlap, and may be closed in any order."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple


class Replacement(NamedTuple):
    """The attribute `name` of a module or a class, and a function that makes its new value from the original one."""

    owner: Any
    name: str
    make: Callable[[Any], Any]


_lock = threading.Lock()
_originals: dict[tuple[Any, str], Any] = {}
_open_patches: Counter[tuple[Any, str]] = Counter()


def patch(replacements: Iterable[Replacement]) -> ExitStack:
    """Make all of the replacements, or none. Each lasts until every patch that has it is closed."""
    with ExitStack() as undo:
        for owner, name, make in replacements:
            _open(owner, name, make)
            undo.callback(_close, owner, name)
        return undo.pop_all()


def _open(owner: Any, name: str, make: Callable[[Any], Any]) -> None:
    with _lock:
        if not _open_patches[owner, name]:
            _originals[owner, name] = original = getattr(owner, name)
            setattr(owner, name, make(original))
        _open_patches[owner, name] += 1


def _close(owner: Any, name: str) -> None:
    with _lock:
        _open_patches[owner, name] -= 1
        if not _open_patches[owner, name]:
            setattr(owner, name, _originals.pop((owner, name)))
