import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from tests import reference
from tests.helpers import assert_close, temp_bytes
from tests.layers.models import KEY, WIDTH, attention, batch


@pytest.mark.parametrize(
    "options",
    [
        {
            "heads": 4,
            "key_heads": 2,
            "head_size": 6,
            "rope_size": 4,
            "qk_norm": True,
            "gated": True,
        },
        {"window": 40, "rope": None, "bias": True, "scale": 0.3},
    ],
    ids=["grouped", "window"],
)
def test_it_computes_its_equations_over_several_blocks_with_episodes(options):
    layer, x = attention(**options), batch([300, 0], rows=1)
    reset = np.isin(np.arange(300), (5, 6, 200))
    _, y = jax.jit(lambda x: layer(x, reset=reset[None]))(x)
    assert_close(y.values[0], jax.jit(reference.attention)(layer, x.values[0], reset))


def test_frequencies_may_be_given():
    x, base = batch(), attention(head_size=6, rope=100.0, rope_size=4)
    assert_close(attention(head_size=6, rope=[1, 0.1])(x)[1], base(x)[1])


def test_cached_keys_are_rotated_as_in_float64_at_any_position():
    layer, x = attention(head_size=16, window=1), np.linspace(-1, 1, WIDTH, dtype=np.float32)
    positions = np.array([0, 1, 1000, 10**6, 2 * 10**7 + 1, 1234567891, 2**31 - 2], np.int32)
    cache = layer.zero_state(len(positions))._replace(length=positions)
    keys = jax.jit(jax.vmap(layer.step, (0, None)))(cache, x)[0].keys[:, :, 0]

    first, second = np.split((x @ np.float64(layer.key_kernel)).reshape(2, 16), 2, axis=1)
    angles = positions[:, None, None] * 10000.0 ** (-np.arange(8) / 8)
    want = (first + 1j * second) * np.exp(1j * angles)
    assert_close(keys, np.concatenate([want.real, want.imag], axis=2), 2e-6)


@pytest.mark.usefixtures("either_path")
def test_a_long_stream_through_a_window_gives_the_same_at_any_position():
    layer, x = attention(head_size=8, window=4), batch([12])
    want = jax.jit(reference.attention)(layer, x.values[0])
    run, step = jax.jit(lambda cache: layer(x, initial_state=cache)), jax.jit(layer.step)
    for start in (10**6, 2 * 10**7, 2**31 - 14):
        cache, y = run(layer.zero_state(1)._replace(length=jnp.array([start])))
        assert_close(y.values[0, 3:], want[3:])  # The first three steps see the cache's zeros.

    # The last position that the cache can count, and the one after it.
    cache, y = step(jax.tree.map(lambda a: a[0], cache), x.values[0, 0])
    assert_close(y, jax.jit(reference.attention)(layer, x.values[0, np.r_[:12, 0]])[-1])
    assert np.isnan(step(cache, x.values[0, 0])[1]).all()
    with pytest.raises(ValueError, match=r"largest int32.*zero_state"):
        layer.step(cache, x.values[0, 0])


def test_a_nan_reaches_no_earlier_step_no_other_episode_and_nothing_past_the_window():
    x = batch([9])
    x = x.with_values(x.values.at[0, 3].set(jnp.nan))
    for layer, flags, reached in [
        (attention(window=3), {}, [3, 4, 5]),
        (attention(), {"done": x.positions == 4}, [3, 4]),
    ]:
        assert np.flatnonzero(np.isnan(layer(x, **flags)[1].values[0, :, 0])).tolist() == reached


def test_training_keeps_no_cache_and_a_window_needs_only_its_own_capacity():
    assert attention()(batch())[0].keys.shape == (3, 2, 0, 2)
    capacities = [attention(window=5).zero_state(max_length=n).keys.shape[1] for n in (None, 3, 99)]
    assert capacities == [5, 3, 5]


@pytest.mark.variants(1)
@pytest.mark.parametrize("window", [None, 9])
def test_a_full_kv_cache_is_an_error_or_nan(window):
    layer, x = attention(window=window), batch()
    with pytest.raises(ValueError, match=r"capacity of 0.*max_length"):
        layer(x, initial_state=layer(x)[0])
    small = layer.zero_state(3, max_length=5)
    with pytest.raises(ValueError, match=r"capacity of 5 steps.*step 7.*max_length"):
        layer(x, initial_state=small)
    cache, y = jax.jit(lambda x: layer(x, initial_state=small))(x)
    assert [np.isnan(s[:, 0]).tolist() for s in sk.unpack(y)] == [[0] * 5 + [1] * 2, [], [0] * 3]
    with pytest.raises(ValueError, match="max_length"):
        layer.step(jax.tree.map(lambda a: a[0], cache), jnp.ones(WIDTH))
    _, y = jax.vmap(layer.step)(cache, jnp.ones((3, WIDTH)))
    assert np.isnan(y[:, 0]).tolist() == [True, False, False]


@pytest.mark.exhaustive
def test_memory_follows_the_slots_and_the_cache_and_not_segments_by_time():
    def needed(count):
        layer = attention(window=4)
        x = jax.eval_shape(lambda: batch([8] * count, rows=1))
        return temp_bytes(lambda x: layer(x, initial_state=layer.zero_state(count)), x)

    assert needed(1000) < 12 * needed(100)


def test_bad_input_is_named():
    layer, x = attention(), batch()
    for call, message in [
        (lambda: sk.Attention.init(KEY, 8, heads=3), "heads=3 does not divide"),
        (lambda: sk.Attention.init(KEY, 8, heads=4, key_heads=3), "key_heads=3 does not"),
        (lambda: sk.Attention.init(KEY, 6, heads=2), "3 of a head's 3 dimensions.*rope=None"),
        (lambda: sk.Attention.init(KEY, 8, heads=2, window=0), "window is 0"),
        (lambda: sk.Attention.init(KEY, 8, heads=2, rope=0), "rope is 0"),
        (lambda: layer(x, initial_state=0.0), "sk.KVCache"),
        (lambda: layer(x, initial_state=layer.zero_state(2, max_length=9)), "keys has shape"),
        (lambda: layer(sk.pack([np.ones((2, 5))])), "width"),
        (lambda: sk.attend(x, x, causal=True, offset=[0, -1, 0]), r"offset\[1\] is -1"),
        (lambda: sk.attend(x, x, causal=True, offset=[0, 1]), r"offset has shape"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


def test_attend_with_an_offset_gives_the_end_of_the_whole_and_a_bad_one_nan():
    x, offset = batch(), jnp.array([4, 0, 1])
    late = jax.jit(lambda o: sk.attend(sk.slice(x, offset), x, causal=True, window=3, offset=o))
    assert_close(late(offset), sk.slice(sk.attend(x, x, causal=True, window=3), offset))
    assert [np.isnan(s).any() for s in sk.unpack(late(offset - 2))] == [False, False, True]
