"""Small Hugging Face models of each family, with random weights."""

import pytest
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
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_QWEN_4 = _DELTA_RULE | _INDEXER | {"indexer_budget": 64, "indexer_compress_ratio": 4, "hc_lowrank": 4}
_KDA = _ATTENTION | _LAYERS | {"kv_lora_rank": 8, "mlp_layer_types": ["dense"] * 2}
_KDA_HEADS = {"linear_head_dim": 8, "linear_num_heads": 4}
_MAMBA_2 = _ATTENTION | {"mamba_n_heads": 8, "mamba_n_groups": 2, "mamba_d_state": 16, "mamba_chunk_size": 8}

#: By `config.model_type`. Older versions of transformers lack some of them.
SMALL = {
    "qwen3_next": _DELTA_RULE | _EXPERTS,
    "qwen3_5_text": _DELTA_RULE,
    "qwen3_5_moe_text": _DELTA_RULE | _EXPERTS,
    "olmo_hybrid": _DELTA_RULE,
    "qwen4_exp_text": _QWEN_4 | _EXPERTS,
    "qwen4_text": _QWEN_4,
    "qwen4_moe_text": _QWEN_4 | _EXPERTS,
    "lara_mini": _DELTA_RULE | _EXPERTS,
    "kimi_linear": _KDA | _KDA_HEADS,
    "glm5_next_text": _KDA | _KDA_HEADS | {"q_lora_rank": 8, "index_n_heads": 2, "index_topk": 64},
    "bailing_hybrid": _KDA | {"head_dim": 8},
    "mamba2": {"num_heads": 8, "head_dim": 8, "n_groups": 2, "state_size": 16, "chunk_size": 8},
    "nemotron_h": _ATTENTION
    | _LAYERS
    | {"head_dim": 16, "mamba_num_heads": 8, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 16, "chunk_size": 8},
    "bamba": _MAMBA_2 | {"attn_layer_indices": [1]},
    "granitemoehybrid": _MAMBA_2 | _LAYERS | {"num_local_experts": 0, "shared_intermediate_size": 16},
    "falcon_h1": _MAMBA_2 | {"mamba_d_ssm": 64},
    "zamba2": _ATTENTION | {"layers_block_type": ["linear_attention", "hybrid"], "mamba_d_state": 16, "chunk_size": 8},
    "zamba": _ATTENTION | {"layers_block_type": ["hybrid"] * 2, "use_mamba_kernels": False},
    "mamba": {},
    "falcon_mamba": {},
    "jamba": _ATTENTION
    | {"num_experts": 1, "attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
}


def small_model(name):
    import transformers

    if name not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {name}")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **_COMMON | SMALL[name])
    if name == "glm5_next_text":  # it generates only as part of a model that also takes images
        vision = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 8, "out_hidden_size": 32}
        config = transformers.Glm5NextConfig(
            text_config=config.to_dict(), vision_config=vision | {"projection_intermediate_size": 8}
        )
        return transformers.Glm5NextForConditionalGeneration(config).eval()
    return transformers.AutoModelForCausalLM.from_config(config).eval()
