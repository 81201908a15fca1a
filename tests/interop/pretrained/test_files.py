"""Checkpoints as people have them, damaged ones, and unsupported options."""

import dataclasses
import json
import signal
import subprocess
import sys
import tracemalloc

import jax
import numpy as np
import optax
import pytest

import seqkit as sk
from seqkit._base import folders
from tests.helpers import assert_close
from tests.interop.pretrained import models
from tests.interop.pretrained.models import change_tensors, configure

load, save = sk.interop.load_pretrained, sk.interop.save_pretrained
NORM, ONES = "model.norm.weight", np.ones(16, np.float32)


@pytest.fixture
def folder(tmp_path):
    models.make("llama", tie_word_embeddings=True).save_pretrained(tmp_path / "source")
    return tmp_path / "source"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "t5"}, "model_type='t5'.*only 'llama' or"),
        ({"model_type": "bert"}, "is an encoder. Use load_encoder"),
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
        ({"is_causal": False}, "is_causal=False"),
        ({"is_causal": None}, "is_causal=None"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 1.0}}}, "per_layer_config"),
        ({"transformers_weights": "adapter_model.bin"}, "only safetensors"),
        ({"transformers_weights": "../other.safetensors"}, "not inside its folder"),
        ({"num_attention_heads": 2}, r"q_proj.weight has shape \(32, 16\).*\(16, 16\)"),
        ({"num_hidden_layers": 1e9}, "must be a positive integer"),
        ({"rms_norm_eps": -1}, "must be a positive number"),
        ({"rope_parameters": ["yarn"]}, "wrong type"),
    ],
)
def test_an_unsupported_or_wrong_option_is_refused_by_name(folder, changes, message):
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


ATTENTION = "num_attention_heads num_key_value_heads "
SIZES = {
    "llama": ATTENTION + "head_dim intermediate_size",
    "mamba": "intermediate_size state_size conv_kernel time_step_rank",
    "mamba2": "expand state_size conv_kernel num_heads head_dim n_groups",
    "qwen3_5": ATTENTION + "head_dim intermediate_size linear_num_key_heads linear_key_head_dim "
    "linear_num_value_heads linear_value_head_dim linear_conv_kernel_dim",
    "granite": ATTENTION + "shared_intermediate_size mamba_n_heads mamba_d_head "
    "mamba_n_groups mamba_d_state mamba_d_conv mamba_expand",
    "lfm2": ATTENTION + "intermediate_size conv_L_cache",
    "gemma3": ATTENTION + "head_dim intermediate_size",
    "gpt2": "n_embd n_layer n_inner n_positions",
}


@pytest.mark.parametrize("family", SIZES)
def test_every_wrong_or_absurd_size_is_refused_before_anything_large_is_built(family, tmp_path):
    models.make(family).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    tracemalloc.start()
    try:
        common = [] if family == "gpt2" else ["hidden_size", "num_hidden_layers"]
        for name in ["vocab_size", *common, *SIZES[family].split()]:
            for value in (2 * config[name], 0, -1, 10**9, 10**12, 10**400, "many"):
                configure(tmp_path, **config | {name: value})
                with pytest.raises(ValueError, match=r"config\.json"):
                    load(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()


@pytest.mark.usefixtures("with_optax")
def test_the_default_dtype_trains_and_auto_keeps_the_stored_one(tmp_path):
    models.make("llama", num_hidden_layers=1).bfloat16().save_pretrained(tmp_path)

    def moved(model):
        """The fraction of the embedding that one small step of Adam changes."""
        weights, optimizer = model.embedding, optax.adam(2e-5)
        updates, _ = optimizer.update(weights, optimizer.init(weights))
        return np.mean(np.asarray(optax.apply_updates(weights, updates) != weights))

    default, auto = load(tmp_path), load(tmp_path, dtype="auto")
    assert {leaf.dtype.name for leaf in jax.tree.leaves(default)} == {"float32"}
    assert {leaf.dtype.name for leaf in jax.tree.leaves(auto)} == {"bfloat16"}
    assert moved(default) == 1
    assert moved(auto) < 0.1


def test_a_dtype_that_is_too_narrow_is_refused(folder):
    for dtype in ("float8_e4m3fn", "float8_e5m2", "float4_e2m1fn", "int8"):
        with pytest.raises(TypeError, match=f"dtype is {dtype}.*16 bits or more"):
            load(folder, dtype=dtype)
    change_tensors(folder, lambda tensors: tensors | {NORM: 1e5 * ONES})
    with pytest.raises(ValueError, match=f"{NORM} has values too large for float16"):
        load(folder, dtype="float16")


@pytest.mark.parametrize(
    ("old", "new"), [("model.embed_tokens.", "lm_head."), ("model.", "")], ids=["head", "no prefix"]
)
def test_other_names_for_the_tensors(folder, tmp_path, old, new):
    want = load(folder)
    change_tensors(folder, lambda tensors: {n.replace(old, new): t for n, t in tensors.items()})
    assert_close(load(folder), want, 0)
    save(want, tmp_path / "new", like=folder)
    saved = models.transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "new")
    for module in (saved.lm_head, saved.model.embed_tokens):
        np.testing.assert_array_equal(module.weight.detach(), want.embedding)


