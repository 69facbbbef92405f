"""torch.func.vmap: the mapped axis becomes one more batch axis of a single call."""

from typing import Any

import torch
from torch import Tensor

from geru.plugin import Recipe
from geru_torch._call import OWN_AXES, A, Call
from geru_torch._functional import Placed


def _mapped_axes(call: Call, in_dims: Any) -> dict[int, int]:
    """By position, for the operands that have one."""
    of_outputs, of_inputs, *_ = in_dims
    axes = dict(enumerate(of_inputs or ())) | dict(
        zip(call.written, of_outputs or [None] * len(call.written), strict=True)
    )
    return {k: axis for k, axis in axes.items() if axis is not None}


def run_(info: Any, in_dims: Any, *arguments: Any) -> tuple[None, None]:
    call = Call.unpack(*arguments)
    _run_mapped(call, _mapped_axes(call, in_dims), info.batch_size)
    return None, None


def _run_mapped(call: Call, mapped: dict[int, int], count: int) -> None:
    recipe = Recipe(call.recipe)
    for k in call.written:
        if k not in mapped:
            raise RuntimeError(
                f"vmap: {recipe.roles[k].name} is written in place, so it must be mapped too, as another operand is"
            )
    tensors = {k: t.movedim(mapped[k], 0) if k in mapped else t[None] for k, t in call.tensors.items()}
    shape = recipe.check_shapes([tensors[k].shape[1:] if k in tensors else None for k in range(len(call.operands))])
    slots = [k for k, role in enumerate(recipe.roles) if role.spans not in OWN_AXES]
    if recipe.has_tokens:
        return _scan_mapped(call, tensors, slots, not mapped.keys().isdisjoint(slots), count, len(shape))

    def with_every_axis(k: int) -> Tensor:
        """Axes that it lacks are added after the mapped one, so that this lines up in all operands."""
        wanted = 1 + len(shape) - 2 + OWN_AXES[recipe.roles[k].spans]
        return tensors[k][(slice(None), *[None] * (wanted - tensors[k].ndim))]

    batched = {k: with_every_axis(k) for k in tensors if k not in slots}
    batched[A] = batched[A].expand(count, *batched[A].shape[1:])
    if not slots:
        _launch(call, batched)
    elif mapped.keys().isdisjoint(slots):  # an index picks along the first axis
        _launch(call, {k: tensor.transpose(0, 1) for k, tensor in batched.items()})
    else:
        _with_one_pool(call, batched, {k: tensors[k].expand(count, -1) for k in slots})


def _scan_mapped(
    call: Call, tensors: dict[int, Tensor], slots: list[int], maps_slots: bool, count: int, rank: int
) -> None:
    """The mapped axis becomes the last batch axis. But each value of an index or of offsets needs a call of its own."""
    if maps_slots:
        for entry in range(count):
            _launch(call, {k: tensor.expand(count, *tensor.shape[1:])[entry] for k, tensor in tensors.items()})
        return
    roles, batched = Recipe(call.recipe).roles, {}
    for k in tensors.keys() - slots:
        own, tensor = OWN_AXES[roles[k].spans], tensors[k]
        tensor = tensor.expand(count, *tensor.shape[1:]) if k == A else tensor
        batched[k] = tensor[(slice(None), *[None] * (1 + own - tensor.ndim))].movedim(0, -1 - own)
    torch.ops.geru.run_(*call.with_operands(batched).with_batch_axes(rank - 1).pack())


def _launch(call: Call, tensors: dict[int, Tensor]) -> None:
    torch.ops.geru.run_(*call.with_operands(tensors).pack())


def _with_one_pool(call: Call, batched: dict[int, Tensor], indices: dict[int, Tensor]) -> None:
    """Each pool has an index of its own. They become one pool and one index, by a copy if their strides need it."""
    (count, slots), entries = batched[A].shape[:2], next(iter(indices.values())).shape
    starts = slots * torch.arange(count, device=batched[A].device)[:, None]
    joined = {k: (t if k == A else t.expand(*entries, *t.shape[2:])).flatten(0, 1) for k, t in batched.items()}
    for k, index in indices.items():
        joined[k] = torch.where((index >= 0) & (index < slots), index + starts, -1).flatten()
    _launch(call, joined)
    for k in call.written:
        if batched[k].stride(0) != batched[k].shape[1] * batched[k].stride(1):
            batched[k].copy_(joined[k].view_as(batched[k]))


def updated(info: Any, in_dims: Any, base: Tensor, *arguments: Any) -> tuple[list[Tensor], list[int]]:
    """`geru::run_` on copies, which have the mapped axis first whether or not the old values have one."""
    placed, count = Placed(*arguments), info.batch_size
    mapped = {k: axis for k, axis in enumerate(in_dims[1] or ()) if axis is not None}

    def copied(old: Any, axis: int | None) -> Tensor:
        return (old.expand(count, *old.shape) if axis is None else old.movedim(axis, 0)).clone()

    new, results = copied(base, in_dims[0]), [copied(placed.inputs[k], mapped.get(k)) for k in placed.written[1:]]
    if placed.view:
        raise RuntimeError(
            "vmap: this graph updates a view, and was made for no mapped axis; export the mapped function"
        )
    _run_mapped(placed.call(new, results), mapped | dict.fromkeys(placed.written, 0), count)
    return [new, *results], [0] * len(placed.written)


def checked_one(info: Any, in_dims: Any, *arguments: Any) -> tuple[Tensor, None]:
    """The first entry stands for all."""
    call = Call.unpack(*arguments)
    if info.batch_size == 0:
        return call.outputs[0].new_ones((), dtype=torch.float32), None
    first = {k: call.operands[k].select(axis, 0) for k, axis in _mapped_axes(call, in_dims).items()}
    return torch.ops.geru.checked_one(*call.with_operands(first).pack()), None
