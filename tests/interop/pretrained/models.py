"""Small random models of transformers, with options that are not its defaults.

They forget slowly, so that a leak from one document into the next would show.
"""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

WORDS = 40
COMMON = {"vocab_size": WORDS, "hidden_size": 16, "num_hidden_layers": 2, "pad_token_id": None}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 24}
SSM = {"state_size": 3, "conv_kernel": 3, "layer_norm_epsilon": 0.01}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 50.0, "factor": 4.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, "beta_fast": 4}
YARN |= {"original_max_position_embeddings": 64}
QWEN = HEADS | {
    "head_dim": 8,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 3,
    "linear_value_head_dim": 5,
    "rms_norm_eps": 0.01,
    "attention_bias": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 30.0, "partial_rotary_factor": 0.5},
}
GRANITE = HEADS | {
    "layer_types": ["mamba", "attention"],
    "num_local_experts": 0,
    "shared_intermediate_size": 12,
    "mamba_n_heads": 4,
    "mamba_n_groups": 2,
    "mamba_d_state": 3,
    "mamba_chunk_size": 8,
    "embedding_multiplier": 3,
    "logits_scaling": 2,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.3,
    "tie_word_embeddings": True,
}
CONFIGS = {
    "llama": ("llama", HEADS | {"head_dim": 8, "rope_parameters": LLAMA3, "mlp_bias": True}),
    "mamba": ("mamba", SSM | {"time_step_rank": 3, "use_bias": True}),
    "mamba2": (
        "mamba2",
        SSM | {"num_heads": 4, "head_dim": 8, "n_groups": 2, "chunk_size": 8, "use_bias": True},
    ),
    "qwen3_5": ("qwen3_5_text", QWEN),
    "granite": ("granitemoehybrid", GRANITE),
    "lfm2": (
        "lfm2",
        HEADS
        | {"full_attn_idxs": [1], "conv_bias": True, "conv_L_cache": 4, "block_multiple_of": 8},
    ),
    "llama_yarn": (
        "llama",
        HEADS | {"head_dim": 16, "rope_parameters": YARN, "hidden_act": "gelu_pytorch_tanh"},
    ),
    "granite_rope": (
        "granitemoehybrid",
        GRANITE
        | {
            "position_embedding_type": "rope",
            "rope_parameters": {"rope_type": "linear", "rope_theta": 20.0, "factor": 2.0},
            "time_step_limit": (0.5, 1.0),
            "mamba_conv_bias": False,
        },
    ),
}


def randomised(model):
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        mean = -3 if "A_log" in name else 1 if "norm" in name else 0
        torch.nn.init.normal_(weight, mean, 0.25)
    return model.eval()


def make(name, **changes):
    kind, options = CONFIGS[name]
    config = transformers.AutoConfig.for_model(kind, **COMMON | options | changes)
    return randomised(transformers.AutoModelForCausalLM.from_config(config))


def logits(model, tokens):
    return model(torch.as_tensor(tokens)[None].long(), use_cache=False).logits[0]
