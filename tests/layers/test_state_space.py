import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from tests.helpers import assert_close, assert_within, lists, randomised

KEY = jax.random.key(0)
LAYERS = {
    "mamba2": sk.Mamba2.init(KEY, 4, state_size=3, head_size=2, groups=2),
    "deltanet": sk.GatedDeltaNet.init(KEY, 4, heads=4, key_heads=2, key_size=3, max_beta=2),
}


@pytest.fixture(params=LAYERS)
def layer(request):
    return randomised(LAYERS[request.param])


@pytest.mark.variants(1)
def test_whole_in_pieces_and_step_by_step_agree(layer):
    rng = np.random.default_rng(0)
    x = sk.pack([rng.normal(size=(n, 4)) for n in (70, 0, 2, 9)], rows=1)
    state, y = layer(x)
    assert_close(sk.dynamic_rnn(layer.step, x, initial_state=layer.zero_state(4)), (state, y), 1e-4)
    carried, pieces = None, []
    for start, length in ((0, 1), (1, 2), (3, 0), (3, 99)):  # The window is 4.
        start = jnp.minimum(start, x.lengths)
        carried, piece = layer(
            sk.slice(x, start, jnp.minimum(length, x.lengths - start)), initial_state=carried
        )
        pieces.append(piece)
    assert_close((carried, sk.unpack(sk.concatenate(pieces))), (state, sk.unpack(y)), 1e-4)


@pytest.mark.variants(1)
def test_decoding_agrees_with_the_whole_layer(layer):
    table = randomised(jnp.zeros((4, 4)), 1, scale=2)
    problem = (
        lambda state, token: layer.step(state, table[token]),
        layer.zero_state(2),
        jnp.arange(2),
    )
    found = sk.greedy_decode(*problem, max_length=6)
    assert lists(sk.beam_search(*problem, beam_size=1, max_length=6).tokens) == lists(found.tokens)
    fed = sk.pack([[i, *tokens[:-1]] for i, tokens in enumerate(lists(found.tokens))])
    assert lists(layer(sk.lookup(table, fed))[1].map(jnp.argmax)) == lists(found.tokens)


@pytest.mark.variants(1)
@pytest.mark.parametrize("name", LAYERS)
def test_silence_has_sane_gradients(name):
    speech = np.random.default_rng(0).normal(size=(5, 4))

    def largest(frames):
        x = sk.pack([np.concatenate([np.zeros((frames, 4)), speech])], time=20)
        grads = jax.grad(lambda layer: layer(x)[1].values.sum())(LAYERS[name])
        return max(abs(leaf).max() for leaf in jax.tree.leaves(grads))

    assert largest(10) < 10 * largest(0)


@pytest.mark.variants(2)
@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("make", [sk.Mamba2.init, sk.GatedDeltaNet.init])
def test_large_inputs_in_float16(make):
    layer, x = make(KEY, 64), np.random.default_rng(0).normal(0, 30, (2, 100, 64))
    got, want = (
        layer(sk.Ragged.from_padded(x.astype(np.float16).astype(dtype)))[1].values
        for dtype in (np.float16, np.float32)
    )
    assert got.dtype == np.float16
    assert_within(got, want, 0.1)


def test_it_prints_its_shapes_and_saves(layer, tmp_path):
    assert "conv_kernel=float32[4, " in repr(layer)
    sk.save(tmp_path, (layer, layer.zero_state(1)))
    assert_close(sk.restore(tmp_path, randomised((layer, layer.zero_state(1)), 3))[0], layer, 0)


def test_bad_input_is_named(layer):
    x = sk.pack([np.ones((2, 4))])
    for call, message in [
        (lambda: layer(sk.pack([np.ones((2, 5))])), r"\(1, 2, 5\).*width"),
        (lambda: layer(sk.pack([[1]])), "sk.lookup"),
        (lambda: layer(x, initial_state=layer.zero_state()), "initial_state.recent has shape"),
        (lambda: layer(x, initial_state=jnp.zeros(3)), "Pass sk.MatrixState"),
        (lambda: layer.step(layer.zero_state(), x.values[0]), "vmap"),
        (lambda: dataclasses.replace(layer, step_bias=jnp.ones(1))(x), "step_bias has shape"),
        (lambda: sk.Mamba2.init(KEY, 4, head_size=3), "head_size=3 does not divide"),
        (lambda: sk.GatedDeltaNet.init(KEY, 4, heads=3, key_heads=2), "key_heads=2 does not"),
        (lambda: sk.GatedDeltaNet.init(KEY, 4, max_beta=3), "max_beta is 3"),
        (lambda: sk.causal_conv(x, jnp.ones((2, 3))), r"\[window, channels\]"),
        (lambda: sk.causal_conv(x, jnp.ones((2, 4)), initial_state=x.values), "window - 1"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
