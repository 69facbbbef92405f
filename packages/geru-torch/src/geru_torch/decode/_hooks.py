"""What replaces the recurrent steps of transformers.

Its Mamba steps write the state in place, as geru does. Its delta rules return a new state, which the model then copies
into the cache. Writing the old state instead saves that copy, but is wrong while the cache keeps past states so that it
can roll back. A hook is not given the cache, so the cache marks each state that it hands out as safe to write, or not.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from geru_torch.decode._delta_rule import gated_delta_rule_, kda_
from geru_torch.decode._mamba import selective_state_update_


def hooks(can_roll_back: bool) -> dict[str, Callable[..., Any]]:
    """By the name of the global that each replaces. Where no cache can roll back, a state needs no mark."""
    return {
        "torch_recurrent_gated_delta_rule": _for_delta_rule(gated_delta_rule_, can_roll_back),
        "recurrent_kimi_delta_attention": _for_delta_rule(kda_, can_roll_back),
        "mamba2_selective_state_update": _mamba,
        "mamba_selective_state_update": _mamba,
    }


def marking(get_recurrent_state: Callable[..., Any]) -> Callable[..., Any]:
    """What replaces that method of `Cache`. A model calls it before each step, so a mark is never out of date."""

    def get_and_mark(cache: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        state = get_recurrent_state(cache, layer_idx, *args, **kwargs)
        if state is not None:
            state._geru_is_kept = cache.is_recording_past(layer_idx)
        return state

    return get_and_mark


def _for_delta_rule(function: Callable[..., Any], can_roll_back: bool) -> Callable[..., Any]:
    def hook(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        initial_state: Tensor | None = None,
        output_final_state: bool = False,
        use_qk_l2norm_in_kernel: bool = False,
        **for_attention_layers: Any,
    ) -> Any:
        """The model has worked out `g` and `beta` by now. A state with no mark is one from between two draft tokens."""
        if can_roll_back and initial_state is not None and getattr(initial_state, "_geru_is_kept", True):
            initial_state = initial_state.to(torch.float32, copy=True)
        return function(
            query,
            key,
            value,
            g=g,
            beta=beta,
            initial_state=initial_state,
            output_final_state=output_final_state,
            use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        )

    return hook


def _mamba(
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    z: Tensor | None = None,
    **for_attention_layers: Any,
) -> Tensor:
    return selective_state_update_(state, hidden_states, dt, A, B, C, D, z, dt_bias, dt_softplus)
