"""Small Hugging Face models of each family, with random weights."""

import torch

_COMMON = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "initializer_range": 0.2,
}
_COMMON |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 2}
_LAYERS = {"layer_types": ["linear_attention", "full_attention"]}
_DELTA_RULE = _ATTENTION | _LAYERS | {"head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA_RULE |= {"linear_key_head_dim": 16, "linear_value_head_dim": 8}
_EXPERTS = {
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 8,
}
_MAMBA_2 = _ATTENTION | {"mamba_n_heads": 8, "mamba_n_groups": 2, "mamba_d_state": 16, "mamba_chunk_size": 8}

#: By the name that `patch_transformers` takes.
SMALL = {
    "qwen3_next": _DELTA_RULE | _EXPERTS,
    "qwen3_5": _DELTA_RULE,
    "qwen3_5_moe": _DELTA_RULE | _EXPERTS,
    "olmo_hybrid": _DELTA_RULE,
    "kimi_linear": _ATTENTION
    | _LAYERS
    | {"linear_head_dim": 8, "linear_num_heads": 4, "kv_lora_rank": 8, "mlp_layer_types": ["dense"] * 2},
    "mamba2": {"num_heads": 8, "head_dim": 8, "n_groups": 2, "state_size": 16, "chunk_size": 8},
    "nemotron_h": _ATTENTION
    | _LAYERS
    | {"head_dim": 16, "mamba_num_heads": 8, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 16, "chunk_size": 8},
    "bamba": _MAMBA_2 | {"attn_layer_indices": [1]},
    "granitemoehybrid": _MAMBA_2 | _LAYERS | {"num_local_experts": 0, "shared_intermediate_size": 16},
    "falcon_h1": _MAMBA_2 | {"mamba_d_ssm": 64},
    "mamba": {},
    "falcon_mamba": {},
    "jamba": _ATTENTION
    | {"num_experts": 1, "attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
}


def small_model(name):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(f"{name}_text" if name.startswith("qwen3_5") else name, **_COMMON | SMALL[name])
    return AutoModelForCausalLM.from_config(config).eval()
