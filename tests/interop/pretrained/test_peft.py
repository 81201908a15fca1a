"""LoRA adapters to and from PEFT's format, against peft itself."""

import jax
import numpy as np
import pytest

import seqkit as sk
from tests.helpers import assert_close, randomised
from tests.interop.pretrained import models
from tests.interop.pretrained.models import torch

peft = pytest.importorskip("peft")

KEY, TOKENS = jax.random.key(0), np.random.default_rng(0).integers(models.WORDS, size=9)


def ours(model, adapters):
    run = jax.jit(lambda adapters: sk.with_lora(model, adapters)(sk.pack([TOKENS]))[1].values[0])
    return run(adapters)


def theirs(model):
    return models.logits(model.eval(), TOKENS).detach().numpy()


def is_projection(path, weight):
    return not path.endswith(("embedding", "table"))


def saved(name, folder):
    models.make(name).save_pretrained(folder)
    return sk.interop.load_pretrained(folder)


def trained_in_peft(name, folder, **options):
    model = peft.get_peft_model(models.make(name), peft.LoraConfig(r=3, lora_alpha=5, **options))
    for weight in model.parameters():
        if weight.requires_grad:
            torch.nn.init.normal_(weight, 0, 0.2)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model


# Qwen3.5 and Granite have matrices that join several modules, and modules that hold two matrices.
@pytest.mark.variants(2)
@pytest.mark.parametrize("name", ["llama", "qwen3_5", "granite", "lfm2", "gpt2", "gemma3"])
def test_peft_loads_our_adapters_and_so_do_we(name, tmp_path):
    model = saved(name, like := tmp_path / "base")
    adapters = sk.init_lora(model, KEY, rank=2, alpha=3, where=is_projection)
    adapters = randomised(adapters, scale=0.2)
    sk.interop.save_adapter(adapters, tmp_path / "new", like=like)
    loaded = peft.PeftModel.from_pretrained(models.make(name), tmp_path / "new")
    assert_close(ours(model, adapters), theirs(loaded), 1e-4)
    assert_close(sk.interop.load_adapter(tmp_path / "new", like=like), adapters, 0)


@pytest.mark.variants(1)
@pytest.mark.parametrize("name", ["qwen3_5", "llama", "gpt2"])
def test_we_load_an_adapter_with_several_ranks_and_scales(name, tmp_path):
    model = saved(name, like := tmp_path / "base")
    patterns = {
        "rank_pattern": {"(v_proj|c_attn)": 1},
        "alpha_pattern": {"(in_proj_z|0.self_attn.k_proj)": 2, "0.mlp.(up_proj|c_fc)": 9},
    }
    source = trained_in_peft(
        name, tmp_path / "new", target_modules="all-linear", use_rslora=True, **patterns
    )
    adapters = sk.interop.load_adapter(tmp_path / "new", like=like)
    assert_close(ours(model, adapters), theirs(source), 1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "use_dora=True"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"target_modules": ["embed_tokens"]}, "not a LoRA factor"),
    ],
)
def test_what_is_not_plain_lora_is_refused(options, message, tmp_path):
    trained_in_peft("llama", tmp_path, **options)
    with pytest.raises(ValueError, match=message):
        sk.interop.load_adapter(tmp_path, like=tmp_path)


def test_a_model_is_saved_only_once_it_is_merged(tmp_path):
    model = saved("llama", like := tmp_path / "base")
    adapters = randomised(sk.init_lora(model, KEY, rank=2), scale=0.2)
    for other in (sk.with_lora(model, adapters), jax.eval_shape(sk.quantize, model)):
        with pytest.raises(TypeError, match="merge_weights"):
            sk.interop.save_pretrained(other, tmp_path / "new", like=like)
    merged = sk.merge_weights(sk.with_lora(model, adapters))
    sk.interop.save_pretrained(merged, tmp_path / "new", like=like)
    again = sk.interop.load_pretrained(tmp_path / "new", compute_dtype="bfloat16")
    assert again.compute_dtype == "bfloat16"
    assert_close(again, merged, 0)


def test_adapters_for_another_model_are_refused(tmp_path):
    model = saved("llama", like := tmp_path / "base")
    sk.interop.save_adapter(sk.init_lora(model, KEY, rank=2), tmp_path / "new", like=like)
    models.make("llama", intermediate_size=8).save_pretrained(other := tmp_path / "other")
    with pytest.raises(ValueError, match="base model as like"):
        sk.interop.load_adapter(tmp_path / "new", like=other)
    embedding = sk.init_lora(model, KEY, rank=2, where=lambda path, _: "embedding" in path)
    with pytest.raises(ValueError, match="not a projection"):
        sk.interop.save_adapter(embedding, tmp_path / "never", like=like)
