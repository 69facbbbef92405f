"""Gated DeltaNet and KDA. They differ only in their decay.

With B sequences, H key heads and HV = H·G value heads, the step has the batch shape (B, H, G). A key is then shared
by its G value heads through broadcasting. Several tokens make it a scan, with an axis of tokens before B or, if they
are packed, in its place.

A step has one `alpha` for each matrix. If `beta` has a value for each row, the rows therefore count as matrices of
their own, and the batch shape is (B, H, G, V).
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from geru import lazy
from geru_torch.decode._run import Form, Model, Slots, run
from geru_torch.decode._shapes import check_axes, check_shape, count_sequences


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
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    null_block_id: int | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """fla's `fused_recurrent_gated_delta_rule`. Unlike that, it updates `initial_state` in place.

    It returns the output, which is like `v`; and with `output_final_state`, `initial_state` itself, or else None.

    Args:
        q, k: `(B, T, H, K)`.
        v: `(B, T, HV, V)`, where HV is a multiple of H.
        g, gk, gv: Logarithms of decays: `(B, T, HV)`, `(B, T, HV, K)` and `(B, T, HV, V)`.
        beta: `(B, T, HV)` or `(B, T, HV, V)`. By default 1.
        scale: A factor for `q`. By default `K ** -0.5`.
        initial_state: `(B, HV, K, V)`, or with `state_v_first` `(B, HV, V, K)`. None starts a new one in float32.
        use_qk_l2norm_in_kernel: Whether to normalise `q` and `k`.
        use_gate_in_kernel, A_log, dt_bias: With the first, `g` stands for `-exp(A_log) * softplus(g + dt_bias)`. The
            other two are `(HV,)`.
        use_beta_sigmoid_in_kernel, allow_neg_eigval: With the first, `beta` stands for its sigmoid; with both, for
            twice that.
        cu_seqlens: The bounds of packed sequences. B is then 1, and `initial_state` has an entry for each sequence.
        ssm_state_indices: As in vLLM, slots of `initial_state`, which is then a pool. A vector has one for each
            sequence. In a table, sequence b starts from `[b, 0]`, and `[b, t]` takes the state after its token t.
        num_accepted_tokens: With these, sequence b starts from `[b, max(num_accepted_tokens[b] - 1, 0)]` of the table.
        null_block_id: A slot that counts as outside the pool. Such a slot is never written, and a sequence that would
            start from one touches no state, and outputs zeros. vLLM's is 0.
        out: Of the shape of `v`, for the output.
    """
    if not use_gate_in_kernel:
        A_log = dt_bias = None
    elif g is None or A_log is None:
        raise ValueError("use_gate_in_kernel=True needs g and A_log")
    options = use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first
    gates, slots = (g, gk, gv, A_log, dt_bias), (cu_seqlens, ssm_state_indices, None, num_accepted_tokens)
    out, state = _run(_GATED, out, initial_state, q, k, v, beta, gates, scale, options, slots, null_block_id)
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
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    null_block_id: int | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """fla's `fused_recurrent_kda`. Unlike that, it updates `initial_state` in place.

    It is `gated_delta_rule_` with a decay for each element of the key.

    Args:
        g: `(B, T, HV, K)`, the logarithm of the decay.
        use_gate_in_kernel, A_log, dt_bias: With the first, `g` stands for `-exp(A_log) * softplus(g + dt_bias)`.
            `A_log` is `(HV,)`, and by default 1, as in fla. `dt_bias` is `(HV * K,)`, `(HV, K)` or `(HV,)`.
        lower_bound: With this too, `g` stands for `lower_bound * sigmoid(exp(A_log) * (g + dt_bias))`, and `A_log`
            is by default 0.
    """
    if not use_gate_in_kernel:
        A_log = dt_bias = lower_bound = None
    options = use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first
    settings = *options, use_gate_in_kernel, None if lower_bound is None else float(lower_bound)
    gates, slots = (g, A_log, dt_bias), (cu_seqlens, ssm_state_indices, None, num_accepted_tokens)
    out, state = _run(_KDA, out, initial_state, q, k, v, beta, gates, scale, settings, slots, null_block_id)
    return out, state if output_final_state else None


def _run(
    model: Model,
    out: Tensor | None,
    state: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor | None,
    gates: tuple[Tensor | None, ...],
    scale: float | None,
    options: tuple[Any, ...],
    slots: Slots,
    null_block_id: int | None,
) -> tuple[Tensor, Tensor]:
    if state is None or not isinstance(v, Tensor) or v.ndim != 4:  # for a bad `v`, `_sizes` raises
        cu_seqlens, ssm_state_indices, _, _ = slots
        sequences, _, _, _, HV, K, V = _sizes(k, v, cu_seqlens)
        if ssm_state_indices is not None:
            raise ValueError("ssm_state_indices names slots of a pool; pass that as initial_state")
        state_v_first = options[3]
        state = v.new_zeros((sequences, HV, V, K) if state_v_first else (sequences, HV, K, V), dtype=torch.float32)
    shape, scale = v.shape, None if scale is None else float(scale)
    out = v.new_empty(size=shape) if out is None else out
    run(model, (out, state, q, k, v, beta, *gates), (scale, *options), shape[0], shape[1], slots, null_block_id)
    return out, state


def _sizes(k: Tensor, v: Tensor, cu_seqlens: Tensor | None) -> tuple[int, ...]:
    """How many sequences there are, and then B, T, H, HV, K and V."""
    check_axes("k", k, 4, meaning="(B, T, H, K)")
    check_axes("v", v, 4, meaning="(B, T, HV, V)")
    (B, T, H, K), (HV, V) = k.shape, v.shape[2:]
    if cu_seqlens is not None and B != 1:
        raise ValueError(f"k has shape {tuple(k.shape)}; with cu_seqlens the tokens are packed, as (1, T, H, K)")
    if H == 0 or HV % H:
        raise ValueError(f"v has {HV} heads and k has {H}; the first must be a multiple of the second")
    return B if cu_seqlens is None else count_sequences(cu_seqlens), B, T, H, HV, K, V


class _Layer:
    """The arguments of the step or the scan."""

    def __init__(self, tensors: Sequence[Any], options: Sequence[Any], cu_seqlens: Tensor | None, form: Form) -> None:
        out, state, q, k, v, beta = tensors
        scale, normalises, has_sigmoid, allows_negative, state_v_first = options
        sequences, *sizes = _sizes(k, v, cu_seqlens)
        self.B, self.T, self.H, self.HV, self.K, self.V = B, T, H, HV, K, V = sizes
        self._is_packed, self._is_step = cu_seqlens is not None, form.is_step
        check_axes("q", q, 4, meaning="(B, T, H, K)")
        check_shape("q", q, "(B, T, H, K)", (B, T, H, K))
        check_shape("v", v, "(B, T, HV, V)", (B, T, HV, V))
        check_shape("beta", beta, "(B, T, HV) or (B, T, HV, V)", (B, T, HV), (B, T, HV, V))
        check_shape("out", out, "(B, T, HV, V)", (B, T, HV, V))
        meaning = f"({'slots' if form.is_pooled else 'B'}, HV, {'V, K' if state_v_first else 'K, V'})"
        check_axes("initial_state", state, 4, meaning=meaning)
        slots = state.shape[0] if form.is_pooled else sequences
        check_shape("initial_state", state, meaning, (slots, HV, V, K) if state_v_first else (slots, HV, K, V))
        if allows_negative and not has_sigmoid:
            raise ValueError("allow_neg_eigval=True needs use_beta_sigmoid_in_kernel=True")

        self._is_by_row = beta is not None and beta.ndim == 4
        key, query = (lazy(self._cut_rows(self._by_token(vector).unsqueeze(-2))) for vector in (k, q))
        if normalises:
            key, query = key.l2norm(), query.l2norm()
        alpha: Any = 1.0 if beta is None else self.by_head(beta)
        if has_sigmoid:
            alpha = 1 / (1 + math.exp(-alpha)) if beta is None else lazy(alpha).sigmoid()
        if allows_negative:
            alpha = alpha * 2.0
        grouped, x, out = state.unflatten(1, (H, HV // H)), self.by_head(v), self.by_head(out)
        if self._is_by_row:
            x, out = x[..., None], out[..., None]
        self._arguments = {
            "S": self._cut_rows(grouped if state_v_first else grouped.mT),
            "x": x,
            "y": key,
            "alpha": alpha,
            "probe": key,
            "query": query * (K**-0.5 if scale is None else scale),
            "out": out,
        }

    def arguments(self, decay: Any) -> dict[str, Any]:
        """`decay` has every axis of the call, so that its shape is never that of the batch."""
        return self._arguments | {"decay": None if decay is None else self._cut_rows(decay)}

    def _cut_rows(self, value: Any) -> Any:
        """For a value that ends in the state's columns. Where each row is a matrix, it needs one more axis."""
        return value[..., None, :] if self._is_by_row else value

    def _by_token(self, tensor: Tensor) -> Tensor:
        """From `(B, T, ...)` to the `(B, ...)` of a step, or to the `(T, B, ...)` or `(T, ...)` of a scan."""
        if self._is_packed:
            return tensor[0]
        return tensor[:, 0] if self._is_step else tensor.transpose(0, 1)

    def by_head(self, tensor: Tensor) -> Tensor:
        """`_by_token` for `(B, T, HV, ...)`, with HV cut into `(H, G)`."""
        return self._by_token(tensor.unflatten(2, (self.H, self.HV // self.H)))

    def weight(self, tensor: Tensor, *rest: int) -> Tensor:
        """From `(HV, ...)`, or that flattened, to `(H, G, ...)`."""
        return tensor.reshape(self.H, self.HV // self.H, *rest)


def _gated(given: Sequence[Any], options: Sequence[Any], cu_seqlens: Tensor | None, form: Form) -> dict[str, Any]:
    *tensors, g, gk, gv, A_log, dt_bias = given
    layer, decays = _Layer(tensors, options, cu_seqlens, form), []
    check_shape("g", g, "(B, T, HV)", (layer.B, layer.T, layer.HV))
    check_shape("gk", gk, "(B, T, HV, K)", (layer.B, layer.T, layer.HV, layer.K))
    check_shape("gv", gv, "(B, T, HV, V)", (layer.B, layer.T, layer.HV, layer.V))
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
    return layer.arguments(functools.reduce(operator.mul, decays) if decays else None)


def _kda(given: Sequence[Any], settings: Sequence[Any], cu_seqlens: Tensor | None, form: Form) -> dict[str, Any]:
    (*tensors, g, A_log, dt_bias), (*options, has_gate, lower_bound) = given, settings
    layer = _Layer(tensors, options, cu_seqlens, form)
    HV, K = layer.HV, layer.K
    check_axes("g", g, 4, meaning="(B, T, HV, K)")
    check_shape("g", g, "(B, T, HV, K)", (layer.B, layer.T, HV, K))
    check_shape("A_log", A_log, "(HV,)", (HV,), (1, 1, HV, 1))
    check_shape("dt_bias", dt_bias, "(HV * K,)", (HV * K,), (HV, K), (HV,))
    logarithm = lazy(layer.by_head(g))
    if dt_bias is not None:
        logarithm = logarithm + layer.weight(dt_bias, -1)
    rate = None if A_log is None else lazy(layer.weight(A_log, 1)).exp()
    if lower_bound is not None:
        logarithm = (logarithm if rate is None else rate * logarithm).sigmoid() * lower_bound
    elif has_gate:
        logarithm = -(math.e if rate is None else rate) * logarithm.softplus()
    return layer.arguments(logarithm.exp()[..., None, :])


_GATED, _KDA = (Model(arguments, "ssm_state_indices", always_stores_each_token=True) for arguments in (_gated, _kda))
