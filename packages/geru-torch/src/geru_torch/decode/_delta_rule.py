"""Gated DeltaNet and KDA. They differ only in their decay.

With B sequences, H key heads and HV = H·G value heads, the step has the batch shape (B, H, G). A key is then shared
by its G value heads through broadcasting.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import geru
from geru import lazy
from geru.plugin import call_on_views
from geru_torch.decode._shapes import check_axes, check_shape


def gated_delta_rule_(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """fla's `fused_recurrent_gated_delta_rule` for one token. Unlike that, it updates `initial_state` in place.

    It returns the output, which is like `v`; and with `output_final_state`, `initial_state` itself, or else None.

    Args:
        q, k: `(B, 1, H, K)`.
        v: `(B, 1, HV, V)`, where HV is a multiple of H.
        g, gk, gv: Logarithms of decays: `(B, 1, HV)`, `(B, 1, HV, K)` and `(B, 1, HV, V)`.
        beta: `(B, 1, HV)`. By default 1.
        scale: A factor for `q`. By default `K ** -0.5`.
        initial_state: `(B, HV, K, V)`, or with `state_v_first` `(B, HV, V, K)`. None starts a new one in float32.
        use_qk_l2norm_in_kernel: Whether to normalise `q` and `k`.
        use_gate_in_kernel, A_log, dt_bias: With the first, `g` stands for `-exp(A_log) * softplus(g + dt_bias)`. The
            other two are `(HV,)`.
        use_beta_sigmoid_in_kernel, allow_neg_eigval: With the first, `beta` stands for its sigmoid; with both, for
            twice that.
        cu_seqlens: Must be None.
    """
    if not use_gate_in_kernel:
        A_log = dt_bias = None
    elif g is None or A_log is None:
        raise ValueError("use_gate_in_kernel=True needs g and A_log")
    options = use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first
    out, state = _run(_gated, initial_state, q, k, v, beta, (g, gk, gv, A_log, dt_bias), scale, options, cu_seqlens)
    return out, state if output_final_state else None


def kda_(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """fla's `fused_recurrent_kda` for one token. Unlike that, it updates `initial_state` in place.

    It is `gated_delta_rule_` with a decay for each element of the key.

    Args:
        g: `(B, 1, HV, K)`, the logarithm of the decay.
        use_gate_in_kernel, A_log, dt_bias: With the first, `g` stands for `-exp(A_log) * softplus(g + dt_bias)`.
            `A_log` is `(HV,)`. `dt_bias` is `(HV * K,)`, `(HV, K)` or `(HV,)`.
        lower_bound: With this too, `g` stands for `lower_bound * sigmoid(exp(A_log) * (g + dt_bias))`, and `A_log`
            may be None.
    """
    if not use_gate_in_kernel:
        A_log = dt_bias = lower_bound = None
    elif A_log is None and lower_bound is None:
        raise ValueError("use_gate_in_kernel=True needs A_log or lower_bound")
    options = use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first
    bound = None if lower_bound is None else float(lower_bound)
    out, state = _run(_kda, initial_state, q, k, v, beta, (g, A_log, dt_bias), scale, (*options, bound), cu_seqlens)
    return out, state if output_final_state else None


def _run(
    arguments: Callable[..., dict[str, Any]],
    state: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor | None,
    gates: tuple[Tensor | None, ...],
    scale: float | None,
    options: tuple[Any, ...],
    cu_seqlens: Tensor | None,
) -> tuple[Tensor, Tensor]:
    if cu_seqlens is not None:
        raise ValueError("cu_seqlens is not supported; pass one token for each of B sequences, as (B, 1, ...)")
    if state is None or not isinstance(v, Tensor):
        B, _, HV, K, V = _sizes(k, v)
        state_v_first = options[3]
        state = v.new_zeros((B, HV, V, K) if state_v_first else (B, HV, K, V), dtype=torch.float32)
    out, scale = v.new_empty(v.shape), None if scale is None else float(scale)
    call_on_views(geru.step, arguments, (out, state, q, k, v, beta, *gates), ((scale, *options),))
    return out, state


def _sizes(k: Tensor, v: Tensor) -> tuple[int, int, int, int, int]:
    check_axes("k", k, 4, meaning="(B, 1, H, K)")
    check_axes("v", v, 4, meaning="(B, 1, HV, V)")
    (B, T, H, K), (HV, V) = k.shape, v.shape[2:]
    if T != 1:
        raise ValueError(f"k has shape {tuple(k.shape)}, which is {T} tokens; pass one token a call, as (B, 1, H, K)")
    if H == 0 or HV % H:
        raise ValueError(f"v has {HV} heads and k has {H}; the first must be a multiple of the second")
    return B, H, HV, K, V


class _Layer:
    """The arguments of the step, but for its decay."""

    def __init__(
        self, out: Tensor, state: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor | None, options: tuple[Any, ...]
    ) -> None:
        scale, normalises, has_sigmoid, allows_negative, state_v_first = options[:5]
        self.B, self.H, self.HV, self.K, self.V = B, H, HV, K, V = _sizes(k, v)
        check_axes("q", q, 4, meaning="(B, 1, H, K)")
        check_shape("q", q, "(B, 1, H, K)", (B, 1, H, K))
        check_shape("v", v, "(B, 1, HV, V)", (B, 1, HV, V))
        check_shape("beta", beta, "(B, 1, HV)", (B, 1, HV))
        if state_v_first:
            check_shape("initial_state", state, "(B, HV, V, K)", (B, HV, V, K))
        else:
            check_shape("initial_state", state, "(B, HV, K, V)", (B, HV, K, V))
        if allows_negative and not has_sigmoid:
            raise ValueError("allow_neg_eigval=True needs use_beta_sigmoid_in_kernel=True")
        if has_sigmoid and beta is None:
            raise ValueError("use_beta_sigmoid_in_kernel=True needs beta")

        key, query = lazy(k[:, 0, :, None]), lazy(q[:, 0, :, None])
        if normalises:
            key, query = key.l2norm(), query.l2norm()
        alpha: Any = 1.0 if beta is None else self.by_head(beta)
        if has_sigmoid:
            alpha = lazy(alpha).sigmoid() * 2.0 if allows_negative else lazy(alpha).sigmoid()
        grouped = state.unflatten(1, (H, HV // H))
        self.arguments = {
            "S": grouped if state_v_first else grouped.mT,
            "x": self.by_head(v),
            "y": key,
            "alpha": alpha,
            "probe": key,
            "query": query * (K**-0.5 if scale is None else scale),
            "out": self.by_head(out),
        }

    def by_head(self, tensor: Tensor) -> Tensor:
        """From `(B, 1, HV, ...)` to `(B, H, G, ...)`."""
        return tensor[:, 0].unflatten(1, (self.H, self.HV // self.H))

    def weight(self, tensor: Tensor, *rest: int) -> Tensor:
        """From `(HV, ...)`, or that flattened, to `(H, G, ...)`."""
        return tensor.reshape(self.H, self.HV // self.H, *rest)


def _gated(*given: Any) -> dict[str, Any]:
    out, state, q, k, v, beta, g, gk, gv, A_log, dt_bias, options = given
    layer, decays = _Layer(out, state, q, k, v, beta, options), []
    check_shape("g", g, "(B, 1, HV)", (layer.B, 1, layer.HV))
    check_shape("gk", gk, "(B, 1, HV, K)", (layer.B, 1, layer.HV, layer.K))
    check_shape("gv", gv, "(B, 1, HV, V)", (layer.B, 1, layer.HV, layer.V))
    check_shape("A_log", A_log, "(HV,)", (layer.HV,))
    check_shape("dt_bias", dt_bias, "(HV,)", (layer.HV,))
    if g is not None:
        logarithm = lazy(layer.by_head(g))
        if dt_bias is not None:
            logarithm = logarithm + layer.weight(dt_bias)
        if A_log is not None:
            logarithm = -lazy(layer.weight(A_log)).exp() * logarithm.softplus()
        decays.append(logarithm.exp()[..., None, None])
    if gk is not None:
        decays.append(lazy(layer.by_head(gk)).exp()[..., None, :])
    if gv is not None:
        decays.append(lazy(layer.by_head(gv)).exp()[..., :, None])
    return layer.arguments | {"decay": functools.reduce(operator.mul, decays) if decays else None}


def _kda(*given: Any) -> dict[str, Any]:
    out, state, q, k, v, beta, g, A_log, dt_bias, options = given
    layer, lower_bound = _Layer(out, state, q, k, v, beta, options), options[-1]
    HV, K = layer.HV, layer.K
    check_axes("g", g, 4, meaning="(B, 1, HV, K)")
    check_shape("g", g, "(B, 1, HV, K)", (layer.B, 1, HV, K))
    check_shape("A_log", A_log, "(HV,)", (HV,), (1, 1, HV, 1))
    check_shape("dt_bias", dt_bias, "(HV * K,)", (HV * K,), (HV, K), (HV,))
    logarithm = lazy(layer.by_head(g))
    if dt_bias is not None:
        logarithm = logarithm + layer.weight(dt_bias, -1)
    rate = None if A_log is None else lazy(layer.weight(A_log, 1)).exp()
    if lower_bound is not None:
        logarithm = (logarithm if rate is None else rate * logarithm).sigmoid() * lower_bound
    elif rate is not None:
        logarithm = -rate * logarithm.softplus()
    return layer.arguments | {"decay": logarithm.exp()[..., None, :]}
