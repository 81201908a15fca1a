"""A broken layout is an error or NaN, wherever it comes from."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

import seqkit as sk
from tests.helpers import assert_close, equations, lists

NAN, ROWS = np.nan, PartitionSpec("data")


def sums(x):
    return sk.pool(x, "sum")


@pytest.mark.parametrize(
    ("ids", "in_use", "want"),
    [
        ([[0, 1, 0]], [1, 1], [NAN, 1]),
        ([[0, 0], [0, 1]], [1, 1], [NAN, 1]),
        ([[0, -1, 0, 1]], [1, 1], [NAN, 1]),
        ([[0, 1, 1]], [0, 1], [NAN, 2]),
        ([[0, 1, 2]], [1, 1], [NAN, NAN]),
        ([[0, 1, -2]], [1, 1], [NAN, NAN]),
    ],
)
def test_the_constructor_under_jit(ids, in_use, want):
    @jax.jit
    def results(ids, in_use):
        x = sk.Ragged(jnp.ones(ids.shape), ids, in_use)
        anew = x.with_values(jnp.ones(ids.shape))
        again = sk.Ragged.from_padded(*anew.to_padded())
        return sums(x), sums(anew), sums(again), x.values, x.lengths

    *found, values, lengths = results(jnp.array(ids), jnp.array(in_use))
    np.testing.assert_array_equal(found, [want] * 3)
    assert np.isnan(values[0, 0])
    assert lengths.tolist() == np.nan_to_num(want, nan=-1).tolist()


@pytest.mark.usefixtures("x64")
def test_wide_integers_do_not_wrap_into_good_ones():
    big, ones = jnp.array([[2**32, 2**32 + 1]]), jnp.ones((1, 2))
    for make in (
        lambda big: sk.Ragged(ones, big, [True, True]),
        lambda big: sk.Ragged.from_packed(ones, big, max_per_row=1),
        lambda big: sk.Ragged.from_offsets(ones[0], big[0] * jnp.array([1, 2])),
        lambda big: sk.slice(sk.Ragged.from_padded(ones), big[0, 0]),
    ):
        assert np.isnan(jax.jit(lambda big, make=make: sums(make(big)))(big)).all()


def test_batches_joined_leaf_by_leaf():
    a, b = sk.pack([[1.0, 2.0]]), sk.pack([[10.0]], time=2)
    wrong = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), a, b)
    for use in (sums, sk.unpack, sk.check, sk.rank_table, sk.Ragged.to_padded):
        with pytest.raises(ValueError, match=r"sk\.join"):
            use(wrong)
    assert np.isnan(jax.jit(sums)(wrong)[0])
    assert sums(sk.join([a, b])).tolist() == [3, 10]


def test_join_takes_any_widths_and_keeps_unused_ids_and_faults():
    a, b = sk.pack([[1], [], [2, 3, 4]], num_segments=4), sk.pack([[5], [6]], rows=2)
    joined = jax.jit(sk.join)([a, b])
    assert (lists(joined), sums(joined).tolist()) == (lists(a) + lists(b), [1, 0, 9, 0, 5, 6])
    with pytest.raises(ValueError, match=r"batches\[1\] has steps of float32"):
        sk.join([a, sk.pack([[1.0]])])

    @jax.jit
    def after_a_stray_id(ids):
        stray = sk.Ragged(None, ids, [True]).with_values(jnp.ones((1, 1)))
        return sums(sk.join([stray, sk.pack([[], [2.0]])]))

    assert np.isnan(after_a_stray_id(jnp.array([[1]]))).all()


def on_two_devices(function, specs=ROWS, **options):
    mesh = Mesh(jax.devices("cpu")[:2], "data")
    return jax.shard_map(function, mesh=mesh, in_specs=(specs,), out_specs=ROWS, **options)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("compiled", [jax.jit, lambda function: function], ids=["jit", "eager"])
def test_rows_cut_across_devices(compiled, check_vma):
    def total(x):
        return jax.lax.psum(sums(x), "data")

    x = sk.pack([[1.0], [2.0], [3.0], [4.0]], rows=2)
    whole_mask = jax.tree.map(lambda a: ROWS if a.ndim == 2 else PartitionSpec(), x)
    for specs in (ROWS, whole_mask):
        with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="num_shards"):
            compiled(on_two_devices(total, specs, check_vma=check_vma))(x).block_until_ready()


def test_putting_a_cut_batch_together_does_nothing():
    x = sk.pack([[1.0], [2.0], [3.0], [4.0]], rows=2)
    for specs in (ROWS, jax.tree.map(lambda a: ROWS if a.ndim == 2 else PartitionSpec(), x)):
        traced = jax.make_jaxpr(
            on_two_devices(lambda x: jax.tree.map(lambda a: a, x).values, specs)
        )
        assert [e.primitive.name for e, _ in equations(traced(x))] == ["shard_map"]


ENTRY_POINTS = {
    "lengths": lambda x: x.lengths,
    "to_row": lambda x: sums(x.to_row()),
    "rank_table": lambda x: sk.rank_table(x).lengths,
    "join": lambda x: sums(sk.join([x])),
    "slice": lambda x: sk.slice(x, 0).values,
    "lookup": lambda x: sk.lookup(jnp.arange(9.0), x.with_values(x.values.astype(int))).values,
    "to_packed": lambda x: x.to_packed()[0],
    "map": lambda x: x.map(jnp.sin).values,
    "with_values": lambda x: sums(x.with_values(2 * x.values)),
    "tree_map": lambda x: sums(jax.tree.map(lambda a: a, x)),
    "jit": jax.jit(sums),
    "grad": lambda x: jax.grad(lambda v: sums(x.with_values(v)).sum())(x.values),
    "vmap": lambda x: jax.vmap(lambda v: sums(x.with_values(v)))(x.values[None]),
}


@pytest.mark.variants(3)
@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_a_cut_is_found_at_any_entry_point_and_sound_batches_pass_it(entry_point):
    x = sk.pack([[1.0], [2.0], [3.0], [4.0]], rows=2)
    for specs in (ROWS, jax.tree.map(lambda a: ROWS if a.ndim == 2 else PartitionSpec(), x)):
        with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="num_shards"):
            jax.jit(on_two_devices(ENTRY_POINTS[entry_point], specs))(x).block_until_ready()
    parts = sk.pack([[1.0], [2.0]], rows=1), sk.pack([[3.0, 4.0], []], rows=1)
    end_to_end = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts)
    got = jax.jit(on_two_devices(ENTRY_POINTS[entry_point]))(end_to_end)
    assert_close(got, jnp.concatenate([ENTRY_POINTS[entry_point](part) for part in parts]))


def test_a_function_that_was_compiled_for_shards_still_refuses_a_cut():
    inner, data = jax.jit(sums), [[1.0], [2.0], [3.0], [4.0]]
    shards, _ = next(sk.batches(data, rows=2, time=2, num_segments=4, num_shards=2))
    on_two_devices(lambda x: inner(jax.tree.map(lambda a: a[0], x)), check_vma=False)(shards)
    x = sk.pack(data, rows=2, time=2)
    specs = jax.tree.map(lambda a: ROWS if a.ndim == 2 else PartitionSpec(), x)
    with pytest.raises(ValueError, match="num_shards"):
        on_two_devices(inner, specs, check_vma=False)(x)


def test_batches_with_ids_of_their_own_may_be_cut_and_shards_pay_nothing():
    parts = sk.pack([[1.0], [2.0]], rows=1), sk.pack([[3.0, 4.0], []], rows=1)
    end_to_end = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts)
    assert jax.jit(on_two_devices(sums))(end_to_end).tolist() == [1, 2, 7, 0]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *parts)
    traced = jax.make_jaxpr(on_two_devices(lambda x: sums(jax.tree.map(lambda a: a[0], x))))
    assert not {"pmax", "pure_callback"} & {e.primitive.name for e, _ in equations(traced(stacked))}


FAULTS = {
    "length": lambda x, n: sk.Ragged.from_padded(x.values, jnp.array([9, 1]) * n),
    "slice": lambda x, n: sk.slice(x, 0, jnp.array([9, 1]) * n),
    "concatenate": lambda x, n: sk.concatenate([sk.slice(x, 0, jnp.array([3, 0]) * n), x], time=3),
    "repeat": lambda x, n: sk.repeat(sk.slice(x, 0, jnp.array([3, 1]) * n), 1, time=2),
    "lookup": lambda x, n: sk.lookup(
        x.values[0], x.with_values(n * jnp.array([[9, 0, 0], [0] * 3]))
    ),
}


@pytest.mark.variants(5)
@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.int32, np.uint32, bool])
@pytest.mark.parametrize("fault", FAULTS)
def test_no_lookup_takes_the_mark_of_a_fault_for_an_id(fault, dtype):
    @jax.jit
    def embedded(x, n):
        x = sk.reverse(FAULTS[fault](x, n))
        x = x.map(lambda flag: flag.astype(int)) if dtype is bool else x
        return sk.pool(sk.lookup(jnp.ones(2**16), x), "max")

    x = sk.Ragged.from_padded(np.ones((2, 3), dtype))
    np.testing.assert_array_equal(embedded(x, 1), [NAN, 1])


def test_a_marked_id_is_explained_outside_jit():
    x = jax.jit(sk.Ragged.from_padded)(jnp.ones((2, 3), jnp.uint8), jnp.array([1, 9]))
    with pytest.raises(ValueError, match="Sequence 1 went wrong under jit"):
        sk.lookup(jnp.ones(256), x)


@pytest.mark.parametrize("time", [2, 3])
def test_arithmetic_by_map_has_the_same_gradient_with_padding(time):
    h = sk.pack([[1.0, 3.0]], time=time)
    grad = jax.grad(lambda scale: h.map(jnp.divide, sk.expand(scale, h)).values.sum())
    assert_close(jax.jit(grad)(jnp.array([2.0])), np.array([-1.0]))


def test_map_takes_pytrees_and_other_layouts_and_minds_their_lengths():
    x, y = sk.pack([{"a": [1, 2]}, {"a": [3]}]), sk.pack([[10, 20], [30]], rows=1)
    both = x.map(lambda x, y: (x["a"] + y, 7), y)
    assert [(a.tolist(), b.tolist()) for a, b in sk.unpack(both)] == [
        ([11, 22], [7, 7]),
        ([33], [7]),
    ]
    shorter = sk.pack([[1], [2]])
    with pytest.raises(ValueError, match=r"others\[0\].lengths\[0\] is 1"):
        y.map(jnp.add, shorter)
    with pytest.raises(TypeError, match=r"others\[0\] is a float, not a Ragged"):
        y.map(jnp.add, 2.0)
    constant = jax.jit(lambda x, y: sums(x.map(lambda *_: 1.0, y)))(y, shorter)
    np.testing.assert_array_equal(constant, [NAN, 1])


@pytest.mark.parametrize("compiled", [jax.jit, lambda function: function], ids=["jit", "eager"])
def test_a_batch_with_no_steps_gives_no_gradient_whatever_the_function(compiled):
    def loss(w, x):
        def step(h, x):
            return (jnp.sqrt(w * (x - 5)),) * 2

        y = sk.dynamic_rnn(step, x, initial_state=0.0)[1]
        return y.values.sum() + x.map(lambda x: step(None, x)[0]).values.sum()

    assert compiled(jax.grad(loss))(1.0, sk.pack([[]], time=2)) == 0
