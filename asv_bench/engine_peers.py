"""The decode kernels of FlashInfer, vLLM and SGLang, called on a pool. Each is imported only when it is bound.

An engine that defers its writes leaves the cursors of its buffers to the caller. They are made beforehand here, and so
are not timed, because a server shares that work among its layers.
"""

# mypy: disable-error-code="import-not-found"

from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from asv_bench.suite.pools import Pool, Work
from asv_bench.suite.serving import RING, Bind, Call

#: The package of each engine.
ENGINES = {"FlashInfer": "flashinfer", "vLLM": "vllm", "SGLang": "sglang"}


def _places(pool: Pool, staggered: bool) -> Tensor:
    """For each turn of a cycle, how many calls each sequence has behind it."""
    turns, entries = (torch.arange(n, dtype=torch.int32, device=pool.work.device) for n in (RING, pool.work.batch))
    return turns[:, None] + entries * int(staggered)


def _rows(tensor: Tensor) -> list[Tensor]:
    """As copies, which are aligned."""
    return [row.clone() for row in tensor]


def _cursors(pool: Pool, staggered: bool) -> list[dict[str, Tensor]]:
    """For each turn, where a token goes in the buffer, and whether it is the one that folds."""
    positions = _places(pool, staggered) % RING
    is_last = (positions == RING - 1).to(torch.int8)
    return [{"write_pos": p, "is_flush": f} for p, f in zip(_rows(positions), _rows(is_last), strict=True)]


def _buffers(pool: Pool, length: int = RING) -> tuple[Tensor, Tensor, Tensor]:
    """Those of the values, the keys and the gates. Zeros stand for tokens that change nothing."""
    slots, (H, G, V, K) = len(pool.states), pool.work.shape
    gates = pool.zeros(slots, H * G, length, *pool.a.shape[3:], dtype="float32")
    return pool.zeros(slots, H * G, length, V), pool.zeros(slots, H, length, K), gates


def _apart(pool: Pool) -> dict[str, Tensor]:
    return {name: getattr(pool, name) for name in ("q", "k", "v", "a", "b", "A_log", "dt_bias")}


def _packed(pool: Pool) -> dict[str, Any]:
    tokens = {"mixed_qkv": pool.qkv, "a": pool.a[:, 0], "b": pool.b[:, 0], "out": pool.out}
    layer = {"A_log": pool.A_log, "dt_bias": pool.dt_bias, "scale": pool.work.size**-0.5}
    return tokens | layer | {"initial_state": pool.states, "use_qk_l2norm_in_kernel": True}


def _mamba(pool: Pool) -> dict[str, Any]:
    """vLLM takes its quick path if the values of each head are expanded."""
    x, shape = pool.v[:, 0], pool.states.shape[1:]
    return {
        "state": pool.states,
        "x": x,
        "dt": pool.a[:, 0, :, None].expand(x.shape),
        "A": (-pool.A_log.exp())[:, None, None].expand(shape),
        "B": pool.k[:, 0],
        "C": pool.q[:, 0],
        "D": pool.D[:, None].expand(shape[:2]),
        "dt_bias": pool.dt_bias[:, None].expand(shape[:2]),
        "z": pool.z[:, 0],
        "dt_softplus": True,
        "out": pool.out[:, 0],
    }


def flashinfer_plain(pool: Pool) -> Call:
    """With no `output`, it would fill a new one with zeros first."""
    from flashinfer.gdn_decode import gated_delta_rule_decode_pretranspose as kernel

    rest = {"output": pool.out, "disable_state_update": not pool.work.stores, "backend": "flashinfer"}
    run = partial(kernel, **_apart(pool), state=None, initial_state=pool.states, **rest)
    return lambda group, turn: run(initial_state_indices=pool.indices[group])[0]


def flashinfer_on_tensor_cores(pool: Pool) -> Call:
    """With an `output`, it would copy its results there."""
    from flashinfer.gdn_kernels.gdn_decode_bf16_wy_output_only import gated_delta_rule_mtp as kernel

    run = partial(kernel, **_apart(pool), initial_state_source=pool.states, disable_state_update=True)
    return lambda group, turn: run(initial_state_indices=pool.indices[group])


