"""A cache that cannot grow without limit."""

from collections import OrderedDict
from typing import TypeVar

from geru._base.locks import storing

K = TypeVar("K")
V = TypeVar("V")


class Bounded(OrderedDict[K, V]):
    """A dict that forgets its oldest entry when full.

    Reading is a plain `get`, with no lock and no reordering, because warm calls do nothing else.
    """

    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit = limit

    def put(self, key: K, value: V) -> V:
        with storing:
            self[key] = value
            if len(self) > self._limit:
                self.popitem(last=False)
        return value

    def clear(self) -> None:
        with storing:
            super().clear()
