import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.tree_util import Partial

import seqkit as sk
from tests import reference
from tests.helpers import (
    assert_close,
    equations,
    has_native,
    lists,
    randomised,
    sum_cell,
    temp_bytes,
)

KEY = jax.random.key(0)
CELLS = {
    "lstm": functools.partial(sk.LSTM.init, KEY),
    "peepholes": functools.partial(sk.LSTM.init, KEY, peepholes=True),
    "gru": functools.partial(sk.GRU.init, KEY),
    "lstm_layer_norm": functools.partial(sk.LSTM.init, KEY, layer_norm=True),
    "gru_layer_norm": functools.partial(sk.GRU.init, KEY, layer_norm=True, reset_after=False),
    "gru_reset_before": functools.partial(sk.GRU.init, KEY, reset_after=False),
}


def sums(x, initial_state=0.0, **options):
    return sk.dynamic_rnn(sum_cell, x, initial_state=initial_state, **options)


def random_batch(lengths, width=3, **shape):
    rng = np.random.default_rng(0)
    return sk.pack([rng.normal(size=(n, width)).astype(np.float32) for n in lengths], **shape)


def gradient(**options):
    def loss(cell, values, x):
        state, y = sk.dynamic_rnn(cell, x.with_values(values), **options)
        return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves((state, y.values)))

    return jax.value_and_grad(loss, (0, 1))


def test_reverse():
    padded = sk.Ragged.from_padded([[1.0, 2.0, 3.0, 9.0]], [3])
    assert sums(padded, reverse=True)[1].values.tolist() == [[6, 5, 3, 0]]
    assert lists(sums(sk.pack([[1, 2, 3], [4, 5]], rows=1), 0, reverse=True)[1]) == [
        [6, 5, 3],
        [9, 5],
    ]


@pytest.mark.parametrize("junk", [99, np.nan])
def test_junk_in_padding(junk):
    x = sk.Ragged.from_padded([[1.0, 2.0, junk]], [2])
    state, y = sums(x)
    assert (y.values.tolist(), state.tolist()) == ([[1, 3, 0]], [3])
    assert jax.grad(lambda v: sums(x.with_values(v))[1].values.sum())(x.values).tolist() == [
        [2, 1, 0]
    ]


def test_states_in_a_shared_row():
    assert sums(sk.pack([[1, 1, 1], [2, 2]], rows=1), [10, 20])[0].tolist() == [13, 24]
    assert sums(sk.pack([[1, 2], [], [3]], rows=1), 7)[0].tolist() == [10, 7, 10]
    assert lists(sums(sk.pack([[np.nan, 1], [2, 3]], rows=1))[1])[1] == [2, 5]


def test_second_derivative():
    def final(w):
        x = sk.pack([[1.0, 0.0, 0.0]])
        return sk.dynamic_rnn(lambda h, x: (w * h + x, None), x, initial_state=0)[0][0]

    assert jax.grad(jax.grad(final))(0.7) == 2


def test_reverse_over_reverse_second_derivatives_of_a_built_in_cell():
    cell, x = randomised(CELLS["peepholes"](3, 2)), random_batch([3])

    def penalty_gradient(run):
        return jax.jit(jax.grad(lambda c: optax.tree.norm(jax.grad(lambda c: run(c).sum())(c))))(
            cell
        )

    want = penalty_gradient(lambda c: reference.loop(c, c.zero_state(), x.values[0])[1])
    assert_close(penalty_gradient(lambda c: sk.dynamic_rnn(c, x)[1].values), want)


def test_the_grus_second_bias():
    cell = sk.GRU(jnp.zeros((1, 3)), jnp.zeros((1, 3)), jnp.zeros(3), jnp.array([2.0]))
    assert cell(jnp.zeros(1), jnp.zeros(1))[0].item() == pytest.approx(0.380797)


def test_init():
    lstm = sk.LSTM.init(KEY, 3, 5)
    assert lstm.bias.reshape(4, 5).tolist() == [[0] * 5, [1] * 5, [0] * 5, [0] * 5]
    for cell in (lstm, sk.GRU.init(KEY, 3, 5)):
        assert_close(cell.recurrent_kernel @ cell.recurrent_kernel.T, jnp.eye(5))


