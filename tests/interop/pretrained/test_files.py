"""Checkpoints as people have them, damaged ones, and options that we lack."""

import dataclasses
import json
import subprocess
import sys

import jax
import numpy as np
import pytest

import seqkit as sk
from tests.helpers import assert_close
from tests.interop.pretrained import models

safetensors = pytest.importorskip("safetensors.numpy")
load, save = sk.interop.load_pretrained, sk.interop.save_pretrained
NORM, ONES = "model.norm.weight", np.ones(16, np.float32)


@pytest.fixture
def folder(tmp_path):
    models.make("llama", tie_word_embeddings=True).save_pretrained(tmp_path / "source")
    return tmp_path / "source"


def configure(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def change_tensors(folder, change):
    tensors = change(safetensors.load_file(folder / "model.safetensors"))
    kept = {name: tensor.copy() for name, tensor in tensors.items() if tensor is not None}
    safetensors.save_file(kept, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "model_type='gpt2'.*only 'llama' or"),
        ({"model_type": "granitemoehybrid", "num_local_experts": 8}, "num_local_experts=8"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type='dynamic'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"hidden_act": "mish"}, "hidden_act='mish'"),
        ({"num_hidden_layers": None}, "has no num_hidden_layers"),
        ({"num_hidden_layers": 3}, r"lacks model\.layers\.2\."),
        ({"num_hidden_layers": 1}, r"holds model\.layers\.1\..*no place"),
        ({"num_attention_heads": 3}, "do not fit its configuration"),
        ({"tie_word_embeddings": False}, "lacks lm_head.weight"),
    ],
)
def test_an_option_that_we_lack_is_refused_by_name(folder, changes, message):
    configure(folder, **changes)
    with pytest.raises(ValueError, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({NORM: None}, "lacks model.norm.weight"),
        ({NORM: ONES.astype(np.int8)}, "model.norm.weight is quantised"),
        ({NORM: ONES[:5]}, "do not fit its configuration"),
        ({"model.lora_A.weight": ONES}, "holds model.lora_A.weight"),
    ],
)
def test_every_tensor_is_accounted_for(folder, changes, message):
    change_tensors(folder, lambda tensors: tensors | changes)
    with pytest.raises(ValueError, match=message):
        load(folder)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_file_that_is_cut_or_missing_is_named(folder, name):
    whole = (folder / name).read_bytes()
    for size in (0, 20, len(whole) - 5):
        (folder / name).write_bytes(whole[:size])
        with pytest.raises(ValueError, match=f"{name} is damaged or cut short"):
            load(folder)
    (folder / name).unlink()
    with pytest.raises(FileNotFoundError, match=f"has no {name}"):
        load(folder)


def test_a_folder_that_is_not_there(tmp_path):
    with pytest.raises(FileNotFoundError, match="is not a folder"):
        load(tmp_path / "typo")


def test_an_older_configuration_and_a_tied_head_that_is_stored_too(folder):
    want, rope = load(folder), dict(models.LLAMA3)
    configure(folder, rope_parameters=None, rope_theta=rope.pop("rope_theta"), rope_scaling=rope)
    change_tensors(folder, lambda old: old | {"lm_head.weight": old["model.embed_tokens.weight"]})
    assert jax.tree.structure(load(folder)) == jax.tree.structure(want)
    change_tensors(folder, lambda old: old | {"lm_head.weight": 2 * old["lm_head.weight"]})
    assert_close(load(folder).head.weights, 2 * want.embedding, 0)


def test_saving_takes_the_tokenizer_along_and_replaces_nothing(folder, tmp_path):
    (folder / "tokenizer.json").write_text("{}")
    (folder / "pytorch_model.bin").write_text("stale")
    save(model := load(folder), tmp_path / "new", like=folder)
    names = ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json"]
    assert sorted(path.name for path in (tmp_path / "new").iterdir()) == names
    with pytest.raises(FileExistsError, match="not an empty folder"):
        save(model, folder, like=folder)


def test_a_save_that_fails_leaves_nothing(folder, tmp_path, monkeypatch):
    def full(tensors, path, metadata):
        path.write_text("half")
        raise OSError("No space left on device")

    model = load(folder)
    for other, message in [
        (dataclasses.replace(model, body=sk.Sequential(model.body.layers[:1])), "options differ"),
        (dataclasses.replace(model, embedding=model.embedding[1:]), "does not fit"),
    ]:
        with pytest.raises(ValueError, match=message):
            save(other, tmp_path / "new", like=folder)
    monkeypatch.setattr(safetensors, "save_file", full)
    with pytest.raises(OSError, match="No space"):
        save(model, tmp_path / "new", like=folder)
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.exhaustive
def test_it_needs_neither_pytorch_nor_transformers(folder, tmp_path):
    script = f"""
import sys
sys.modules["torch"] = sys.modules["transformers"] = None
import seqkit as sk
model = sk.interop.load_pretrained({str(folder)!r}, dtype="bfloat16")
sk.interop.save_pretrained(model, {str(tmp_path / "new")!r}, like={str(folder)!r})
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert load(tmp_path / "new").embedding.dtype == "bfloat16"


@pytest.mark.exhaustive
@pytest.mark.usefixtures("with_optax")
def test_a_short_run_of_the_example(folder, tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    from examples import finetune

    words = {word: i for i, word in enumerate(["?", "See", "Skip", "it", "."])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    with jax.numpy_rank_promotion("allow"):
        before, after = finetune.main(str(folder), tmp_path / "new", steps=16, rate=0.02)
    assert after < before / 2
