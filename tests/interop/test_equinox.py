"""Equinox's cells under ``dynamic_rnn``."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from tests.helpers import assert_close, randomised

eqx = pytest.importorskip("equinox")

KEY = jax.random.key(0)
DATA = [np.random.default_rng(n).normal(size=(n, 3)).astype(np.float32) for n in (3, 0, 2)]
H, C = randomised((jnp.zeros((3, 2)), jnp.zeros((3, 2))))


@pytest.mark.parametrize(("kind", "initial"), [("GRUCell", H), ("LSTMCell", (H, C))])
def test_values_and_gradients_match_a_loop(kind, initial):
    def packed(cell):
        state, y = sk.dynamic_rnn(cell, sk.pack(DATA, rows=1), initial_state=initial)
        return jnp.square(y.values).sum(), state

    def loop(cell):
        total, finals = 0.0, []
        for i, steps in enumerate(DATA):
            state = jax.tree.map(lambda a, i=i: a[i], initial)
            for x in steps:
                state = cell(x, state)
                total += jnp.square(state[0] if kind == "LSTMCell" else state).sum()
            finals.append(state)
        return total, jax.tree.map(lambda *leaves: jnp.stack(leaves), *finals)

    cell = getattr(eqx.nn, kind)(3, 2, key=KEY)
    assert_close(*(jax.jit(jax.value_and_grad(f, has_aux=True))(cell) for f in (packed, loop)))


def test_a_state_that_does_not_suit_the_cell_is_named():
    cell, x = eqx.nn.LSTMCell(3, 2, key=KEY), sk.pack(DATA)
    with pytest.raises(TypeError, match=r"\(h, c\) for an LSTMCell"):
        sk.dynamic_rnn(cell, x, initial_state=H)
    with pytest.raises(ValueError, match=r"initial_state.*\[num_segments, hidden\]"):
        sk.dynamic_rnn(cell, x, initial_state=(0.0, 0.0))
