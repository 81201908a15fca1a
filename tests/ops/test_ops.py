"""What is particular to each operation. The contract suite has what they share."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from tests.helpers import assert_close, flax_nnx, lay_out, layout_ids, lists

NAN = np.nan


def test_pooling_stops_at_the_end():
    x = sk.Ragged.from_padded([[-3.0, -1.0, 0.0]], [2])
    assert [sk.pool(x, mode).item() for mode in ("max", "mean", "last")] == [-1, -2, -1]


@pytest.mark.parametrize("mode", ["max", "mean"])
def test_pooling_an_empty_sequence(mode):
    x = sk.pack([[1.0], [], [2.0]])
    assert sk.pool(x, mode).tolist() == [1, 0, 2]
    assert (jax.grad(lambda v: sk.pool(x.with_values(v), mode).sum())(x.values) == 1).all()


def test_paddles_example():
    values = np.random.default_rng(0).normal(size=(7, 3, 4)).astype(np.float32)
    got = sk.pool(sk.Ragged.from_offsets(values, [0, 2, 5, 7]), "mean")
    assert_close(got, np.stack([part.mean(0) for part in np.split(values, [2, 5])]))


@pytest.mark.parametrize(("mode", "sign"), [("max", 1), ("min", -1)])
def test_the_earliest_of_a_tie_takes_the_gradient(mode, sign):
    x = sk.pack([[0.0, 5.0, 5.0], [-np.inf, -np.inf]], rows=1)
    grad = jax.grad(lambda v: sk.pool(x.with_values(sign * v), mode).sum())(x.values)
    assert (sign * grad).tolist() == [[0, 1, 0, 1, 0]]


@pytest.mark.parametrize("mode", ["max", "min"])
def test_a_nan_at_any_step_is_the_extreme(mode):
    x = sk.pack([[1, NAN, 3], [NAN, 1], [2]])
    np.testing.assert_array_equal(sk.pool(x, mode), [NAN, NAN, 2])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_sums_and_counts_in_float32(dtype):
    x = sk.pack([(np.arange(1024) % 2).astype(dtype)])
    assert (sk.pool(x, "sum").item(), sk.pool(x, "mean").item()) == (512, 0.5)
    assert sk.pool(x, "sum").dtype == dtype
    ids, table = sk.pack([[0] * 5000]), jnp.ones(1, dtype)
    for gather in (sk.lookup, sk.expand):
        grad = jax.grad(lambda t, f=gather: f(t, ids).values.astype(float).sum())(table)
        assert grad.item() == pytest.approx(5000, rel=0.004)


def test_pooling_integers_booleans_and_pytrees():
    x = sk.pack([np.array([200, 100, 0], np.uint8), np.array([], np.uint8)])
    assert [sk.pool(x, m)[0].item() for m in ("sum", "mean", "min", "max")] == [300, 100, 0, 200]
    assert sk.pool(x.with_values(x.values > 150), "max").tolist() == [True, False]
    pooled = sk.pool(x.with_values({"a": x.values}), "first", empty=7)
    assert pooled["a"].tolist() == [200, 7]
    vectors = sk.pack([np.zeros((0, 2))])
    assert sk.pool(vectors, "sum", empty=jnp.array([1, 2])).tolist() == [[1, 2]]


@pytest.mark.parametrize("bad", [3, -1, -(2**31)])
def test_an_id_out_of_range_is_an_error_or_nan(bad):
    table, ids = jnp.ones((3, 2)), sk.pack([[0, bad], [2]])
    with pytest.raises(ValueError, match=rf"ids.values\[0, 1\] is {bad}.*3 rows"):
        sk.lookup(table, ids)
    pooled = sk.pool(jax.jit(sk.lookup)(table, ids), "max")
    np.testing.assert_array_equal(pooled, [[NAN, NAN], [1, 1]])


def test_narrow_ids_reach_a_large_table():
    ids = sk.pack([np.array([255], np.uint8)])
    assert lists(jax.jit(sk.lookup)(jnp.arange(300), ids)) == [[255]]


def test_dropout_drops_its_share_afresh_for_each_step_sequence_and_key():
    x = sk.pack([np.ones((50, 40), np.float32)] * 2)
    a, b = (sk.dropout(x, 0.25, key=jax.random.key(seed)).values for seed in (0, 1))
    assert_close(np.unique(a), np.array([0, 4 / 3]))
    assert a.mean() == pytest.approx(1, abs=0.03)
    assert len(np.unique(np.concatenate([a, b]).reshape(-1, 40), axis=0)) == 200


def test_softmax_at_the_extremes():
    x = sk.pack([[1000.0, 999.0], [-np.inf, 0.0], [-np.inf]])
    got = np.concatenate(sk.unpack(sk.softmax(x)))
    assert_close(got, np.array([0.7310586, 0.2689414, 0, 1, 0]))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("time", [None, 12])
def test_concatenate_has_room_for_any_lengths(seed, time):
    rng = np.random.default_rng(seed)
    a, b = (
        [rng.integers(9, size=n).tolist() for n in rng.permutation([6, 5, 1, 0, 0])] for _ in "ab"
    )
    parts = [sk.pack(a, rows=2, time=6), sk.pack(b, rows=2, time=6)]
    joined = sk.concatenate(parts, time=time)
    sk.check(joined)
    assert lists(joined) == [s + t for s, t in zip(a, b, strict=True)]


def test_under_jit_what_cannot_be_done_is_nan():
    x = sk.pack([[1.0, 2.0], [3.0]])

    def sums(function, *args):
        return sk.pool(jax.jit(function)(x, *args), "sum")

    np.testing.assert_array_equal(sums(lambda x: sk.slice(x, 0, 2)), [3, NAN])
    np.testing.assert_array_equal(sums(lambda x: sk.concatenate([x, x], time=3)), [NAN, 6])
    copies = sums(lambda x, n: sk.repeat(x, n, num_segments=2), jnp.array([2, 1]))
    assert np.isnan(copies).all()
    copies = sums(lambda x, n: sk.repeat(x, n, num_segments=4), jnp.array([1, 2]))
    assert copies.tolist() == [3, 3, 3, 0]


def attention_case():
    rng = np.random.default_rng(0)
    return [
        [rng.normal(size=(n, 2, 4)).astype(np.float32) for n in ns] for ns in [(1, 3, 2), (4, 1, 3)]
    ]


@pytest.mark.variants(1)
@pytest.mark.parametrize("causal", [False, True])
def test_attention_between_independently_packed_batches(causal):
    qs, ks = attention_case()
    want = [
        jax.nn.dot_product_attention(q, k, 2 * k, is_causal=causal)
        for q, k in zip(qs, ks, strict=True)
    ]
    queries, keys, values = sk.pack(qs), sk.pack(ks), sk.pack([2 * k for k in ks], rows=1)
    assert_close(sk.unpack(sk.attend(queries, keys, values, causal=causal)), want)

    mask = jax.jit(sk.attention_mask, static_argnames="causal")(queries, keys, causal=causal)
    q, k = queries.to_row(), keys.to_row()
    got = jax.nn.dot_product_attention(q.values, k.values, 2 * k.values, mask=mask)
    assert_close(sk.unpack(q.with_values(got)), want)


def test_a_mask_by_row_serves_self_attention():
    qs, ks = attention_case()
    x = sk.pack(qs)
    got = jax.nn.dot_product_attention(*[x.values] * 3, mask=sk.attention_mask(x, x, by_row=True))
    assert_close(sk.unpack(x.with_values(got)), [jax.nn.dot_product_attention(q, q, q) for q in qs])
    with pytest.raises(ValueError, match=r"Sequence \d is in row.*by_row"):
        sk.attention_mask(x, sk.pack(ks), by_row=True)


def test_the_rank_table_puts_empty_sequences_before_unused_ids():
    x = sk.Ragged([[1, 2, 3, 4]], [[4, 1, 1, 3]], [False, True, True, True, True])
    table = jax.jit(sk.rank_table)(x)
    assert table.index.tolist() == [1, 3, 4, 2, 0]
    assert (table.lengths.tolist(), table.live.tolist()) == ([2, 1, 1, 0, 0], [3, 1, 0, 0])
    states = {"h": jnp.arange(5)}
    assert_close(table.from_rank(table.to_rank(states)), states, 0)
    assert lists(table.to_rank(x)) == [[2, 3], [4], [1], []]
    assert lists(table.from_rank(table.to_rank(x))) == lists(x)
    assert jax.jit(table.shrink)(jnp.full(5, NAN), 1)[1:].tolist() == [0] * 4


X, IDS = sk.pack([[[1.0], [2.0]], [[3.0]]]), sk.pack([[0, 1], [1]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sk.pool(X, "average"), "mode is 'average'.*'mean'"),
        (lambda: sk.pool(IDS, "max", empty=-np.inf), "empty is -inf.*int32"),
        (lambda: sk.pool(X, "max", empty=jnp.zeros(2)), r"empty has shape \(2,\)"),
        (lambda: sk.shift(IDS, fill=0.5), "fill is 0.5"),
        (lambda: sk.lookup(jnp.ones(3), X), "ids.values has dtype float32"),
        (lambda: sk.softmax(IDS), "floats are needed"),
        (lambda: sk.dropout(X, 1.0, key=jax.random.key(0)), "rate is 1.0"),
        (lambda: sk.expand(jnp.ones(3), X), r"values has shape \(3,\).*num_segments"),
        (lambda: sk.slice(X, 1, 1), "within sequence 1, which has 1 steps"),
        (lambda: sk.slice(X, -1), "start=-1"),
        (lambda: sk.repeat(X, [1, -1]), r"counts\[1\] is -1"),
        (lambda: sk.repeat(X, 2, num_segments=3), "Pass 4 or more"),
        (lambda: jax.jit(sk.repeat)(X, jnp.ones(2, int)), "Pass num_segments"),
        (lambda: sk.concatenate([X, IDS]), r"parts\[1\] has steps of int32"),
        (lambda: sk.concatenate([X, sk.pack([[[1.0]]])]), "same num_segments"),
        (lambda: sk.concatenate([X, X], time=3), "over time=3"),
        (lambda: sk.context_conv(X, jnp.ones((3, 2))), r"\[window, inputs, outputs\]"),
        (lambda: sk.attend(X, X, sk.slice(X, 1)), r"values.lengths\[0\] is 1"),
        (lambda: sk.rank_table(X).to_rank(jnp.ones(3)), r"states has shape \(3,\)"),
        (lambda: sk.rank_table(X).to_steps(X, 1), "over time=1"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_the_largest_unsigned_id_is_an_id():
    x = sk.pack([np.uint32([2**32 - 1, 7])])
    assert sk.edit_distance(x, x).tolist() == [0]


def test_a_flax_module_that_draws_numbers_is_told_of_dropout():
    nnx = flax_nnx()
    with pytest.raises(TypeError, match=r"sk\.dropout"):
        sk.pack([np.ones((3, 2))]).map(nnx.Dropout(0.5, rngs=nnx.Rngs(0)))


def test_long_sequences_are_summed_by_blocks_with_their_ends_and_without_padding():
    rng, lengths = np.random.default_rng(0), (300, 0, 31, 64, 200)
    data = [np.float32(rng.integers(9, size=(n, 2))) for n in lengths]
    x = lay_out(data, layout_ids("scattered", lengths, 2, 400), padding=np.nan)
    total, pull_back = jax.vjp(lambda values: sk.pool(x.with_values(values), "sum"), x.values)
    assert total.tolist() == [each.sum(axis=0).tolist() for each in data]
    assert (pull_back(jnp.ones_like(total))[0] == x.mask[..., None].astype(float)).all()


@pytest.mark.parametrize("rows", [2, 5])
@pytest.mark.parametrize("depthwise", [False, True])
def test_a_strided_convolution_is_pytorchs(depthwise, rows):
    torch, rng = pytest.importorskip("torch"), np.random.default_rng(0)
    data = [np.float32(rng.normal(size=(n, 2))) for n in (9, 1, 4, 12, 7)]
    kernel = np.float32(rng.normal(size=(5, 2) if depthwise else (5, 2, 3)))
    weight = torch.tensor(kernel.T[:, None] if depthwise else kernel.T)
    options = {"stride": 3, "padding": 2, "groups": 1 + depthwise}
    want = [torch.conv1d(torch.tensor(s.T), weight, **options).numpy().T for s in data]
    assert_close(sk.unpack(sk.context_conv(sk.pack(data, rows=rows), kernel, stride=3)), want)
