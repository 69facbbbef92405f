"""A serving engine's slots: checking them, and picking from them with torch operations where no kernel does."""

import numbers
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from geru_torch.decode._shapes import check_axes


def checked_null(null_block_id: Any) -> int | None:
    """None if it can be no slot of a pool, as -1 cannot."""
    if null_block_id is None:
        return None
    if not isinstance(null_block_id, (int, numbers.Integral)):
        raise TypeError(f"null_block_id must be an int or None, not {type(null_block_id).__name__}")
    null = int(null_block_id)
    return null if 0 <= null < 1 << 62 else None


def for_each_sequence(name: str, integers: Any, sequences: int, device: torch.device, *axes: int) -> Tensor:
    """A view `(width, sequences)` of a vector or a table, which may be longer. `axes` is how many it may have."""
    check_axes(name, integers, *axes, meaning="a vector or a table" if 2 in axes else "a vector")
    if integers.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} has type {integers.dtype}; convert it to int32 or int64")
    if integers.device != device:
        raise ValueError(f"{name} is on {integers.device} but the output is on {device}; move it there")
    table = integers[None] if integers.ndim == 1 else integers.mT
    if table.shape[0] == 0 or table.shape[1] < sequences:
        raise ValueError(
            f"{name} has shape {tuple(integers.shape)}; it needs a value for each of {sequences} sequences"
        )
    return table[:, :sequences]


def plain_slots(
    index: Tensor, store: Any, accepted: Tensor | None, null: int | None, offsets: Tensor | None, tokens: int | None
) -> tuple[Tensor, Tensor | None]:
    """The ordinary `index` and `store` that mean the same as these do with `EngineSlots`. A step has no `tokens`."""
    if accepted is not None:
        index = _at(index, accepted.long().clamp(min=1) - 1, torch.arange(accepted.shape[0], device=index.device))
    if store is not None and tokens is not None:
        store = store[:tokens] if offsets is None else _for_packed_tokens(store, offsets, tokens)
    if null is not None:
        index, store = _unless(null, index), None if store is None else _unless(null, store)
    return index, store


def _for_packed_tokens(store: Tensor, offsets: Tensor, tokens: int) -> Tensor:
    """A token that no sequence owns gets any slot, as a scan does not store it."""
    bounds, token = offsets.to(store.device, torch.int64).clamp(0, tokens), torch.arange(tokens, device=store.device)
    owner = (token[:, None] >= bounds[1:]).sum(1)  # Inductor fails to compile `searchsorted` on a slice
    if store.ndim == 2:
        return _at(store, token - bounds[owner], owner)
    tokens_to_come = F.pad(bounds[1:], (0, 1))[owner] - 1 - token
    return _at(store[None], tokens_to_come, owner)


def _at(table: Tensor, places: Tensor, sequences: Tensor) -> Tensor:
    """`table[places, sequences]`, which is -1 for any place past the width, and for the sequence after the last."""
    return F.pad(table, (0, 1, 0, 1), value=-1)[places.clamp(0, table.shape[0]), sequences]


def _unless(null: int, slots: Tensor) -> Tensor:
    return torch.where(slots.long() == null, -1, slots)
