"""Each family against transformers: loading, running, training and saving."""

import dataclasses
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from tests.helpers import assert_close, assert_within
from tests.interop.pretrained import models
from tests.interop.pretrained.models import logits, reopened, torch, transformers

DOCUMENTS = [np.random.default_rng(n).integers(models.WORDS, size=n) for n in (37, 2, 20)]
PACKED = sk.pack(DOCUMENTS, rows=1)


def ours(model, tokens=PACKED):
    return sk.unpack(jax.jit(sk.CausalLM.__call__)(model, tokens)[1])


def theirs(model, documents=DOCUMENTS):
    return [logits(model, tokens).detach().numpy() for tokens in documents]


@pytest.mark.variants(1)
@pytest.mark.parametrize("name", models.CONFIGS)
def test_logits_gradients_generation_and_the_way_back(name, tmp_path):
    source, like = models.make(name), tmp_path / "source"
    source.save_pretrained(like, max_shard_size=4000)
    model = sk.interop.load_pretrained(like)
    assert_close(ours(model), theirs(source), 1e-4)

    # Our gradients reach transformers' layout as a step of 1, saved in place of the weights.
    for tokens in DOCUMENTS:
        scores = logits(source, tokens)[:-1]
        torch.nn.functional.cross_entropy(
            scores, torch.tensor(tokens[1:]), reduction="sum"
        ).backward()
    gradients = jax.jit(jax.grad(lambda model: model.loss(PACKED).sum()))(model)
    sk.interop.save_pretrained(jax.tree.map(np.add, model, gradients), tmp_path / "new", like=like)
    pairs = zip(reopened(tmp_path / "new").parameters(), source.parameters(), strict=True)
    for got, old in pairs:
        scale = max(1, old.grad.abs().max())  # A small entry is a difference of large terms.
        assert_close(((got - old) / scale).detach().numpy(), (old.grad / scale).numpy(), 1e-4)

    found = sk.unpack(sk.generate(model, PACKED, max_length=5).tokens)
    for prompt, new in zip(DOCUMENTS, found, strict=True):
        options = {"max_new_tokens": 5, "do_sample": False, "eos_token_id": -1, "pad_token_id": -1}
        given = torch.tensor(prompt[None])
        want = source.generate(given, attention_mask=torch.ones_like(given), **options)
        assert new.tolist() == want[0, len(prompt) :].tolist()


def test_yarn_scales_only_the_rotary_dimensions_of_qwen3_5(tmp_path):
    rope = models.YARN | {"partial_rotary_factor": 0.25}
    options = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "head_dim": 16}
    source = models.make("qwen3_5", **options, rope_parameters=rope)
    source.save_pretrained(like := tmp_path / "source")
    model = sk.interop.load_pretrained(like)
    assert_close(ours(model), theirs(source), 1e-4)
    sk.interop.save_pretrained(model, tmp_path / "new", like=like)
    assert_close(theirs(reopened(tmp_path / "new")), theirs(source), 1e-5)


@pytest.mark.parametrize("tied", [True, False])
def test_new_tokens_are_saved(tmp_path, tied):
    source = models.make("llama", tie_word_embeddings=tied)
    source.save_pretrained(like := tmp_path / "source")
    model = sk.interop.load_pretrained(like)

    def grown(matrix):
        return np.concatenate([matrix, 2 * matrix[:2]])

    model = dataclasses.replace(model, embedding=grown(model.embedding))
    if not tied:
        with pytest.raises(ValueError, match="the embedding and the head together"):
            sk.interop.save_pretrained(model, tmp_path / "new", like=like)
        model = dataclasses.replace(model, head=jax.tree.map(grown, model.head))
    sk.interop.save_pretrained(model, tmp_path / "new", like=like)
    saved = reopened(tmp_path / "new")
    assert saved.config.vocab_size == models.WORDS + 2
    for matrix in ("model.embed_tokens.weight", "lm_head.weight"):
        want = grown(source.state_dict()[matrix].numpy())
        np.testing.assert_array_equal(saved.state_dict()[matrix], want)


@pytest.mark.exhaustive
def test_granite_is_an_argument_of_a_serialised_export(tmp_path):
    source = models.make("granite")
    source.save_pretrained(tmp_path)
    model = sk.interop.load_pretrained(tmp_path)
    saved = jax.export.export(jax.jit(lambda model, x: model(x)[1]))(model, PACKED).serialize()
    assert_close(sk.unpack(jax.export.deserialize(saved).call(model, PACKED)), theirs(source), 1e-4)


