import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from tests.helpers import lay_out, layout_ids, lists, sum_cell

DATA = [[1.0, 2.0, 3.0], [], [4.0], [5.0, 6.0]]
NAN = np.nan


def batch(kind="scattered", data=DATA):
    ids = layout_ids(kind, list(map(len, data)), 4, 4)
    return lay_out([np.float32(s) for s in data], ids, padding=NAN, num_segments=5)


@functools.partial(jax.jit, static_argnames=("rows", "time"))
def sums_of_taken(x, ids, rows=None, time=None):
    return sk.pool(sk.take(x, jnp.array(ids), rows=rows, time=time), "sum")


@pytest.mark.parametrize("rows", [None, 2, 6])
def test_take_repeats_and_reorders_and_keeps_empty_and_unused_ids(rows):
    taken = sk.take(batch(), [3, 1, 0, 4, 3], rows=rows)
    assert taken.values.shape == (rows or 5, 4)
    assert taken.segment_mask.tolist() == [True, True, True, False, True]
    assert lists(taken) == [DATA[i] for i in (3, 1, 0, 3)]


def test_take_of_nothing_is_an_empty_batch():
    assert lists(sk.take(batch(), [])) == []


def test_a_shuffle_of_a_packed_batch_fits_its_own_shape():
    rng = np.random.default_rng(0)
    data = [list(range(i, i + n)) for i, n in enumerate(rng.integers(0, 12, 60))]
    x = sk.pack(data)
    for _ in range(5):
        order = rng.permutation(60)
        assert lists(sk.take(x, order, rows=len(x.values))) == [data[i] for i in order]


@pytest.mark.parametrize(
    ("ids", "sizes", "message", "want"),
    [
        ([0, 5, -1], {}, r"ids\[1\] is 5.*num_segments=5", [6, NAN, NAN]),
        ([2, 9, 3], {"rows": 1}, r"ids\[1\] is 9", [4, NAN, 11]),
        ([3, 0, 2], {"time": 2}, r"lengths\[ids\]\[1\] is 3.*Raise time", [11, NAN, 4]),
        ([0, 3, 2], {"rows": 1}, "6 steps, and did not fit rows=1", [NAN] * 3),
        ([2, 2, 2], {"rows": 1, "time": 2}, "3 steps, and did not fit rows=1", [NAN] * 3),
    ],
)
def test_what_take_cannot_do_is_an_error_or_under_jit_nan(ids, sizes, message, want):
    with pytest.raises(ValueError, match=message):
        sk.take(batch(), ids, **sizes)
    np.testing.assert_array_equal(sums_of_taken(batch(), ids, **sizes), want)


def test_take_refuses_a_mask_and_a_single_id():
    with pytest.raises(TypeError, match="flatnonzero"):
        sk.take(batch(), batch().lengths > 1)
    with pytest.raises(ValueError, match=r"ids has shape \(\)"):
        sk.take(batch(), 1)


def test_a_dict_from_batches_is_refused_until_it_is_zipped():
    examples = [{"a": s, "b": s[::-1]} for s in DATA]
    ((fields, index),) = sk.batches(examples, rows={"a": 2, "b": 4}, time=4)
    with pytest.raises(TypeError, match=r"dict of batches.*sk\.zip"):
        sk.dynamic_rnn(sum_cell, fields, initial_state=0.0)
    both = sk.zip(fields)
    assert lists(both.map(lambda step: step["a"] - step["b"])) == [
        np.subtract(DATA[i], DATA[i][::-1]).tolist() for i in index
    ]
    assert {k: lists(v) for k, v in sk.unzip(both).items()} == {
        k: lists(v) for k, v in fields.items()
    }


def test_zip_names_what_does_not_fit_or_under_jit_gives_nan():
    parts = {"a": batch(), "b": batch(data=[*DATA[:3], [5.0]])}
    with pytest.raises(ValueError, match=r"batches\['b'\].lengths\[3\] is 1"):
        sk.zip(parts)
    sums = jax.jit(lambda parts: sk.pool(sk.zip(parts), "sum"))(parts)
    np.testing.assert_array_equal(sums["a"], [6, 0, 4, NAN, 0])
    with pytest.raises(TypeError, match=r"batches\[1\] is a ndarray.*sk\.expand"):
        sk.zip((batch(), np.ones(5)))
    with pytest.raises(ValueError, match="at least one"):
        sk.zip({})


def test_step_keys_differ_between_steps_and_keys_and_reach_a_cell():
    def walk(key):
        def cell(h, step):
            return sum_cell(h, step[0] * jax.random.normal(step[1]))

        x = sk.zip((batch(), sk.step_keys(key, batch("left"))))
        return sk.dynamic_rnn(cell, x, initial_state=jnp.zeros(5))[0]

    def plain(key):
        noise = sk.step_keys(key, batch("packed")).map(jax.random.normal)
        return noise, sk.pool(batch() * noise, "sum")

    keys = jax.random.split(jax.random.key(0))
    noise, sums = jax.jit(jax.vmap(plain))(keys)
    assert len(np.unique(noise.values[noise.mask])) == 12
    np.testing.assert_allclose(jax.jit(jax.vmap(walk))(keys), sums, 1e-5)


def test_step_keys_takes_one_key_of_either_kind():
    old, new = (sk.step_keys(k(0), batch()).values for k in (jax.random.PRNGKey, jax.random.key))
    assert (old == new).all()
    with pytest.raises(ValueError, match=r"key has shape \(2,\).*vmap"):
        sk.step_keys(jax.random.split(jax.random.key(0)), batch())
    for seed in (0, jnp.int32(0)):
        with pytest.raises(TypeError, match=r"jax\.random\.key\(seed\)"):
            sk.step_keys(seed, batch())


def test_shift_takes_a_fill_for_each_sequence_in_any_layout():
    fill = sk.expand(jnp.arange(10, 15), batch("left"))
    assert lists(sk.shift(batch(), steps=-2, fill=fill)) == [[3, 10, 10], [], [12], [13, 13]]
    with pytest.raises(ValueError, match=r"sk\.expand\(fill, x\)"):
        sk.shift(batch(), fill=jnp.arange(5))
    with pytest.raises(TypeError, match="fill has dtype float32, but x has int32"):
        sk.shift(fill, fill=batch())
    with pytest.raises(TypeError, match="fill has dtype uint32, but x has int32"):
        sk.shift(fill, fill=fill.with_values(fill.values.astype(np.uint32)))
    with pytest.raises(ValueError, match=r"fill has steps of shape \(2,\)"):
        sk.shift(batch(), fill=sk.expand(jnp.ones((5, 2)), fill))
    with pytest.raises(ValueError, match="fill has steps like"):
        sk.shift(batch(), fill=sk.zip((fill, fill)))
