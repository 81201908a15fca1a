"""Filtering, downsampling, the spread of a sequence, and edit distances."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from tests import reference
from tests.helpers import LAYOUTS, assert_close, lay_out, layout_ids, lists, randomised


def random_batch(rng, kind, count=6, high=3):
    lengths = rng.integers(0, 10, count)
    data = [rng.integers(high, size=n).astype(np.int32) for n in lengths]
    return data, lay_out(data, layout_ids(kind, lengths, 6, 30, rng), padding=7)


def test_a_crf_over_a_mask_with_gaps():
    emissions, transitions = randomised((jnp.zeros((4, 3)), jnp.zeros((3, 3))))
    labels, first = np.array([2, -100, 0, 1]), sk.pack([[1, 0, 1, 1]])
    got = [sk.filter(sk.pack([a]), first) for a in (emissions, labels)]
    want = [sk.pack([a[np.array([0, 2, 3])]]) for a in (emissions, labels)]
    assert_close(*(sk.crf_loss(*pair, transitions=transitions) for pair in (got, want)))


@pytest.mark.variants(3)
@pytest.mark.parametrize(("kind", "count"), [*((kind, 6) for kind in LAYOUTS), ("scattered", 12)])
@pytest.mark.parametrize("stride", [1, 3, 50])
def test_downsampling_in_any_layout(kind, count, stride):
    data, x = random_batch(np.random.default_rng(stride), kind, count, 99)
    for mode, reduce in {"sum": np.sum, "last": lambda w: w[-1], "argmax": np.argmax}.items():
        y = sk.downsample(x, stride, mode)
        assert lists(y) == [
            [reduce(s[t : t + stride]) for t in range(0, len(s), stride)] for s in data
        ]
    assert y.values.shape == (
        6,
        min((30 + (stride - 1) * (1 if count == 6 else count)) // stride, 30),
    )


def test_downsampling_to_a_width_that_is_too_narrow():
    x = sk.pack([[1.0] * 3, [1.0] * 3], rows=1)
    assert sk.downsample(x, 2, time=4).values.shape == (1, 4)
    with pytest.raises(ValueError, match="time is 3, but a row of the result needs 4"):
        sk.downsample(x, 2, time=3)
    for time in (2, 3):
        assert np.isnan(
            jax.jit(lambda x, t=time: sk.pool(sk.downsample(x, 2, time=t), "sum"))(x)
        ).all()


def test_pooling_where():
    x = sk.pack([[9.0, 1.0, np.nan, 3.0], [5.0]], rows=1)
    keep = sk.pack([[0, 1, 0, 1], [0]])
    got = [sk.pool(x, mode, where=keep, empty=-1).tolist() for mode in ("mean", "first", "argmax")]
    assert got == [[2, -1], [1, -1], [3, -1]]
    assert sk.pool(x, "sum", where=x.values > 4).tolist() == [9, 5]


def test_the_new_modes_at_the_extremes():
    assert sk.pool(sk.pack([np.float32(1e7) + np.float32([0, 1] * 500)]), "var").item() == 0.25
    assert sk.pool(sk.pack([[1, 3]]), "std").item() == 1
    assert sk.pool(sk.pack([[0, 5, 5], [np.nan, 9]]), "argmax").tolist() == [1, 0]
    x = sk.pack([[1000.0, 1000.0], [-np.inf], [2.0, 2.0, 2.0]])
    assert_close(
        jnp.exp(sk.pool(x, "logsumexp") - jnp.array([1000, 0, 2.0])), np.array([2, 0, 3]), 1e-4
    )
    for mode, y in (("logsumexp", x), ("std", sk.pack([[2.0, 2.0], [1.0]]))):
        assert np.isfinite(
            jax.grad(lambda v, m=mode, y=y: sk.pool(y.with_values(v), m).sum())(y.values)
        ).all()


@pytest.mark.parametrize("steps", [-(10**12), -4, -1, 0, 2, 31])
def test_shift_by_any_number(steps):
    data, x = random_batch(np.random.default_rng(0), "packed")
    want = [[s[t - steps] if 0 <= t - steps < len(s) else 9 for t in range(len(s))] for s in data]
    assert lists(sk.shift(x, steps=steps, fill=9)) == want


@pytest.mark.parametrize("seed", range(8))
def test_edit_distance(seed):
    rng = np.random.default_rng(seed)
    (first, a), (second, b) = (random_batch(rng, kind) for kind in rng.choice(LAYOUTS, 2))
    want = list(map(reference.edit_distance, first, second))
    assert sk.edit_distance(a, b).tolist() == sk.edit_distance(b.to_row(), a).tolist() == want


def test_edit_distance_needs_integers():
    with pytest.raises(TypeError, match=r"b.values has dtype float32"):
        sk.edit_distance(sk.pack([[1]]), sk.pack([[1.5]]))