def test_the_config_may_name_the_file_of_weights(folder, tmp_path):
    want = load(folder)
    (folder / "tuned.safetensors").write_bytes((folder / "model.safetensors").read_bytes())
    change_tensors(folder, lambda tensors: {name: 0 * t for name, t in tensors.items()})
    configure(folder, transformers_weights="tuned.safetensors")
    assert_close(load(folder), want, 0)
    save(want, tmp_path / "new", like=folder)
    assert_close(load(tmp_path / "new"), want, 0)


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


def test_end_tokens_come_from_the_generation_config_or_else_the_config(folder):
    path = folder / "generation_config.json"
    configure(folder, eos_token_id=0)
    for given, want in [([7, 3, 7], (7, 3)), (5, (5,)), (None, (0,)), ([], (0,))]:
        path.write_text(json.dumps({"eos_token_id": given}))
        assert sk.interop.load_end_tokens(folder) == want
    path.unlink()
    configure(folder, eos_token_id=None, text_config={"eos_token_id": [1, 2]})
    assert sk.interop.load_end_tokens(folder) == (1, 2)
    for given in (None, -1, "</s>", [1, 2.0]):
        configure(folder, eos_token_id=given, text_config=None)
        with pytest.raises(ValueError, match="from its tokenizer"):
            sk.interop.load_end_tokens(folder)


def test_a_folder_that_is_not_there(tmp_path):
    with pytest.raises(FileNotFoundError, match="is not a folder"):
        load(tmp_path / "typo")
    with pytest.raises(ValueError, match="is a local folder"):
        load(tmp_path, revision="v1")


def test_an_older_configuration_and_a_tied_head_that_is_stored_too(folder):
    want, rope = load(folder), dict(models.LLAMA3)
    configure(folder, rope_parameters=None, rope_theta=rope.pop("rope_theta"), rope_scaling=rope)
    change_tensors(folder, lambda old: old | {"lm_head.weight": old["model.embed_tokens.weight"]})
    assert jax.tree.structure(load(folder)) == jax.tree.structure(want)
    change_tensors(folder, lambda old: old | {"lm_head.weight": 2 * old["lm_head.weight"]})
    assert_close(load(folder).head.weights, 2 * want.embedding, 0)


def test_saving_copies_only_the_tokenizer_and_the_licence_and_replaces_nothing(folder, tmp_path):
    kept = ["tokenizer.json", "merges.txt", "LICENSE", "additional_chat_templates/tools.jinja"]
    private = ["hf_token.json", "wandb_config.json", "tokenizer_training.log", "LICENSE_KEY.txt"]
    private += ["pytorch_model.bin", "additional_chat_templates/notes.txt"]
    (folder / "additional_chat_templates").mkdir()
    for name in kept + private:
        (folder / name).write_text(name)
    save(model := load(folder), new := tmp_path / "new", like=folder)
    found = {path.relative_to(new).as_posix() for path in new.rglob("*") if path.is_file()}
    assert found == {*kept, "config.json", "generation_config.json", "model.safetensors"}
    assert [(new / name).read_text() for name in kept] == kept
    with pytest.raises(FileExistsError, match="not an empty folder"):
        save(model, folder, like=folder)


def test_a_save_that_fails_leaves_nothing(folder, tmp_path):
    model = load(folder)
    for other, message in [
        (dataclasses.replace(model, body=sk.Sequential(model.body.layers[:1])), "options differ"),
        (dataclasses.replace(model, embedding=model.embedding[1:]), "does not fit"),
    ]:
        with pytest.raises(ValueError, match=message):
            save(other, tmp_path / "new", like=folder)
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8000, limits[1]))
    try:
        with pytest.raises(OSError, match="could not be written"):
            save(model, tmp_path / "new", like=folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.exhaustive
def test_the_next_save_removes_the_draft_of_a_killed_one_but_not_of_a_running_one(folder, tmp_path):
    script = f"""
import os, signal, safetensors.numpy, seqkit as sk
safetensors.numpy.save_file = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
model = sk.interop.load_pretrained({str(folder)!r})
sk.interop.save_pretrained(model, {str(tmp_path / "killed")!r}, like={str(folder)!r})
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == -signal.SIGKILL
    (draft,), model = tmp_path.glob(".*"), load(folder)
    with folders.locked(draft, wait=False):
        save(model, tmp_path / "first", like=folder)
    assert draft.exists()
    save(model, tmp_path / "second", like=folder)
    assert {path.name for path in tmp_path.iterdir()} == {"source", "first", "second"}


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
    assert load(tmp_path / "new", dtype="auto").embedding.dtype == "bfloat16"
