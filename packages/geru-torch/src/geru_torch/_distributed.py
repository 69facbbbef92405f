"""DTensor. Each rank makes the call on its own shard of the matrix, and the other operands come to it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate

from geru.plugin import Recipe
from geru_torch._call import OUT, A, Call
from geru_torch._state import is_tracked
from geru_torch.operators import run_


def _axis_of(placement: Placement, rank: int) -> int | None:
    return None if placement.is_replicate() else placement.dim % rank  # type: ignore[attr-defined]


def _moved(placement: Any, axis: int) -> Placement:
    """The same way of cutting, along another axis."""
    options = {"split_factor": placement.split_factor} if hasattr(placement, "split_factor") else {}
    return type(placement)(axis, **options)


class Shards:
    """How the operands of one call must lie, given how its matrix does."""

    def __init__(self, recipe: Recipe, matrix: Any) -> None:
        self.recipe, self.matrix, name = recipe, matrix, recipe.roles[A].name
        if not isinstance(matrix, DTensor):
            raise TypeError(
                f"{name} is a plain tensor but another operand is a DTensor; distribute {name}, or call full_tensor()"
            )
        if any(placement.is_partial() for placement in matrix.placements):
            raise ValueError(f"{name} has placements {matrix.placements}; redistribute it to Shard or Replicate")
        self.mesh, self.rank = matrix.device_mesh, matrix.ndim
        #: For each axis of the mesh, the axis of the matrix that it cuts.
        self.axes = [_axis_of(placement, self.rank) for placement in matrix.placements]
        slots = [k for k, role in enumerate(recipe.roles) if role.spans == "index"]
        self.index = slots[0] if slots else None
        self.stores_elsewhere = any(role.name == "store" for role in recipe.roles)
        self.is_packed = any(role.spans == "bounds" for role in recipe.roles)
        #: How many axes the call has before those of the matrix: that of a scan's tokens.
        self.leading = int(recipe.has_tokens and not self.is_packed)

    def cuts(self, axis: int) -> bool:
        """Whether that axis of the matrix is spread over several ranks."""
        return any(cut == axis and self.mesh.size(d) > 1 for d, cut in enumerate(self.axes))

    def placements(self, position: int, shape: Sequence[int], otherwise: Placement) -> list[Placement]:
        """`otherwise` is for each axis of the mesh that cuts the matrix but not this operand."""
        own, found = self.recipe.own_axes(position, len(shape), self.leading + self.rank)[self.leading :], []
        for placement, axis in zip(self.matrix.placements, self.axes, strict=True):
            if axis is None:
                found.append(placement)
            elif (axis == 0 and self.index is not None) or (mine := own[axis]) is None:
                found.append(otherwise)  # any entry may name a slot of any rank
            else:
                found.append(_moved(placement, mine) if shape[mine] == self.matrix.shape[axis] else otherwise)
        return found

    def distributed(self, tensor: Tensor) -> DTensor:
        """A plain tensor counts as the same on every rank."""
        if isinstance(tensor, DTensor):
            return tensor
        return DTensor.from_local(tensor, self.mesh, [Replicate()] * self.mesh.ndim, run_check=False)

    def local(self, position: int, tensor: Tensor) -> Tensor:
        """This rank's part of an input. Where it has the whole, its gradient is one term of a sum."""
        wanted, of_gradient = (self.placements(position, tensor.shape, p) for p in (Replicate(), Partial()))
        return self.distributed(tensor).redistribute(self.mesh, wanted).to_local(grad_placements=of_gradient)

    def local_index(self, index: Tensor) -> Tensor:
        """An entry whose slot lies on another rank is padding here."""
        slots = self.matrix.shape[0]
        cut = [p if axis == 0 else Replicate() for p, axis in zip(self.matrix.placements, self.axes, strict=True)]
        mine = self.distributed(torch.arange(slots, device=index.device)).redistribute(self.mesh, cut).to_local()
        table = index.new_full((slots + 1,), -1).index_put((mine,), torch.arange(len(mine)).to(index))
        return table[torch.where((index >= 0) & (index < slots), index, slots)]

    def check(self, call: Call) -> tuple[int, ...]:
        """Every rank raises alike, before any of them writes or waits. Returns the call's shape."""
        roles, matrix, shape = self.recipe.roles, self.matrix, call.check_shapes()
        for k, tensor in call.tensors.items():
            if isinstance(tensor, DTensor) and tensor.device_mesh != self.mesh:
                raise ValueError(f"{roles[k].name} is on another device mesh than {roles[A].name}; put it on that one")
        if OUT in call.written and getattr(call.operands[OUT], "placements", None) != matrix.placements:
            raise ValueError(f"out must be a DTensor with the placements of A, {matrix.placements}")
        if self.stores_elsewhere and self.cuts(0):
            raise ValueError("store could move a state to another rank, as Shard(0) cuts the pool; use Shard(1)")
        if self.is_packed and 0 in self.axes:
            raise ValueError("packed tokens cannot follow their entries, which Shard(0) cuts; use Shard(1)")
        if self.recipe.sums_rows and self.cuts(self.rank - 1):
            raise ValueError(
                f"this call sums along the rows of {roles[A].name}, which Shard({self.rank - 1}) cuts; "
                f"use Shard({self.rank - 2}), or shard a batch axis"
            )
        return shape


