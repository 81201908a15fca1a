import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from tests.helpers import lists
from tests.layers.models import KEY, WIDTH, batch, slow

LAYER = sk.Embedding(jnp.arange(5.0)[:, None], jnp.array([[10.0], [20.0], [30.0]]))


def test_positions_restart_in_each_sequence_and_at_each_flag():
    tokens = sk.pack([[1, 2, 3, 4], [], [0, 1]], rows=1)
    reset = tokens.with_values(tokens.values == 3)
    state, y = LAYER(tokens, initial_state=np.array([1, 2, 0]), reset=reset)
    assert lists(y) == [[[21], [32], [13], [24]], [], [[10], [21]]]
    assert state.tolist() == [2, 2, 2]


def test_a_position_past_the_table_is_an_error_or_nan():
    tokens = sk.pack([[1, 1, 1, 1], [2]], rows=1)
    with pytest.raises(ValueError, match=r"reaches position 3.*0 to 2.*max_positions"):
        LAYER(tokens)
    np.testing.assert_array_equal(
        jax.jit(LAYER.__call__)(tokens)[1].values[0, :, 0], [11, 21, 31, np.nan, 12]
    )
    with pytest.raises(ValueError, match="reaches position 3"):
        LAYER.step(3, 1)
    assert np.isnan(
        jax.jit(jax.vmap(LAYER.step))(np.array([3, -1, 0]), np.array([1, 1, 5]))[1]
    ).all()


def test_an_id_outside_the_vocabulary_is_refused():
    with pytest.raises(ValueError, match="The vocabulary has 5 tokens"):
        LAYER(sk.pack([[5]]))


@pytest.mark.exhaustive
def test_they_keep_the_protocol():
    sk.check_layer(slow(sk.Positions.init, 32, WIDTH), batch([7]))
    for max_positions in (None, 32):
        layer = sk.Embedding.init(KEY, 9, WIDTH, max_positions=max_positions)
        sk.check_layer(layer, sk.pack([[1, 8, 3, 0, 5, 2, 2]]))


def test_a_language_model_given_the_layer_asks_for_its_matrix():
    with pytest.raises(TypeError, match=r"Pass its matrix, layer\.embedding"):
        sk.CausalLM(sk.Embedding(np.zeros((3, 2))), sk.Sequential([]))
