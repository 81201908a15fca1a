"""``attend`` on sequences of several blocks, on both paths."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from tests.helpers import assert_close, temp_bytes

pytestmark = pytest.mark.usefixtures("either_path")


def plain(q, k, v, scale, causal=False, window=None):
    k, v = (jnp.repeat(a, q.shape[1] // a.shape[1], axis=1) for a in (k, v))
    behind = np.arange(len(q))[:, None] - np.arange(len(k))[None]
    visible = ((behind >= 0) | (not causal)) & (abs(behind) < (window or np.inf))
    weights = jax.nn.softmax(scale * jnp.einsum("qhd,khd->hqk", q, k), where=visible[None])
    return jnp.einsum("hqk,khd->qhd", weights, v)


@pytest.mark.variants(2)
@pytest.mark.parametrize(
    ("options", "key_heads", "scale"),
    [
        ({}, 4, 0.5),
        ({"causal": True}, 2, 0.5),
        ({"causal": True, "window": 1}, 1, 0.5),
        ({"causal": True, "window": 33}, 2, -1.0),
        ({"window": 40}, 4, 0.0),
    ],
)
def test_values_and_gradients(options, key_heads, scale):
    rng = np.random.default_rng(0)
    qs = [rng.normal(size=(n, 4, 3)).astype(np.float32) for n in (200, 0, 33)]
    ks, vs = (
        [rng.normal(size=(n, key_heads, d)).astype(np.float32) for n in (129, 5, 190)]
        for d in (3, 2)
    )
    batches = sk.pack(qs, rows=1), sk.pack(ks), sk.pack(vs, rows=1)

    def ours(values, scale):
        y = sk.attend(*map(sk.Ragged.with_values, batches, values), scale=scale, **options)
        return jnp.sin(y.values).sum(), y

    def loop(data, scale):
        ys = [plain(*each, scale, **options) for each in zip(*data, strict=True)]
        return sum(jnp.sin(y).sum() for y in ys), ys

    (grads, d_scale), y = jax.jit(jax.grad(ours, (0, 1), has_aux=True))(
        [x.values for x in batches], scale
    )
    (d_data, d_want), want = jax.jit(jax.grad(loop, (0, 1), has_aux=True))((qs, ks, vs), scale)
    assert_close(sk.unpack(y), want)
    assert_close(
        [sk.unpack(x.with_values(d)) for x, d in zip(batches, grads, strict=True)], d_data, 1e-4
    )
    assert_close(d_scale, d_want, 1e-3)


def test_the_gradient_of_a_vmap_and_of_a_gradient():
    steps = jnp.asarray(np.random.default_rng(0).normal(size=(2, 9, 2, 3)), jnp.float32)

    def penalty_gradient(attend):
        def slope(steps):
            return jax.grad(lambda s: jnp.sin(jax.vmap(attend)(s)).sum())(steps)

        return jax.jit(jax.grad(lambda steps: jnp.square(slope(steps)).sum()))(steps)

    def ours(steps):
        x = sk.Ragged.from_padded(steps[None])
        return sk.attend(x, x, causal=True, scale=1.0).values[0]

    assert_close(
        penalty_gradient(ours), penalty_gradient(lambda s: plain(s, s, s, 1.0, True)), 1e-3
    )


@pytest.mark.core
def test_huge_scores_pick_the_best_key():
    x = sk.pack([np.float32([[1e9, 0], [0, 3e9], [-1e9, 1e8]])])
    assert_close(sk.attend(x, x, scale=0.37), x, 0)


@pytest.mark.parametrize("options", [{"causal": True}, {"causal": True, "window": 9}])
def test_a_step_that_is_not_seen_has_no_effect_whatever_it_holds(options):
    arrays = np.random.default_rng(0).normal(size=(3, 1, 70, 2, 4)).astype(np.float32)
    unseen = np.r_[:40, 40 + options.get("window", 70) : 70]

    def outputs(arrays):
        return sk.attend(*map(sk.Ragged.from_padded, arrays), **options).values[0]

    for which, junk in itertools.product((1, 2), (np.nan, np.inf, 3e38)):
        changed = arrays.copy()
        changed[which, 0, 40] = junk
        assert_close(outputs(changed)[unseen], outputs(arrays)[unseen], 0)
        assert junk == junk or np.isnan(outputs(changed)[40:49]).all()


def test_one_long_row_needs_little_memory():
    def loss(values, x):
        x = x.with_values(values)
        return jnp.sin(sk.attend(x, x, causal=True).values).sum()

    x = sk.Ragged.from_offsets(np.zeros((6144, 4, 32), np.float32), np.arange(0, 6145, 128))
    assert temp_bytes(jax.grad(loss), x.values, x) < 200 * 2**20


def test_bad_input_is_named():
    three, two = (sk.pack([np.ones((2, heads, 4))]) for heads in (3, 2))
    with pytest.raises(ValueError, match="key heads as divide"):
        sk.attend(three, two)
    with pytest.raises(ValueError, match="window is 0"):
        sk.attend(two, two, window=0)
