"""Half precision scores in float32, and long sums stay accurate."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from tests.helpers import assert_close, lay_out, layout_ids


def test_float16_scores_do_not_overflow():
    x = sk.pack([np.full((3, 64), 32, np.float16)])
    assert (sk.attend(x, x).values == 32).all()
    inputs, weights = x.values[0], jnp.full((4, 64), 32, jnp.float16)
    head = sk.OutputHead((weights,))
    assert (head.logits(inputs) == 65536).all()
    assert_close(head.softmax_loss(inputs, jnp.arange(3)), np.full(3, np.log(4)), 1e-2)
    assert (sk.negative_sampling_loss(inputs, [0] * 3, weights=weights, noise=[1]) == 65536).all()


def test_bfloat16_attention_loses_only_the_rounding_of_its_result():
    steps = jnp.asarray(np.random.default_rng(0).normal(0, 2, (2, 50, 64)), jnp.bfloat16)
    got, want = (
        sk.attend(*(sk.Ragged.from_padded(s[None].astype(t)) for s in steps)).values.astype(float)
        for t in (jnp.bfloat16, jnp.float32)
    )
    assert abs(got - want).max() < 2**-7 * abs(want).max()


@pytest.mark.core
def test_a_million_steps():
    steps = 1_000_000
    x = sk.Ragged.from_offsets(np.full(steps + 77, 0.1, np.float32), [0, 77, steps + 77])
    np.testing.assert_allclose(sk.pool(x, "mean"), 0.1, rtol=1e-5)
    weights = np.asarray(sk.softmax(x.with_values(jnp.arange(steps + 77.0)[None] % 2)).values)
    assert weights[0, 77:].sum(dtype=np.float64) == pytest.approx(1, rel=1e-5)
    grad = jax.grad(lambda v: (sk.expand(v, x).values * 0.1).sum())(jnp.ones(2))
    np.testing.assert_allclose(grad, [7.7, 1e5], rtol=1e-5)


@pytest.mark.parametrize(("rows", "time"), [(3, 257), (2, 1000), (1, 70_000)])
def test_sums_in_blocks_are_exact_wherever_sequences_begin(rows, time):
    rng = np.random.default_rng(time)
    lengths = rng.integers(0, time // 5, 3 * rows)
    data = [rng.integers(-9, 9, n).astype(np.float32) for n in lengths]
    x = lay_out(data, layout_ids("scattered", lengths, rows, time, rng), padding=np.nan)
    totals = sk.pool(x, "sum")
    assert totals.tolist() == [s.sum() for s in data]
    assert_close(sk.expand(totals, x).values, np.append(totals, 0)[x.segment_ids], 0)
