"""What the key of an indexing expression picks. Each function takes a key that the array library has accepted."""

from typing import Any

import numpy as np

ALL = slice(None)


def items_of(key: Any) -> list[Any]:
    return list(key) if type(key) is tuple else [key]


def for_each_axis(key: Any, rank: int) -> list[Any] | None:
    """An integer or a slice for each axis, if the key is made of those and perhaps an ellipsis."""
    is_basic = all(item is ... or type(item) is slice or _is_integer(item) for item in items_of(key))
    return filled(items_of(key), rank) if is_basic else None


def filled(items: list[Any], rank: int) -> list[Any]:
    """With a whole slice for each axis that an ellipsis stands for, or that is left out at the end."""
    at = next((k for k, item in enumerate(items) if item is ...), len(items))
    before, after = items[:at], items[at + 1 :]
    return [*before, *[ALL] * (rank - len(before) - len(after)), *after]


def is_plain(key: Any) -> bool:
    """Whether its integers are Python's or NumPy's, and its slices are whole."""
    return all(item is ... or isinstance(item, int | np.integer) or _is_all(item) for item in items_of(key))


def for_the_batch(key: Any, rank: int) -> tuple[tuple[Any, ...], bool]:
    """A key that picks the matrices that this one touches, or perhaps more; and whether this one picks them whole."""
    items = items_of(key)
    if any(item is None or (_is_mask(item) and np.ndim(item) != 1) for item in items):
        return (...,), False
    *batch, rows, columns = filled(items, rank)
    return tuple(batch), _is_all(rows) and _is_all(columns)


def _is_all(item: Any) -> bool:
    return type(item) is slice and item == ALL


def _is_mask(item: Any) -> bool:
    """torch once wrote masks in uint8, and still takes them."""
    dtype = item.dtype if hasattr(item, "dtype") else np.asarray(item).dtype
    return "bool" in str(dtype) or str(dtype) == "torch.uint8"


def _is_integer(item: Any) -> bool:
    """A 0-d array of integers counts, as it does for the array libraries."""
    return hasattr(item, "__index__") and getattr(item, "ndim", 0) == 0 and not _is_mask(item)
