"""Against real Keras, on its NumPy back end, so that JAX has no part in the reference."""

import jax
import numpy as np
import pytest

import seqkit as sk
from tests.helpers import assert_close

keras = pytest.importorskip("keras")
layers = keras.layers

X = np.random.default_rng(0).normal(size=(2, 4, 3)).astype(np.float32)
ALL = {"return_sequences": True, "recurrent_initializer": "zeros"}
HARD = {"hard_sigmoid": jax.nn.hard_sigmoid}

MODELS = {
    "lstm": lambda: layers.LSTM(2, **ALL),
    "lstm_no_bias": lambda: layers.LSTM(2, use_bias=False, **ALL),
    "lstm_activations": lambda: layers.LSTM(2, "relu", "hard_sigmoid", **ALL),
    "gru": lambda: layers.GRU(2, **ALL),
    "gru_no_bias": lambda: layers.GRU(2, use_bias=False, **ALL),
    "gru_reset_first": lambda: layers.GRU(2, "linear", reset_after=False, **ALL),
    "gru_reset_first_no_bias": lambda: layers.GRU(2, reset_after=False, use_bias=False, **ALL),
    "stacked_cells": lambda: layers.RNN(
        [layers.LSTMCell(2), layers.GRUCell(4)], return_sequences=True
    ),
    "bidirectional": lambda: keras.Sequential(
        [layers.Bidirectional(layers.GRU(2, **ALL)), layers.Bidirectional(layers.LSTM(2, **ALL))]
    ),
}


def built(layer):
    layer.build(X.shape)
    rng = np.random.default_rng(1)
    layer.set_weights([rng.normal(0, 0.7, weight.shape) for weight in layer.get_weights()])
    return layer


@pytest.mark.variants(2)
@pytest.mark.parametrize("name", MODELS)
def test_outputs_agree(name):
    layer = built(MODELS[name]())
    rnn = sk.interop.from_keras(layer, activations=HARD)
    assert_close(jax.jit(lambda x: rnn(sk.Ragged.from_padded(x))[1].values)(X), layer(X))


def test_the_remedy_for_go_backwards_works():
    layer = built(layers.GRU(2, go_backwards=True, **ALL))
    with pytest.raises(ValueError, match=r"go_backwards.*\.cell.*sk\.reverse"):
        sk.interop.from_keras(layer)
    _, y = sk.interop.from_keras(layer.cell)(sk.reverse(sk.Ragged.from_padded(X)))
    assert_close(y.values, layer(X))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: layers.LSTM(2), "no weights yet"),
        (lambda: built(layers.SimpleRNN(2)), "SimpleRNNCell"),
        (lambda: [built(layers.GRU(2)), layers.Dense(1)], "Dense"),
        (lambda: keras.Sequential([layers.GRU(2, name="a"), layers.Dense(1)]), r"in \['a'\]"),
        (lambda: built(layers.GRU(2, activation="gelu")), "activations={'gelu'"),
        (lambda: built(layers.Bidirectional(layers.GRU(2), "sum")), "merge_mode='sum'"),
        (lambda: [layers.Bidirectional(layers.GRU(2)), layers.GRU(2)], "mixes Bidirectional"),
    ],
)
def test_what_cannot_be_represented_is_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sk.interop.from_keras(make())