@pytest.mark.exhaustive
def test_a_vision_part_is_named_left_out_and_saved_back(tmp_path):
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
    vision |= {"out_hidden_size": 16, "patch_size": 2, "num_position_embeddings": 4}
    text = models.COMMON | models.QWEN | {"tie_word_embeddings": True}
    config = transformers.Qwen3_5Config(
        text_config=text, vision_config=vision, tie_word_embeddings=True
    )
    kind = transformers.Qwen3_5ForConditionalGeneration
    source = models.randomised(kind(config))
    source.save_pretrained(tmp_path / "source")
    with pytest.warns(UserWarning, match=r"model\.visual\..* more, which are ignored"):
        model = sk.interop.load_pretrained(tmp_path / "source")
    assert_close(ours(model), theirs(source), 1e-4)
    sk.interop.save_pretrained(model, tmp_path / "new", like=tmp_path / "source")
    states = (each.state_dict() for each in (reopened(tmp_path / "new", kind), source))
    assert_close(*({name: a.numpy() for name, a in state.items()} for state in states), 1e-6)


@pytest.mark.exhaustive
def test_scan_and_remat_change_nothing_and_a_bfloat16_file_goes_back_bit_for_bit(tmp_path):
    source = models.make("granite", num_hidden_layers=4, layer_types=["mamba", "attention"] * 2)
    source.bfloat16().save_pretrained(like := tmp_path / "source")
    half = sk.interop.load_pretrained(like, dtype="auto", scan=True)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(half)} == {"bfloat16"}
    sk.interop.save_pretrained(half, tmp_path / "half", like=like)
    assert all(map(torch.equal, reopened(tmp_path / "half").parameters(), source.parameters()))

    model = sk.interop.load_pretrained(like, scan=True, remat=True)
    assert_close(ours(model), theirs(source.float()), 1e-4)
    assert_within(ours(half), ours(model), 2**-5)
    sk.interop.save_pretrained(model, tmp_path / "full", like=like)
    assert reopened(tmp_path / "full").dtype == torch.float32
    sk.save(tmp_path / "ours", model)
    assert_close(sk.restore(tmp_path / "ours", jax.tree.map(jnp.zeros_like, model)), model, 0)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", list(models.CONFIGS)[:11])
def test_each_mixer_converts_by_itself(name, tmp_path):
    (source := models.make(name)).save_pretrained(tmp_path)
    body = sk.interop.load_pretrained(tmp_path).body
    groups = next(layer for layer in body.layers if isinstance(layer, sk.Sequential))
    layers = [residual.layers[1] for group in groups.layers for residual in group.layers]
    names = "self_attn", "mixer", "linear_attn", "mamba", "conv", "attn"
    blocks = source.base_model.h if name == "gpt2" else source.base_model.layers
    mixers = [m for block in blocks for n in names if (m := getattr(block, n, None))]
    want = [layer for layer in layers if not isinstance(layer, sk.MLP)]
    got = list(map(sk.interop.from_transformers, mixers))
    assert jax.tree.structure(got) == jax.tree.structure(want)
    assert_close(got, want, 0)


@pytest.mark.exhaustive
@pytest.mark.skipif(not os.getenv("SEQKIT_DOWNLOADS"), reason="SEQKIT_DOWNLOADS=1 fetches 270 MB")
def test_the_published_weights_of_smollm2(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    texts = "The capital of France is Paris, and that of Italy is", "1, 2, 3, 4,"
    documents = transformers.AutoTokenizer.from_pretrained(name)(texts).input_ids
    source = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = sk.interop.load_pretrained(name, scan=True)
    assert_close(ours(model, sk.pack(documents, rows=1)), theirs(source, documents), 1e-4)
    sk.interop.save_pretrained(model, tmp_path, like=name)
    assert all(map(torch.equal, reopened(tmp_path).parameters(), source.parameters()))
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)(texts).input_ids == documents


@pytest.mark.release
def test_the_published_weights_of_gpt2(tmp_path):
    name = "openai-community/gpt2"
    texts = "The capital of France is Paris, and that of Italy is", "1, 2, 3, 4,"
    documents = transformers.AutoTokenizer.from_pretrained(name)(texts).input_ids
    source = transformers.AutoModelForCausalLM.from_pretrained(name)
    model = sk.interop.load_pretrained(name, scan=True)
    assert_close(ours(model, sk.pack(documents, rows=1)), theirs(source, documents), 1e-4)
    found = sk.generate(model, documents[:1], max_length=8, end=sk.interop.load_end_tokens(name))
    want = source.generate(torch.tensor(documents[:1]), max_new_tokens=8, do_sample=False)
    assert sk.unpack(found.tokens)[0].tolist() == want[0, len(documents[0]) :].tolist()
    sk.interop.save_pretrained(model, tmp_path, like=name)
    assert all(map(torch.equal, reopened(tmp_path).parameters(), source.parameters()))
