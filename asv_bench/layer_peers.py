"""The whole layers in other libraries. Each peer takes a case's arrays and returns its outputs."""

import importlib.util
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from asv_bench.peers import FLA_TILES, Peer, new_state
from asv_bench.suite.layers import DeltaRule, Layer


def delta_rule(
    S: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, A_log: Tensor, dt_bias: Tensor
) -> tuple[Tensor, Tensor]:
    """Out of place, which Inductor does better. The new state has the type and layout of `S`."""
    B, HV, _, K = S.shape
    q, k = (t[:, 0].float().repeat_interleave(HV // k.shape[2], 1) for t in (q, k))
    q, k = (t * torch.rsqrt(t.square().sum(-1, keepdim=True) + 1e-6) for t in (q, k))
    decay = (-A_log.exp()[:, None, None] * F.softplus(g.reshape(B, HV, 1, -1) + dt_bias.reshape(HV, 1, -1))).exp()
    S, o = new_state(S, v[:, 0], k, q * K**-0.5, beta[:, 0].float().sigmoid(), decay)
    return S, o[:, None]


def mamba(
    S: Tensor,
    x: Tensor,
    z: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    dt_bias: Tensor,
    index: Any = None,
) -> tuple[Tensor, Tensor]:
    slots, dt = ... if index is None else index, F.softplus(dt + dt_bias)
    if S.ndim == 4:
        B, C = (t.repeat_interleave(S.shape[1] // t.shape[1], 1) for t in (B, C))
    S[slots] = T = S[slots] * (dt[..., None] * A).exp() + (dt * x)[..., None] * B[..., None, :]
    return S, (((T * C[..., None, :]).sum(-1) + D * x) * F.silu(z.float())).to(x.dtype)


def fla(is_kda: bool, rows: int, warps: int) -> Peer:
    """Its kernel in place, with its norms and gates, on a tile of so many rows."""
    from fla.ops.gated_delta_rule.fused_recurrent import fused_recurrent_gated_delta_rule_fwd_kernel
    from fla.ops.kda.fused_recurrent import fused_recurrent_kda_fwd_kernel

    kernel = fused_recurrent_kda_fwd_kernel if is_kda else fused_recurrent_gated_delta_rule_fwd_kernel

    def call(S: Tensor, **arrays: Any) -> tuple[Tensor, Tensor]:
        (B, HV, V, K), o = S.shape, torch.empty_like(arrays["v"])
        given = arrays | {"o": o, "h0": S, "ht": S, "cu_seqlens": None, "scale": K**-0.5}
        given |= {"T": 1, "H": arrays["k"].shape[2], "HV": HV, "K": K, "V": V, "BK": K, "BV": rows}
        given |= {"USE_QK_L2NORM_IN_KERNEL": True, "APPLY_BETA_SIGMOID": True, "ALLOW_NEG_EIGVAL": False}
        # Both have one beta for each head. The two kernels mean opposite things by this flag.
        given |= {"STATE_V_FIRST": S.stride(-1) == 1, "IS_BETA_HEADWISE": not is_kda}
        if is_kda:
            given |= dict.fromkeys(("ssm_state_indices", "num_accepted_tokens", "lower_bound"))
            given |= dict.fromkeys(("stride_init_state_token", "stride_final_state_token"), S.stride(0))
            given |= {"stride_indices_seq": 1, "stride_indices_tok": 1, "N": B, "num_stages": 2}
            given |= {"INPLACE_FINAL_STATE": True, "USE_GATE_IN_KERNEL": True}
        else:
            given |= {"gk": None, "gv": None}
        kernel[(B * HV * V // rows,)](**given, num_warps=warps)
        return S, o

    return call


def peers_of(case: Layer) -> dict[str, Peer]:
    """Named as in `peers.py`."""
    if not isinstance(case, DeltaRule):
        return {"torch.compile": torch.compile(mamba, dynamic=False)}
    peers: dict[str, Peer] = {"torch.compile": torch.compile(delta_rule, dynamic=False)}
    if importlib.util.find_spec("fla"):
        is_kda = case.model == "KDA"
        peers |= {f"fla: {rows} rows, {warps} warps": fla(is_kda, rows, warps) for rows, warps in FLA_TILES}
    return peers