def test_an_activation_may_be_a_function():
    named, x = randomised(CELLS["lstm"](3, 2)), random_batch([3, 2])
    given = sk.LSTM(*jax.tree.leaves(named), None, jax.nn.sigmoid, jnp.tanh, lambda c: jnp.tanh(c))
    assert_close(gradient()(given, x.values, x), gradient()(named, x.values, x))


def test_pytrees_integers_and_keys_pass_through_a_function():
    def cell(state, x):
        key, own = jax.random.split(state["key"])
        state = {"key": key, "count": state["count"] + 1, "total": state["total"] + x["a"] * x["b"]}
        return state, (state["count"], jax.random.uniform(own))

    keys = jax.random.split(KEY, 3)
    x = sk.pack([{"a": s, "b": s} for s in ([1.0, 2.0], [], [3.0])], rows=1)
    state, y = sk.dynamic_rnn(cell, x, initial_state={"key": keys, "count": 0, "total": 0})
    assert (state["count"].tolist(), state["total"].tolist()) == ([2, 0, 1], [5, 0, 9])
    assert state["key"][1] == keys[1]
    assert y.values[0].tolist() == [[1, 2, 1]]
    assert y.values[1][0, 2] == jax.random.uniform(jax.random.split(keys[2])[1])


def test_every_state_on_request():
    cell, x = randomised(CELLS["lstm"](3, 2)), random_batch([3, 0, 2], rows=1, time=6)
    final, y = sk.dynamic_rnn(cell, x, with_states=True)
    outputs, states = y.values
    assert_close(states.h, outputs, 0)
    assert_close(sk.pool(y.with_values(states), "last"), final, 0)


@pytest.mark.variants(1)
@pytest.mark.core
@pytest.mark.parametrize(
    "options", [{}, {"unroll": 3}, {"remat": 1}, {"remat": 5}, {"shrink": True}]
)
def test_options_change_no_result(options):
    cell = randomised(CELLS["lstm"](3, 6))
    x = random_batch([70, 3, 0, 40, 9, 1], rows=6)
    got, want = (jax.jit(gradient(**o))(cell, x.values, x) for o in (options, {"kernel": "scan"}))
    if not options and has_native():  # Or "auto" would be the scan, and be compared with itself.
        assert sk.which_kernel(cell, x).kernel == "native"
    assert_close(got, want)


