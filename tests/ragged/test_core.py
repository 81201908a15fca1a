import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import seqkit as sk
from tests.helpers import LAYOUTS, lay_out, layout_ids, lists

DATA = [[1, 2, 3], [], [4], [5, 6]]


@pytest.fixture(params=LAYOUTS)
def x(request):
    ids = layout_ids(request.param, [len(s) for s in DATA], 4, 5)
    return lay_out([np.array(s, np.int32) for s in DATA], ids, padding=99, num_segments=6)


def test_properties(x):
    assert x.num_segments == 6
    assert x.lengths.tolist() == [3, 0, 1, 2, 0, 0]
    assert lists(x.with_values(x.positions)) == [[0, 1, 2], [], [0], [0, 1]]
    np.testing.assert_array_equal(x.mask, x.values != 99)
    assert len(jax.tree.leaves(x)) == 3


def test_ways_out_and_back_in(x):
    values, lengths = x.to_padded()
    assert values[:4].tolist() == [[1, 2, 3], [0, 0, 0], [4, 0, 0], [5, 6, 0]]
    assert lists(sk.Ragged.from_padded(values, lengths))[:4] == DATA
    assert lists(sk.Ragged.from_offsets(*x.to_offsets())) == lists(x.to_row()) == DATA
    repacked = sk.Ragged.from_packed(*x.to_packed(), max_per_row=3)
    assert sorted(lists(repacked)) == [[1, 2, 3], [4], [5, 6]]


def test_constructors_work_under_jit():
    values = jnp.array([[1, 2, 3], [4, 5, 6]])
    padded = jax.jit(sk.Ragged.from_padded)
    assert lists(padded(values)) == [[1, 2, 3], [4, 5, 6]]
    assert lists(padded(values, jnp.array([0, 2], jnp.uint8))) == [[], [4, 5]]
    assert lists(padded(values, mask=jnp.array([[0, 1, 1], [0, 1, 0]]))) == [[2, 3], [5]]
    packed = jax.jit(sk.Ragged.from_packed, static_argnames="max_per_row")
    x = packed(values, jnp.array([[1, 2, 2], [1, 1, 0]]), max_per_row=2)
    assert (lists(x), x.segment_ids.tolist()) == ([[1], [2, 3], [4, 5]], [[0, 1, 1], [2, 2, -1]])
    x = jax.jit(sk.Ragged.from_offsets)(values.ravel(), jnp.array([0, 0, 2, 2, 6, 6]))
    assert lists(x) == [[], [1, 2], [], [3, 4, 5, 6], []]


def test_values_may_be_a_pytree():
    x = sk.Ragged.from_padded({"a": jnp.ones((2, 3)), "b": jnp.ones((2, 3, 4))}, [1, 2])
    assert [s["b"].shape for s in sk.unpack(x)] == [(1, 4), (2, 4)]


ONES = np.ones((2, 3))
BAD = [
    (lambda: sk.Ragged.from_padded(ONES, [1, -1]), r"lengths\[1\] is -1"),
    (lambda: sk.Ragged.from_padded(ONES, [4, 1]), r"lengths\[0\] is 4.*time=3"),
    (lambda: sk.Ragged.from_padded(ONES, [2.5, 1]), "lengths has dtype float32"),
    (lambda: sk.Ragged.from_padded(ONES, ONES > 0), "lengths has dtype bool.*mask="),
    (lambda: sk.Ragged.from_padded(ONES, [1]), r"lengths has shape \(1,\)"),
    (lambda: sk.Ragged.from_padded(ONES, np.array([2**32 + 1, 1])), "does not fit int32"),
    (lambda: sk.Ragged.from_padded(ONES, [1, 1], mask=ONES), "Both lengths and mask"),
    (lambda: sk.Ragged.from_padded(ONES, mask=[[1, 1, 1], [1, 0, 1]]), r"mask\[1\] has padding"),
    (lambda: sk.Ragged.from_padded(ONES, mask=2 * ONES), r"mask\[0, 0\] is 2"),
    (lambda: sk.Ragged.from_padded([[1], [2, 3]]), "sk.pack"),
    (lambda: sk.Ragged.from_padded(np.ones(3)), r"\[rows, time, \.\.\.\]"),
    (lambda: sk.Ragged.from_packed(ONES, [[1, 2, 3]] * 2, max_per_row=2), "raise max_per_row"),
    (lambda: sk.Ragged.from_packed(ONES, [[1, 2, 1]] * 2, max_per_row=2), "id 1 in several"),
    (lambda: sk.Ragged.from_offsets(np.ones(5), [2, 3]), "from 0 to 5.*cumsum"),
    (lambda: sk.Ragged.from_offsets(np.ones(5), [0, 3, 2, 5]), r"offsets\[2\] is 2"),
    (lambda: sk.Ragged.from_offsets(np.ones(5), [[0, 5]]), "one level"),
    (lambda: sk.Ragged(ONES, [[0, 0, 0], [0, 1, 1]], [1, 1]), "id 0 in several.*from_packed"),
    (lambda: sk.Ragged(ONES, [[0, 0, 0], [2, 2, 2]], [1, 1]), r"segment_ids\[1, 0\] is 2"),
    (lambda: sk.Ragged(ONES, [[0, 0, 0], [1, 1, 1]], [1, 0]), r"segment_mask\[1\] is False"),
    (lambda: sk.Ragged(ONES, [[0, 0]], [1]), r"values has shape \(2, 3\)"),
    (lambda: sk.Ragged.from_padded(ONES).with_values(ONES.T), r"values has shape \(3, 2\)"),
    (lambda: sk.Ragged.from_padded(ONES).to_padded(2), "over time=2"),
    (lambda: jax.jit(lambda x: x.to_offsets())(sk.pack([[1]])), "traced.*to_padded"),
    (lambda: jax.jit(lambda: sk.Ragged.from_padded(ONES, [1, 9]))(), r"lengths\[1\] is 9"),
]


