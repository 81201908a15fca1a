"""Small random models of transformers, with options that are not its defaults.

They forget slowly, so that a leak from one document into the next would show.
"""

import json
import re

import pytest

safetensors = pytest.importorskip("safetensors.numpy")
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
GEMMA = HEADS | {
    "head_dim": 8,
    "sliding_window": 5,
    "query_pre_attn_scalar": 3,
    "layer_types": ["sliding_attention", "full_attention"],
    "rms_norm_eps": 0.01,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 10.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 50.0, "factor": 2.0},
    },
}
LATER_WINDOW = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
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
    "qwen2": ("qwen2", HEADS | LATER_WINDOW | {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", HEADS | {"head_dim": 8, "rope_parameters": YARN, "rms_norm_eps": 0.01}),
    "mistral": ("mistral", HEADS | {"head_dim": 8, "sliding_window": 5}),
    "gemma3": ("gemma3_text", GEMMA),
    "gpt2": (
        "gpt2",
        {"n_head": 4, "n_inner": 24, "n_positions": 48, "layer_norm_epsilon": 0.01}
        | {"scale_attn_by_inverse_layer_idx": True, "bos_token_id": 1, "eos_token_id": 1},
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
        mean = -3 if "A_log" in name else 1 if re.search("norm|ln_", name.lower()) else 0
        torch.nn.init.normal_(weight, mean, 0.25)
    return model.eval()


def make(name, **changes):
    kind, options = CONFIGS[name]
    config = transformers.AutoConfig.for_model(kind, **COMMON | options | changes)
    return randomised(transformers.AutoModelForCausalLM.from_config(config))


def bert(kind=transformers.BertModel, **changes):
    options = {"num_attention_heads": 4, "intermediate_size": 24, "layer_norm_eps": 0.01}
    options |= {"max_position_embeddings": 48, "type_vocab_size": 3}
    return randomised(kind(transformers.BertConfig(**COMMON | options | changes)))


def configure(folder, without=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    kept = {name: value for name, value in config.items() if name not in without}
    (folder / "config.json").write_text(json.dumps(kept))


def change_tensors(folder, change):
    tensors = change(safetensors.load_file(folder / "model.safetensors"))
    kept = {name: tensor.copy() for name, tensor in tensors.items() if tensor is not None}
    safetensors.save_file(kept, folder / "model.safetensors")


def reopened(folder, kind=transformers.AutoModelForCausalLM):
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def logits(model, tokens):
    return model(torch.as_tensor(tokens)[None].long(), use_cache=False).logits[0]