@pytest.mark.core
def test_4097_steps_in_blocks_of_64():
    cell, x = randomised(CELLS["gru"](3, 2)), random_batch([4097, 100])
    got, want = (jax.jit(gradient(remat=r))(cell, x.values, x) for r in (64, None))
    assert_close(got, want, 1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_remat_needs_a_third_of_the_memory_at_16384_steps(kind):
    cell = CELLS[kind](64, 64)
    x = jax.eval_shape(lambda: sk.Ragged.from_padded(jnp.zeros((8, 16384, 64))))
    lean, full = (
        temp_bytes(gradient(remat=r, kernel="scan"), cell, x.values, x) for r in (64, None)
    )
    assert lean <= full / 3


@pytest.mark.exhaustive
def test_shrink_needs_half_the_memory():
    cell = CELLS["lstm"](128, 128)
    x = jax.eval_shape(lambda: sk.Ragged.from_padded(jnp.zeros((64, 1024, 128))))
    lean, full = (
        temp_bytes(gradient(shrink=s, kernel="scan"), cell, x.values, x) for s in (True, False)
    )
    assert lean <= full / 2


def test_shrink_really_skips_rows():
    seen = []

    def cell(h, x):
        jax.debug.callback(seen.append, x)
        return sum_cell(h, x)

    x = sk.Ragged.from_padded(jnp.ones((8, 8)), [1, 2, 0, 6, 1, 1, 2, 1])
    state, _ = sk.dynamic_rnn(cell, x, initial_state=0, shrink=True, remat=2)
    jax.effects_barrier()
    assert state.tolist() == x.lengths.tolist()
    assert len(seen) == 2 * (8 + 4 + 4 + 0)


@pytest.mark.parametrize("kind", CELLS)
@pytest.mark.parametrize("rate", [0, 0.5])
def test_only_the_recurrent_product_stays_in_the_loop(kind, rate):
    cell, x = CELLS[kind](3, 2), random_batch([4, 4])
    traced = jax.jit(gradient(recurrent_dropout=rate, key=KEY, kernel="scan")).trace(
        cell, x.values, x
    )
    found = [inside for e, inside in equations(traced.jaxpr) if e.primitive.name == "dot_general"]
    in_loop = [inside for inside in found if inside.count("scan") == 2]
    assert len(in_loop) == 2 * len(cell.recurrent_kernels())


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.core
def test_half_precision_keeps_c_and_weight_gradients_in_float32(dtype):
    """With every gate open, ``c`` counts the steps, which neither half format can do."""
    cell = sk.LSTM(jnp.zeros((1, 4)), jnp.zeros((1, 4)), jnp.ones(4), None, "identity", "identity")
    x = sk.Ragged.from_padded(jnp.zeros((1, 3001, 1), dtype))
    state, y = sk.dynamic_rnn(cell, x)
    assert (state.c.item(), state.c.dtype) == (3001, jnp.float32)
    assert state.h.dtype == y.values.dtype == dtype
    grads = jax.grad(lambda cell: sk.dynamic_rnn(cell, x)[0].c.sum())(cell)
    assert grads.recurrent_kernel.dtype == jnp.float32


@pytest.mark.parametrize("kind", ["lstm", "gru", "gru_layer_norm"])
def test_recurrent_dropout_has_one_mask_for_each_sequence(kind):
    """Of the 8 possible masks, exactly one explains each sequence, and they are not all alike."""
    cell = randomised(CELLS[kind](3, 3))
    steps = random_batch([5]).values[0]
    x, start = sk.pack([steps] * 6, rows=1), randomised(cell.zero_state())
    initial = jax.tree.map(lambda a: jnp.stack([a] * 6), start)
    _, y = sk.dynamic_rnn(cell, x, initial_state=initial, recurrent_dropout=0.5, key=KEY)

    def with_mask(mask):
        step = functools.partial(reference.STEPS[type(cell)], cell, mask=mask)
        return jax.lax.scan(step, start, steps)[1]

    candidates = jax.vmap(with_mask)(jnp.array(list(itertools.product([0.0, 2.0], repeat=3))))
    matches = np.array([np.abs(candidates - s[None]).max((1, 2)) < 1e-4 for s in sk.unpack(y)])
    assert matches.any(axis=1).all()
    assert len(set(matches.argmax(axis=1))) > 1
    assert_close(sk.dynamic_rnn(cell, x, recurrent_dropout=0.5), sk.dynamic_rnn(cell, x), 0)


def test_a_users_cell_gets_the_same_results_whatever_it_adds_to_its_product():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Leaky(sk.Cell):
        input_kernel: jax.Array
        recurrent_kernel: jax.Array
        bias: jax.Array
        leak: jax.Array

        def step(self, h, projected, recurrent):
            h = jnp.tanh(recurrent(h * projected, plus=projected + self.leak * h))
            return h, 2 * h

    cell = randomised(Leaky(jnp.zeros((3, 2)), jnp.zeros((2, 2)), jnp.zeros(2), jnp.zeros(2)))
    x = random_batch([4, 2], rows=1)

    def by_steps(cell, values, x):
        return gradient(initial_state=jnp.zeros((2, 2)))(Partial(Leaky.__call__, cell), values, x)

    assert_close(jax.jit(gradient())(cell, x.values, x), jax.jit(by_steps)(cell, x.values, x))


@pytest.mark.exhaustive
@pytest.mark.parametrize("reverse", [False, True])
def test_parallel_and_stepwise_min_gru_agree_at_16384_steps(reverse):
    cell = randomised(sk.MinGRU.init(KEY, 3, 2))
    cell = dataclasses.replace(cell, bias=cell.bias.at[0].set(-8))
    x = random_batch([16384, 9000, 0, 7000])
    got, want = (
        jax.jit(gradient(parallel=p, reverse=reverse))(cell, x.values, x) for p in (True, False)
    )
    assert_close(got, want, 2e-4)


def test_linear_recurrence_with_resets_and_initial_states():
    b = sk.pack([[1.0, 2.0, 3.0, 4.0], [], [5.0]], rows=1)
    ones = b.with_values(jnp.ones((1, 5)))
    for flags in ({"reset": [[0, 0, 1, 0, 0]]}, {"done": [[0, 1, 0, 0, 0]]}):
        state, y = sk.linear_recurrence(ones, b, initial_state=10, **flags)
        assert (state.tolist(), lists(y)) == ([7, 10, 15], [[11, 13, 3, 7], [], [15]])


def test_stacked_dropout_is_between_layers_and_needs_a_key():
    x = random_batch([4, 3])
    one, two = (sk.StackedRNN.init(KEY, 3, 8, num_layers=n, dropout=0.5) for n in (1, 2))
    assert_close(one(x, key=KEY), one(x), 0)
    (plain, _), (dropped, y) = two(x), two(x, key=KEY)
    assert_close(dropped[0], plain[0], 0)
    assert not np.allclose(dropped[1].h, plain[1].h)
    assert_close(sk.unpack(two(random_batch([4, 3], rows=1), key=KEY)[1]), sk.unpack(y))


def test_a_third_alternating_layer_runs_forward_again():
    rnn = randomised(sk.StackedRNN.init(KEY, 3, 2, num_layers=3, direction="alternating"))
    x = random_batch([4])
    assert_close(rnn(x)[1].values[0], reference.stack(rnn, x.values[0])[1])


LSTM, GRU, X = CELLS["lstm"](3, 2), CELLS["gru"](3, 2), random_batch([2, 1])
MIN_GRU = sk.MinGRU.init(KEY, 3, 2)
H, BOTH = jnp.zeros((2, 2)), sk.StackedRNN.init(KEY, 3, 2, direction="bidirectional")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sk.dynamic_rnn(LSTM, sk.pack([[1]])), "dtype int32.*sk.lookup"),
        (lambda: sk.dynamic_rnn(LSTM, random_batch([1], 4)), r"\(1, 1, 4\).*input_size"),
        (lambda: sk.dynamic_rnn(LSTM, X, initial_state=(H, H)), "Pass sk.LSTMState"),
        (lambda: sk.dynamic_rnn(GRU, X, initial_state=H[0]), r"initial_state has shape \(2,\)"),
        (lambda: sk.dynamic_rnn(sum_cell, X), "initial_state is None"),
        (lambda: sums(X, jnp.zeros(3)), r"initial_state has shape \(3,\)"),
        (lambda: sums(X, 0.0), r"turned a state of shape \(\) into shape \(3,\)"),
        (lambda: sk.dynamic_rnn(lambda h, x: h, X, initial_state=0), "Return a pair"),
        (lambda: sk.dynamic_rnn(sk.LSTM, X), "class.*init"),
        (lambda: sk.dynamic_rnn(LSTM, X, kernel="fused"), 'kernel="scan"'),
        (lambda: sk.dynamic_rnn(LSTM, X, parallel=True), "not linear"),
        (lambda: sk.dynamic_rnn(MIN_GRU, X, parallel=True, remat=2), "there is no loop"),
        (lambda: sk.dynamic_rnn(MIN_GRU, X, recurrent_dropout=0.1), "no recurrent product"),
        (lambda: sk.linear_recurrence(random_batch([2, 1], 2), X), r"a has steps \(2,\)"),
        (lambda: sk.dynamic_rnn(LSTM, X, remat=True), "remat is True"),
        (lambda: sk.dynamic_rnn(LSTM, X, unroll=0), "unroll is 0"),
        (lambda: LSTM(LSTM.zero_state(2), X.values[0]), "vmap"),
        (lambda: sk.LSTM(*jax.tree.leaves(GRU)[:3])(H, H), r"recurrent_kernel.*4 \* hidden"),
        (lambda: sk.GRU(*jax.tree.leaves(GRU), reset_after=False)(H, H), "recurrent_bias"),
        (lambda: sk.LSTM.init(KEY, 3, 2, activation="gelu"), "activation is 'gelu'"),
        (lambda: sk.GRU.init(KEY, 3, 2, update="swap"), "update is 'swap'"),
        (lambda: sk.StackedRNN.init(KEY, 3, 2, direction="both"), "direction is 'both'"),
        (lambda: sk.StackedRNN.init(KEY, 3, 2, cell="gru"), "cell class"),
        (lambda: BOTH(X, initial_state=LSTM.zero_state(2)), "a tuple of 2 states"),
        (lambda: BOTH(X, reverse=True), "option is 'reverse'"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
