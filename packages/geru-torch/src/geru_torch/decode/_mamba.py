"""Mamba-1 and Mamba-2."""

from typing import Any

import torch
from torch import Tensor

import geru
from geru import lazy
from geru.plugin import call_on_views
from geru_torch.decode._shapes import check_axes, check_shape, check_tensor, count_sequences


def selective_state_update_(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """mamba_ssm's `selective_state_update`. It updates `state` in place, and returns the output, which is like `x`.

        dt = softplus(dt + dt_bias)
        state = exp(dt * A) * state + outer(dt * x, B)
        return (state @ C + D * x) * silu(z)

    Mamba-1 has no axis of heads, and leaves out `heads` and `groups` in all of these shapes.

    Args:
        state: `(batch, heads, dim, dstate)`, or a pool of any length on the first axis.
        x, dt, z: `(batch, heads, dim)`.
        A: `(heads, dim, dstate)`.
        B, C: `(batch, groups, dstate)`, where `heads` is a multiple of `groups`.
        D, dt_bias: `(heads, dim)`.
        dt_softplus: Whether to take that softplus.
        state_batch_indices: `(batch,)`, the slots of the pool. An entry outside it touches no state, and outputs zeros.
        cu_seqlens: The `batch + 1` bounds of packed sequences. The first axis of `x`, `dt`, `z`, `B` and `C` then
            counts the tokens of all of them.
    """
    check_axes("x", x, 2, 3, meaning="(batch, dim) or (batch, heads, dim)")
    out = x.new_empty(x.shape)
    tensors = out, state, x, dt, A, B, C, D, z, dt_bias, state_batch_indices, cu_seqlens
    call_on_views(geru.step if cu_seqlens is None else geru.scan, _arguments, tensors, (dt_softplus,))
    return out


def _arguments(*given: Any) -> dict[str, Any]:
    out, state, x, dt, A, B, C, D, z, dt_bias, index, cu_seqlens, has_softplus = given
    groups = _checked_groups(state, x, dt, A, B, C, D, z, dt_bias, index, cu_seqlens)

    def by_group(tensor: Tensor, axis: int) -> Tensor:
        """With the axis of heads cut in two, so that the heads of a group share `B` and `C` through broadcasting."""
        return tensor.unflatten(axis, (groups, x.shape[1] // groups)) if x.ndim == 3 else tensor

    if x.ndim == 3:
        B, C = (B[:, None, None], C[:, None, None]) if B.ndim == 2 else (B[:, :, None], C[:, :, None])
    values, step_size = lazy(by_group(x, 1)), lazy(by_group(_unexpanded(dt, 1), 1))
    if dt_bias is not None:
        step_size = step_size + by_group(_unexpanded(dt_bias, 1), 0)
    if has_softplus:
        step_size = step_size.softplus()
    return {
        "S": by_group(state, 1),
        "x": values * step_size,
        "y": B,
        "decay": (step_size[..., None] * by_group(_unexpanded(A, 2), 0)).exp(),
        "query": C,
        "skip": None if D is None else values * by_group(_unexpanded(D, 1), 0),
        "gate": None if z is None else lazy(by_group(z, 1)).silu(),
        "index": index,
        "out": by_group(out, 1),
    } | ({} if cu_seqlens is None else {"offsets": cu_seqlens})


def _checked_groups(*given: Any) -> int:
    state, x, dt, A, B, C, D, z, dt_bias, index, cu_seqlens = given
    for name, tensor in {"state": state, "dt": dt, "A": A, "C": C}.items():
        check_tensor(name, tensor)
    heads = "heads, " if x.ndim == 3 else ""
    check_axes("state", state, x.ndim + 1, meaning=f"(batch, {heads}dim, dstate)")
    check_axes("B", B, 2, 3, meaning="(batch, dstate) or (batch, groups, dstate)")
    (batch, *own), dstate, groups = x.shape, state.shape[-1], B.shape[1] if B.ndim == x.ndim == 3 else 1
    sequences = batch if cu_seqlens is None else count_sequences(cu_seqlens)
    slots = sequences if index is None else state.shape[0]
    check_shape("state", state, f"(batch, {heads}dim, dstate)", (slots, *own, dstate))
    check_shape("A", A, f"({heads}dim, dstate)", (*own, dstate))
    check_shape(
        "B", B, "(batch, dstate) or (batch, groups, dstate)", (batch, dstate), *[(batch, groups, dstate)] * bool(heads)
    )
    check_shape("C", C, "that of B", tuple(B.shape))
    check_shape("state_batch_indices", index, "(batch,)", (sequences,))
    for name, tensor in {"dt": dt, "z": z}.items():
        check_shape(name, tensor, "that of x", tuple(x.shape))
    for name, tensor in {"D": D, "dt_bias": dt_bias}.items():
        check_shape(name, tensor, f"({heads}dim,)", tuple(own))
    if heads and (groups == 0 or own[0] % groups):
        raise ValueError(f"x has {own[0]} heads and B has {groups} groups; the first must be a multiple of the second")
    return groups


def _unexpanded(tensor: Tensor, count: int) -> Tensor:
    """Mamba-2 passes its values for each head expanded. At length 1 again, their functions are worked out once."""
    if tensor.requires_grad and torch.is_grad_enabled():  # each element has a gradient of its own
        return tensor
    return tensor[(..., *[slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride()[-count:]])]
