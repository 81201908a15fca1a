import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec

import seqkit as sk
from tests.helpers import lay_out, layout_ids, lists, sum_cell

A, B = [[0, 2, 3], [], [1]], [[1, 2, 0], [], [3]]
BINARY = ["eq", "ne", "lt", "le", "gt", "ge", "and_", "or_", "xor", "pow"]


def batch(data, kind):
    ids = layout_ids(kind, [3, 0, 1], 3, 4)
    return lay_out([np.int32(s) for s in data], ids, padding=2)


@pytest.mark.parametrize("name", BINARY)
def test_an_operator_works_step_by_step_from_either_side(name):
    apply, a, b = getattr(operator, name), batch(A, "left"), batch(B, "packed")
    assert lists(apply(a, b)) == [list(map(apply, s, t)) for s, t in zip(A, B, strict=True)]
    for two in (2, np.int32(2), jnp.int32(2)):
        assert lists(apply(a, two)) == [[apply(n, 2) for n in s] for s in A]
        assert lists(apply(two, a)) == [[apply(2, n) for n in s] for s in A]
    assert not np.asarray(apply(a, 2).values)[~np.asarray(a.mask)].any()


@pytest.mark.parametrize(
    ("name", "dtype"), [("eq", np.uint8), ("lt", np.int8), ("gt", np.uint32), ("le", np.int32)]
)
def test_integers_are_compared_by_value_whatever_their_dtypes(name, dtype):
    compare, limits = getattr(operator, name), np.iinfo(dtype)
    steps = [limits.min, 0, 44, limits.max - 99, limits.max]
    numbers = [-100, 300, 44, 44.5, -0.5, 2**32 - 100, 2**40, float(limits.max), np.inf, np.nan]
    arrays = [-100, 300, np.int8(-100), np.uint8(156), np.uint32(2**32 - 100)]

    @jax.jit
    def compared(x, traced):
        others = [*numbers, *traced, sk.expand(np.int16([-100]), x)]
        return [compare(x, other).values[0] for other in others]

    found = compared(sk.pack([np.array(steps, dtype)]), arrays)
    want = [[compare(step, n) for step in steps] for n in [*numbers, *map(int, arrays), -100]]
    assert np.array(found).tolist() == want


def test_flags_combine_and_select_steps_under_jit():
    def chosen(x):
        return sk.filter(abs(-x) ** 2, ~(x == 0) & (x < 3))

    assert lists(jax.jit(chosen)(batch(A, "scattered"))) == [[4], [], [1]]


def test_padding_does_not_give_a_root_a_nan_gradient():
    x = sk.pack([[4.0]], time=2)
    gradient = jax.grad(lambda values: (x.with_values(values) ** 0.5).values.sum())(x.values)
    assert gradient.tolist() == [[0.25, 0]]


def test_a_comparison_of_unequal_lengths_under_jit_gives_nan_where_it_is_used():
    x, y = sk.pack([[1.0, 2.0], [3.0]]), sk.pack([[1.0], [3.0]])
    found = jax.jit(lambda x, y: sk.pool(x, "sum", where=x == y))(x, y)
    np.testing.assert_array_equal(found, [np.nan, 3])


def test_a_batch_is_no_array_and_has_no_truth_value_but_keeps_its_hash():
    x = batch(A, "padded")
    with pytest.raises(TypeError, match="Ragged"):
        jnp.where(x == 0, 9, x.values)
    for misuse in (lambda: bool(x), lambda: 0 < x < 3, lambda: np.where(x == 0, 9, x.values)):
        with pytest.raises(TypeError, match=r"no truth value.*is None"):
            misuse()
    for compare in (operator.eq, operator.ne):
        with pytest.raises(TypeError, match=r"operand is a list.*sk\.pack"):
            compare(x, A)
    assert x not in (None,)
    assert {x: 1, x + 0: 2}[x] == 1


@pytest.mark.parametrize("step", [(), (1,)])
def test_scalar_steps_on_an_explicit_mesh(step):
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    x = sk.pack([np.reshape(s, (-1, *step)) for s in ([1.0, 2.0], [3.0])])
    specs = jax.tree.map(lambda a: PartitionSpec("data") if a.ndim > 1 else PartitionSpec(), x)

    def run(x):
        x, _ = sk.unzip(sk.zip((x * (x > 1).map(jnp.float32) - x**2, x)))
        return sk.dynamic_rnn(sum_cell, x, initial_state=jnp.zeros((2, *step)))[0]

    with jax.set_mesh(mesh):
        assert np.ravel(jax.jit(run)(jax.device_put(x, specs))).tolist() == [-3, -6]
