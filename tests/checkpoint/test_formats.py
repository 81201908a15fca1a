"""What earlier releases saved still opens, whole."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from seqkit.checkpoint.manifests import FORMAT_VERSION
from tests.helpers import assert_close, flax_nnx

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def folder(request):
    return FIXTURES / f"format_{request.param}"


def expected(folder, name):
    return json.loads((folder / "expected.json").read_text())[name]


def test_cells(folder):
    key = jax.random.key(0)
    like = {
        "lstm": sk.LSTM.init(key, 3, 2, peepholes=True, layer_norm=True),
        "gru": sk.GRU.init(key, 3, 2, update="replace", dtype=jnp.bfloat16),
    }
    saved = sk.Checkpoint(folder / "cells")
    got = saved.restore({**like, "key": key, "step": 0})
    assert (got.pop("key"), got.pop("step")) == (jax.random.key(7), 12)
    assert_close(got, jax.tree.map(lambda a: np.arange(a.size).reshape(a.shape) / 8, like), 0)
    assert saved.metadata == {"words": ["a", "é"]}


def test_a_classifier(folder):
    want = expected(folder, "sentiment")
    got = sk.recipes.load(folder / "sentiment").predict(row["text"] for row in want)
    assert [row.label for row in got] == [row["label"] for row in want]
    assert_close([row.probabilities for row in got], [row["probabilities"] for row in want])


def test_a_tagger(folder):
    want = expected(folder, "tag")
    got = sk.recipes.load(folder / "tag").predict(row["words"] for row in want)
    assert [row._asdict() for row in got] == want


def test_a_language_models_vocabulary(folder):
    assert sk.recipes.load(folder / "lm").vocabulary.tokens == expected(folder, "lm")["vocabulary"]


def test_the_residual_stack_of_version_1_opens_as_public_layers():
    model = sk.recipes.load(FIXTURES / "format_1" / "lm_mamba2")
    assert type(model.params["rnn"]) is sk.Sequential
    _, y = model.params["rnn"](sk.lookup(model.params["embedding"], sk.pack([[2, 3, 4]])))
    assert_close(y.values[0], np.array(expected(FIXTURES / "format_1", "lm_mamba2")["outputs"]))


def test_an_nnx_state_with_dotted_paths_restores_into_nested_ones():
    nnx, stack = flax_nnx(), sk.StackedRNN.init(jax.random.key(0), 3, 2, num_layers=2)
    module = sk.interop.to_nnx(stack)
    nnx.update(module, sk.restore(FIXTURES / "format_2" / "nnx", nnx.state(module)))
    assert_close(module.layer, jax.tree.map(lambda a: np.arange(a.size).reshape(a.shape), stack), 0)


def test_a_hybrid_language_model():
    params = sk.recipes.load(FIXTURES / "format_2" / "lm").params
    _, y = params["rnn"](sk.lookup(params["embedding"], sk.pack([[2, 3, 4]])))
    assert_close(y.values[0], np.array(expected(FIXTURES / "format_2", "lm")["outputs"]))
