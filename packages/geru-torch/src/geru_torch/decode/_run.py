"""From a model's tensors and a serving engine's slots to one step or scan."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

import geru
from geru.plugin import EngineSlots, call_on_views, takes_engine_slots
from geru_torch.decode._shapes import check_tensor, count_sequences
from geru_torch.decode._slots import checked_null, for_each_sequence, plain_slots

#: The caller's `cu_seqlens`, slots to read, slots to write, and `num_accepted_tokens`.
Slots: TypeAlias = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]


class Model(NamedTuple):
    #: From `(tensors, settings, cu_seqlens, form)` to the arguments of the call, other than its slots and offsets.
    arguments: Callable[..., dict[str, Any]]
    #: Its keyword for the slots to read.
    keyword: str
    #: Whether a table takes the state after each token even if there are no `num_accepted_tokens`.
    always_stores_each_token: bool


class Form(NamedTuple):
    is_step: bool
    #: Whether the state is a pool, of any length.
    is_pooled: bool


def run(
    model: Model,
    tensors: tuple[Any, ...],
    settings: tuple[Hashable, ...],
    batch: int,
    tokens: int,
    slots: Slots,
    null_block_id: int | None,
) -> None:
    """`tensors` begin with the output and the state. Packed tokens have a `batch` of 1."""
    offsets, read, written, accepted = slots
    check_tensor("out", tensors[0])
    is_step, null = offsets is None and tokens == 1 and accepted is None, checked_null(null_block_id)
    op = geru.step if is_step else geru.scan
    if read is None:
        if written is not None or accepted is not None:
            name = "dst_state_batch_indices" if accepted is None else "num_accepted_tokens"
            raise ValueError(f"{name} needs {model.keyword}, the slots to read")
        return call_on_views(op, _with_plain_slots, (*tensors, offsets, None, None), (model, settings, is_step))
    if not is_dynamo_compiling():
        # Asking beforehand whether a kernel can pick the slots would slow every warm call down.
        try:
            known = model, settings, is_step, batch, tokens, null
            return call_on_views(op, _with_engine_slots, (*tensors, *slots), known)
        except geru.Unsupported:
            pass
    index, store, accepted = _checked(model, is_step, batch, tokens, slots, tensors[0].device)
    index, store = plain_slots(index, store, accepted, null, offsets, None if is_step else tokens)
    return call_on_views(op, _with_plain_slots, (*tensors, offsets, index, store), (model, settings, is_step))


def _with_plain_slots(*given: Any) -> dict[str, Any]:
    *tensors, offsets, index, store, model, settings, is_step = given
    arguments = model.arguments(tensors, settings, offsets, Form(is_step, is_pooled=index is not None))
    return arguments | {"index": index, "store": store} | ({} if offsets is None else {"offsets": offsets})


def _with_engine_slots(*given: Any) -> dict[str, Any]:
    *arrays, model, settings, is_step, batch, tokens, null = given
    *tensors, offsets, read, written, accepted = arrays
    slots = offsets, read, written, accepted
    index, store, accepted = _checked(model, is_step, batch, tokens, slots, tensors[0].device)
    if null is not None or accepted is not None or (store is not None and not is_step):
        if not takes_engine_slots(arrays):
            raise geru.Unsupported("no kernel picks the slots of this call")
        index = EngineSlots(index, accepted, null)
    return _with_plain_slots(*tensors, offsets, index, store, model, settings, is_step)


def _checked(model: Model, is_step: bool, batch: int, tokens: int, slots: Any, device: torch.device) -> tuple[Any, ...]:
    """The index, the store and the accepted counts as `EngineSlots` has them. They are views of the caller's."""
    offsets, read, written, accepted = slots
    sequences = batch if offsets is None else count_sequences(offsets)
    name, table = model.keyword, for_each_sequence(model.keyword, read, sequences, device, 1, 2)
    if accepted is None:  # on the host core reads the slots, and so would make a view of them anew for every call
        index = read if read.shape == (sequences,) else table[0]
    else:
        index, accepted = table, for_each_sequence("num_accepted_tokens", accepted, sequences, device, 1)[0]
    if written is not None:
        name = "dst_state_batch_indices"
        table = for_each_sequence(name, written, sequences, device, 1, 2)
    if is_step or not (accepted is not None or (model.always_stores_each_token and read.ndim == 2)):
        return index, None if written is None else table[0], accepted
    if offsets is None and table.shape[0] < tokens:
        raise ValueError(
            f"{name} has {table.shape[0]} slots for each sequence; it needs one for each of {tokens} tokens"
        )
    return index, table, accepted
