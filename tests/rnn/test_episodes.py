"""What reinforcement learning needs: flags in any form, learned restarts, and returns."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from tests.helpers import assert_close, lists, randomised, sum_cell

X = sk.pack([[1.0, 2.0, 3.0, 4.0]])


def sums(x, initial_state=0.0, **options):
    return sk.dynamic_rnn(sum_cell, x, initial_state=initial_state, **options)


def linear(x, **options):
    return sk.linear_recurrence(1, x, **options)


@pytest.mark.parametrize("run", [sums, linear])
@pytest.mark.parametrize("dtype", [bool, np.int32, np.uint8])
def test_flags_as_a_ragged_in_a_layout_of_their_own(run, dtype):
    x = sk.pack([[1.0, 2.0, 3.0], [4.0, 5.0]])
    done = sk.pack([np.array(flags, dtype) for flags in ([0, 1, 0], [1, 0])], rows=1)
    for call in (run, jax.jit(run)):
        assert lists(call(x, done=done)[1]) == [[1, 3, 3], [4, 5]]


def test_flags_of_other_lengths_or_values():
    short = sk.pack([[0, 1, 0]])
    with pytest.raises(ValueError, match=r"done.lengths\[0\] is 3"):
        sums(X, done=short)
    with pytest.raises(ValueError, match=r"reset\[0, 1\] is 2"):
        sums(X, reset=sk.pack([[0, 2, 0, 0]]))
    assert np.isnan(jax.jit(sums)(X, done=short)[0]).all()


@pytest.mark.parametrize("run", [sums, linear])
def test_reset_to(run):
    state, y = run(X, initial_state=10.0, reset=[[0, 0, 1, 0]], reset_to=10)
    assert (state.tolist(), lists(y)) == ([17], [[11, 13, 13, 17]])
    state, y = run(X, done=[[1, 0, 0, 1]], reset_to=[20.0])
    assert (state.tolist(), lists(y)) == ([20], [[1, 22, 25, 29]])
    grad = jax.grad(lambda h: run(X, reset=[[1, 0, 1, 0]], reset_to=h)[1].values.sum())
    assert grad(0.0) == 4


def test_with_states_shows_the_state_after_done():
    _, y = sums(X, done=[[0, 1, 0, 0]], reset_to=10, with_states=True)
    assert [leaf.tolist() for leaf in y.values] == [[[1, 3, 13, 17]], [[1, 10, 13, 17]]]


def test_a_stack_restarts_each_layer_as_a_new_sequence_would_start():
    rnn = sk.StackedRNN.init(jax.random.key(0), 2, 8, num_layers=2)
    x, start = sk.pack([randomised(jnp.zeros((5, 2)))]), randomised(rnn.zero_state(1))
    state, _ = rnn(x, done=[[0, 0, 1, 0, 0]], reset_to=start)
    assert_close(state, rnn(sk.slice(x, 3), initial_state=start)[0])
    ones = jax.tree.map(jnp.ones_like, start)
    assert_close(rnn(x, done=[[0, 0, 0, 0, 1]], reset_to=1)[0], ones)
    with pytest.raises(ValueError, match=r"reset_to.h has shape \(8,\)"):
        rnn(x, done=x.mask, reset_to=rnn.zero_state())


def test_generalised_advantage_estimation():
    rng, gamma, smoothing = np.random.default_rng(0), 0.9, 0.8
    r, v = rng.normal(size=(2, 3, 9)).astype(np.float32)
    ended, last = rng.random((3, 9)) < 0.3, rng.normal(size=3).astype(np.float32)
    following, want, advantage = np.column_stack([v[:, 1:], last]), np.zeros_like(r), 0
    errors = r + gamma * following * ~ended - v
    for t in reversed(range(9)):
        want[:, t] = advantage = errors[:, t] + gamma * smoothing * ~ended[:, t] * advantage
    errors = sk.Ragged.from_padded(errors)
    for flags in ({"done": ended}, {"reset": np.roll(ended, 1, axis=1)}):
        _, got = sk.linear_recurrence(gamma * smoothing, errors, reverse=True, **flags)
        assert_close(got.values, want)


def test_no_imaginary_part_is_dropped():
    zeros = sk.pack([[0.0, 0.0]])
    state, y = sk.linear_recurrence(sk.pack([[1.0, 1.0]]), zeros, initial_state=1j)
    assert (state.tolist(), lists(y)) == ([1j], [[1j, 1j]])
    assert sk.linear_recurrence(1j, zeros, initial_state=1)[0].tolist() == [-1]
    half = sk.pack([np.ones((1, 1), np.float16)])
    assert sk.context_conv(half, jnp.full((1, 1, 1), 1j)).values.item() == 1j
    gru = sk.GRU.init(jax.random.key(0), 1, 1)
    for call in (
        lambda: sk.dynamic_rnn(gru, half, initial_state=jnp.full((1, 1), 1j)),
        lambda: sums(zeros, done=[[1, 0]], reset_to=1j),
        lambda: sk.shift(zeros, fill=1j),
        lambda: sk.pool(zeros, "mean", empty=1j),
    ):
        with pytest.raises(TypeError, match="is complex"):
            call()
