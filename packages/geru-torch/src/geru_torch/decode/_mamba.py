"""Mamba-1 and Mamba-2."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from geru import lazy
from geru_torch.decode._run import Form, Model, run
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
    dst_state_batch_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    null_block_id: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """mamba_ssm's `selective_state_update`. It updates `state` in place, and returns the output, which is like `x`.

        dt = softplus(dt + dt_bias)
        state = exp(dt * A) * state + outer(dt * x, B)
        return (state @ C + D * x) * silu(z)

    Each argument may leave out its axis of `heads` or `groups` if that is 1, as it is in Mamba-1. The output has an
    axis of heads if `state` has one.

    Args:
        state: `(batch, heads, dim, dstate)`, or a pool of any length on the first axis.
        x, dt, z: `(batch, heads, dim)`.
        A: `(heads, dim, dstate)`.
        B, C: `(batch, groups, dstate)`, where `heads` is a multiple of `groups`.
        D, dt_bias: `(heads, dim)`.
        dt_softplus: Whether to take that softplus.
        state_batch_indices: `(batch,)`, the slots of the pool. An entry outside it touches no state, and outputs zeros.
            As in vLLM it may be a table, of which only the first column counts unless there are `num_accepted_tokens`.
        cu_seqlens: The `batch + 1` bounds of packed sequences. The first axis of `x`, `dt`, `z`, `B` and `C` then
            counts the tokens of all of them.
        dst_state_batch_indices: The slots to write, by default `state_batch_indices`. One outside the pool is left out.
        num_accepted_tokens: With these, sequence b starts from the slot in column `max(num_accepted_tokens[b] - 1, 0)`,
            and the state after its token t is written to the slot in column t.
        null_block_id: A slot that counts as outside the pool. vLLM's is 0.
        out: Of the shape of `x`, for the output.
    """
    check_axes("x", x, 2, 3, meaning="(batch, dim) or (batch, heads, dim)")
    shape, slots = x.shape, (cu_seqlens, state_batch_indices, dst_state_batch_indices, num_accepted_tokens)
    result = x.new_empty(size=shape) if out is None else out
    batch, tokens = (shape[0], 1) if cu_seqlens is None else (1, shape[0])
    run(_MAMBA, (result, state, x, dt, A, B, C, D, z, dt_bias), (dt_softplus,), batch, tokens, slots, null_block_id)
    if out is not None or state.ndim == x.ndim + 1:
        return result
    return result.squeeze(1) if x.ndim == 3 else result.unsqueeze(1)


def _arguments(
    tensors: Sequence[Any], settings: Sequence[Any], cu_seqlens: Tensor | None, form: Form
) -> dict[str, Any]:
    (out, state, x, dt, A, B, C, D, z, dt_bias), (has_softplus,) = tensors, settings
    groups = _checked_groups(tensors, cu_seqlens, form.is_pooled)

    def by_group(tensor: Tensor, before: int, after: int = 1) -> Tensor:
        """For a tensor with so many axes before and after that of the heads or the groups, which it may lack.

        That axis is cut in two, so that the heads of a group share `B` and `C` through broadcasting. For a state that
        has no such axis, it is dropped.
        """
        if tensor.ndim == before + after:
            tensor = tensor.unsqueeze(before)
        if state.ndim == 3:
            return tensor.squeeze(before)
        return tensor.unflatten(before, (groups, tensor.shape[before] // groups))

    x, out = by_group(x, 1), by_group(out, 1)
    if cu_seqlens is None and not form.is_step:  # it is a scan of one token, and the others broadcast to that axis
        x, out = x[None], out[None]
    values, step_size = lazy(x), lazy(by_group(_unexpanded(dt, 1), 1))
    if dt_bias is not None:
        step_size = step_size + by_group(_unexpanded(dt_bias, 1), 0)
    if has_softplus:
        step_size = step_size.softplus()
    return {
        "S": by_group(state, 1, 2),
        "x": values * step_size,
        "y": by_group(B, 1),
        "decay": (step_size[..., None] * by_group(_unexpanded(A, 2), 0, 2)).exp(),
        "query": by_group(C, 1),
        "skip": None if D is None else values * by_group(_unexpanded(D, 1), 0),
        "gate": None if z is None else lazy(by_group(z, 1)).silu(),
        "out": out,
    }


_MAMBA = Model(_arguments, "state_batch_indices", always_stores_each_token=False)


def _checked_groups(tensors: Sequence[Any], cu_seqlens: Tensor | None, is_pooled: bool) -> int:
    out, state, x, dt, A, B, C, D, z, dt_bias = tensors
    for name, tensor in {"dt": dt, "A": A, "C": C}.items():
        check_tensor(name, tensor)
    check_axes("state", state, 3, 4, meaning="(batch, dim, dstate) or (batch, heads, dim, dstate)")
    check_axes("B", B, 2, 3, meaning="(batch, dstate) or (batch, groups, dstate)")
    batch, dim, dstate = x.shape[0], x.shape[-1], state.shape[-1]
    heads, groups = (tensor.shape[1] if tensor.ndim == 3 else 1 for tensor in (x, B))
    sequences = batch if cu_seqlens is None else count_sequences(cu_seqlens)
    slots = state.shape[0] if is_pooled else sequences

    def check(name: str, tensor: Any, meaning: str, before: tuple[int, ...], count: int, *after: int) -> None:
        """A count of 1 may be left out."""
        full = (*before, count, *after)
        check_shape(name, tensor, meaning, *([full, (*before, *after)] if count == 1 else [full]))

    check("state", state, "(batch, heads, dim, dstate)", (slots,), heads, dim, dstate)
    check("A", A, "(heads, dim, dstate)", (), heads, dim, dstate)
    for name, tensor in {"B": B, "C": C}.items():
        check(name, tensor, "(batch, groups, dstate)", (batch,), groups, dstate)
    for name, tensor in {"dt": dt, "z": z, "out": out}.items():
        check(name, tensor, "(batch, heads, dim)", (batch,), heads, dim)
    for name, tensor in {"D": D, "dt_bias": dt_bias}.items():
        check(name, tensor, "(heads, dim)", (), heads, dim)
    if groups == 0 or heads % groups:
        raise ValueError(f"x has {heads} heads and B has {groups} groups; the first must be a multiple of the second")
    return groups


def _unexpanded(tensor: Tensor, count: int) -> Tensor:
    """Mamba-2 passes its values for each head expanded. At length 1 again, their functions are worked out once."""
    if tensor.requires_grad and torch.is_grad_enabled():  # each element has a gradient of its own
        return tensor
    return tensor[(..., *[slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride()[-count:]])]