@torch.compiler.allow_in_graph
def empty_result(recipe: str, matrix: DTensor, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    """A new result that is sharded as the rows of the matrix are, so that nothing need move between ranks."""
    shards = Shards(Recipe(recipe), matrix)
    position = max(k for k, role in enumerate(shards.recipe.roles) if role.written)
    whole = shards.distributed(torch.empty(shape, dtype=dtype, device=matrix.device))
    return whole.redistribute(shards.mesh, shards.placements(position, shape, Replicate()))


@torch.compiler.allow_in_graph
def run_on_shards(*arguments: Any) -> None:
    call = Call.unpack(*arguments)
    shards = Shards(Recipe(call.recipe), call.operands[A])
    shape = shards.check(call)
    others = [k for k in call.written if k > OUT]
    targets = [k for k in call.written if k <= OUT]  # the matrix that is written, if one is
    tensors: dict[int, Any] = call.tensors
    local = {k: t.to_local() if k in (A, OUT) else shards.local(k, t) for k, t in tensors.items() if k not in others}
    if shards.index is not None and 0 in shards.axes:
        local[shards.index] = shards.local_index(local[shards.index])
    rows = (*(local[A].shape[:1] if shards.index is None else local[shards.index].shape), *local[A].shape[1:-1])
    if shards.recipe.has_tokens:
        rows = (shape[0], *rows[shards.is_packed :])
    local |= {k: local[A].new_empty(rows, dtype=tensors[k].dtype) for k in others}
    is_recorded = any(map(is_tracked, tensors.values()))
    if is_recorded:  # autograd allows no write to what `to_local` returns
        local |= {k: local[k].clone() for k in targets}

    if shards.cuts(shards.rank - 2) or shards.cuts(shards.rank - 1):
        call = replace(call, recipe=shards.recipe.on_a_block)
    run_(*call.with_operands(local).with_batch_axes(len(shape) - 2).pack())

    def whole(k: int, placements: Sequence[Placement]) -> DTensor:
        stride = tensors[k].stride() if k in targets else torch.empty(tensors[k].shape, device="meta").stride()
        return DTensor.from_local(local[k], shards.mesh, placements, shape=tensors[k].shape, stride=stride)

    for k in targets:
        if is_recorded:
            tensors[k].copy_(whole(k, tensors[k].placements))
        else:
            torch.autograd.graph.increment_version(tensors[k])
    for k in others:  # padding outputs zeros, so the ranks that share a pool have terms of a sum
        result = whole(k, shards.placements(k, tensors[k].shape, Partial()))
        is_plain = not isinstance(tensors[k], DTensor)
        tensors[k].copy_(result.full_tensor() if is_plain else result.redistribute(shards.mesh, tensors[k].placements))