def flashinfer_deferred(pool: Pool, staggered: bool) -> Call:
    """All drafts are accepted. A call folds a full window, and the next window is in the other half of the buffer."""
    from flashinfer.gdn_kernels.gdn_decode_bf16_wy_ucache_flush import gated_delta_rule_mtp_ucache_flush as kernel

    buffers = dict(zip(("u_cache", "k_cache", "g_cache"), _buffers(pool, 2 * RING), strict=True))
    rest = {"initial_state_source": pool.states, "output": pool.out, "restart_hist_on_flush": False}
    run, behind = partial(kernel, **_apart(pool), **buffers, **rest), _places(pool, staggered) * pool.work.tokens
    starts, lengths = _rows(behind // RING % 2 * RING), _rows(behind % RING + pool.work.tokens)
    return lambda group, turn: run(
        initial_state_indices=pool.indices[group], cache_base=starts[turn % RING], hist_len=lengths[turn % RING]
    )


def vllm_packed(pool: Pool) -> Call:
    from vllm.third_party.flash_linear_attention.ops.fused_recurrent import (
        fused_recurrent_gated_delta_rule_packed_decode as kernel,
    )

    run = partial(kernel, **_packed(pool))
    return lambda group, turn: run(ssm_state_indices=pool.indices[group])[0]


def vllm_apart(pool: Pool) -> Call:
    from vllm.third_party.flash_linear_attention.ops.fused_sigmoid_gating import (
        fused_sigmoid_gating_delta_rule_update as kernel,
    )

    run = partial(kernel, **_apart(pool), initial_state=pool.states, use_qk_l2norm_in_kernel=True)
    return lambda group, turn: run(ssm_state_indices=pool.indices[group])[0]


def vllm_deferred(pool: Pool, staggered: bool) -> Call:
    from vllm.third_party.flash_linear_attention.ops.fused_recurrent_replayssm import (
        fused_recurrent_gated_delta_rule_replayssm as kernel,
    )

    (values, keys, gates), cursors = _buffers(pool), _cursors(pool, staggered)
    run = partial(kernel, **_packed(pool), d_cache=values, k_cache=keys, g_cache=gates)
    return lambda group, turn: run(ssm_state_indices=pool.indices[group], **cursors[turn % RING])[0]


def vllm_mamba(pool: Pool) -> Call:
    from vllm.model_executor.layers.mamba.ops.mamba_ssm import selective_state_update as kernel

    run = partial(kernel, **_mamba(pool))

    def call(group: int, turn: int) -> Tensor:
        run(state_batch_indices=pool.indices[group])
        return pool.out

    return call


def vllm_mamba_deferred(pool: Pool, staggered: bool) -> Call:
    from vllm.model_executor.layers.mamba.ops.selective_state_update_replayssm_output_only import (
        selective_state_update_replayssm_output_only as kernel,
    )

    (values, keys, gates), cursors = _buffers(pool), _cursors(pool, staggered)
    scratch = pool.zeros(pool.work.batch, keys.shape[1], RING, dtype="float32")
    buffers = {"x_cache": values, "B_cache": keys, "dt_cache": gates, "bc_pre": scratch, "max_cache_len": RING}
    run = partial(kernel, **_mamba(pool), **buffers)
    return lambda group, turn: run(state_batch_indices=pool.indices[group], **cursors[turn % RING])


def sglang_plain(pool: Pool) -> Call:
    from sglang.kernels.ops.attention.linear.fused_sigmoid_gating_recurrent import (
        fused_sigmoid_gating_delta_rule_update as kernel,
    )

    softplus = {"softplus_beta": 1.0, "softplus_threshold": 20.0}
    rest = {"use_qk_l2norm_in_kernel": True, "disable_state_update": not pool.work.stores}
    run = partial(kernel, **_apart(pool), **softplus, initial_state_source=pool.states, **rest)
    return lambda group, turn: run(initial_state_indices=pool.indices[group])


def sglang_deferred(pool: Pool, staggered: bool) -> Call:
    from sglang.kernels.ops.attention.linear.fused_recurrent_linear_replayssm import (
        fused_recurrent_linear_replayssm_decode as kernel,
    )

    (values, keys, gates), cursors = _buffers(pool), _cursors(pool, staggered)
    run = partial(kernel, **_packed(pool), d_cache=values, k_cache=keys, g_cache=gates, is_kda=pool.work.model == "KDA")
    return lambda group, turn: run(ssm_state_indices=pool.indices[group], write_pos=cursors[turn % RING]["write_pos"])[
        0
    ]


def _in_both_forms(engine: str, bind: Any) -> dict[str, Bind]:
    """All sequences fold in the same call, or each call folds some of them."""
    forms = {"together": False, "staggered": True}
    return {f"{engine}, deferred: {form}": partial(bind, staggered=value) for form, value in forms.items()}


def _all_peers_of(work: Work) -> dict[str, Bind]:
    if work.model == "GLA":
        return {}
    if work.model == "KDA":
        return _in_both_forms("SGLang", sglang_deferred)
    if work.model == "Mamba-2":
        return {"vLLM": vllm_mamba, **_in_both_forms("vLLM", vllm_mamba_deferred)}
    found: dict[str, Bind] = {"FlashInfer": flashinfer_plain, "SGLang": sglang_plain}
    if work.tokens == 1:
        found |= {"vLLM: packed": vllm_packed, "vLLM: apart": vllm_apart}
        found |= _in_both_forms("vLLM", vllm_deferred) | _in_both_forms("SGLang", sglang_deferred)
    elif work.dtype == "bfloat16" and work.stores:
        found |= _in_both_forms("FlashInfer", flashinfer_deferred)
    elif work.dtype == "bfloat16":
        found["FlashInfer, tensor cores"] = flashinfer_on_tensor_cores
    return found


def absent() -> list[str]:
    return [engine for engine, package in ENGINES.items() if find_spec(package) is None]


def peers_of(work: Work) -> dict[str, Bind]:
    """Those of the engines that are installed. What follows a colon in a name is a form, of which the best counts."""
    return {name: bind for name, bind in _all_peers_of(work).items() if not name.startswith(tuple(absent()))}