@pytest.mark.parametrize(("call", "message"), BAD)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


TRACED_FAULTS = [
    (lambda v, bad: sk.Ragged.from_padded(v, bad), [2, 4]),
    (lambda v, bad: sk.Ragged.from_padded(v, bad), [2, -1]),
    (lambda v, bad: sk.Ragged.from_padded(v, mask=bad), [[1, 1, 0], [1, 0, 1]]),
    (lambda v, bad: sk.Ragged.from_packed(v, bad, max_per_row=1), [[1, 1, 0], [1, 2, 2]]),
]


@pytest.mark.parametrize(("make", "bad"), TRACED_FAULTS)
def test_under_jit_a_bad_row_is_nan_even_through_a_lookup(make, bad):
    floats, tokens = (jax.jit(make)(jnp.ones((2, 3), t), jnp.array(bad)) for t in (float, int))
    embedded = jax.jit(sk.lookup)(jnp.ones(2), tokens)
    for x in (floats, embedded):
        np.testing.assert_array_equal(sk.pool(x, "sum"), [2, np.nan])
    for x in (floats, tokens):
        with pytest.raises(ValueError, match=r"Sequence 1 holds.*invalid lengths"):
            sk.check(x)


def test_under_jit_bad_offsets_are_nan():
    x = jax.jit(sk.Ragged.from_offsets)(jnp.ones(5), jnp.array([0, 3, 2, 5]))
    assert np.isnan(sk.pool(x, "sum")).all()


@pytest.mark.parametrize(
    ("ids", "in_use", "message"),
    [
        ([[0, 1, -1]], [1, 1], None),
        ([[0, 2, -1]], [1, 1], "segment_ids holds 2"),
        ([[1, 0, 1]], [1, 1], "Sequence 1 is in several places"),
        ([[0, 1, -1]], [1, 0], "Sequence 1 has steps"),
        ([[0, 1, 1]], [1, 1], "Sequence 1 holds an id outside 0 to 4 at step 1"),
    ],
)
def test_check_names_the_fault_in_a_traced_batch(ids, in_use, message):
    def checked(ids, in_use):
        sk.check(sk.Ragged(jnp.array([[0, 4, -1]]), ids, in_use), num_classes=5)

    error, _ = jax.jit(checkify.checkify(checked))(jnp.array(ids), jnp.array(in_use))
    assert message in error.get() if message else error.get() is None


def test_arithmetic_works_on_steps_in_any_layouts():
    x = sk.pack([[[1.0, 2.0]], [[3.0, 4.0], [5.0, 6.0]]])
    y, step, matrix = sk.reverse(x).to_row(), np.float32([2, 4]), np.float32([[1, 2], [3, 4]])
    for function in (
        lambda a, b: a + b - 1,
        lambda a, b: 1 / a * -b,
        lambda a, b: step - a / step,
        lambda a, b: jnp.asarray(step) * (2 + a @ matrix),
        lambda a, b: (a @ step) * b,
    ):
        got = function(x, y)
        for i, (a, b) in enumerate(zip(sk.unpack(x), sk.unpack(y), strict=True)):
            np.testing.assert_allclose(sk.unpack(got)[i], list(map(function, a, b)), 1e-6)
        assert not got.values[0, 1].any()
    both = sk.pack([{"a": [1.0], "b": [2.0]}])
    assert (both + both * 2).values == {"a": 3, "b": 6}
    with pytest.raises(ValueError, match=r"x\.with_values\(array\)"):
        x + x.values
    with pytest.raises(TypeError, match="unsupported operand"):
        x - "text"
