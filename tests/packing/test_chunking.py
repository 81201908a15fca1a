import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from tests.helpers import assert_close, lists, randomised, sum_cell

KEY = jax.random.key(0)
STREAM = sk.Ragged.from_padded([[1.0, 2.0, 3.0, 4.0]])


def sums(x, initial_state=0.0, **options):
    return sk.dynamic_rnn(sum_cell, x, initial_state=initial_state, **options)


@pytest.mark.parametrize("dtype", [bool, int, float])
@pytest.mark.parametrize(("name", "flags"), [("reset", [1, 0, 1, 0]), ("done", [0, 1, 0, 0])])
@pytest.mark.parametrize("size", [4, 2, 1])
def test_reset_is_before_and_done_is_after_in_chunks_of_any_size(name, flags, dtype, size):
    state, outputs = 0.0, []
    for t in range(0, 4, size):
        chunk = sk.Ragged.from_padded(STREAM.values[:, t : t + size])
        state, y = sums(chunk, state, **{name: np.array([flags[t : t + size]], dtype)})
        outputs += y.values[0].tolist()
    assert (outputs, state.tolist()) == ([1, 3, 3, 7], [7])


def test_flags_at_the_ends_of_sequences_that_share_a_row():
    x = sk.pack([[1.0, 2.0], [3.0]], rows=1, time=4)
    state, y = sums(x, [10.0, 20.0], done=[[0, 1, 0, 7]], with_states=True)
    assert (state.tolist(), y.values[0].tolist()) == ([0, 23], [[11, 13, 23, 0]])
    assert y.values[1].tolist() == [[11, 0, 23, 0]]
    state, y = sums(x, [10.0, 20.0], reset=[[0, 0, 1, 1]])
    assert (state.tolist(), lists(y)) == ([13, 3], [[11, 13], [3]])


@pytest.mark.parametrize("flags", [{"reset": [[0, 1]]}, {"done": [[1, 0]]}])
def test_a_nan_does_not_survive_a_reset(flags):
    assert sums(sk.pack([[np.nan, 2.0]]), **flags)[0].tolist() == [2]


@pytest.mark.variants(1)
@pytest.mark.parametrize("cell", [sk.LSTM, sk.GRU])
@pytest.mark.parametrize("name", ["reset", "done"])
def test_whole_chunked_and_stepwise_runs_of_a_stack_agree(cell, name):
    rnn = randomised(sk.StackedRNN.init(KEY, 3, 2, num_layers=2, cell=cell))
    values, start = randomised((jnp.zeros((3, 6, 3)), rnn.zero_state(3)))
    flags = np.random.default_rng(0).random((3, 6)) < 0.4

    def chunked(size, rnn):
        def chunk(state, inputs):
            x = sk.Ragged.from_padded(inputs[0])
            state, y = rnn(x, initial_state=state, **{name: inputs[1]})
            return state, y.values

        pieces = [jnp.stack(jnp.split(a, 6 // size, axis=1)) for a in (values, flags)]
        state, ys = jax.lax.scan(chunk, start, pieces)
        return state, jnp.concatenate(ys, axis=1)

    def stepwise(_, rnn):
        def zeroed(state, flag):
            return jax.tree.map(lambda a: jnp.where(flag[:, None], 0, a), state)

        def step(state, inputs):
            state = zeroed(state, inputs[1]) if name == "reset" else state
            state, y = jax.vmap(rnn.step)(state, inputs[0])
            return zeroed(state, inputs[1]) if name == "done" else state, y

        state, ys = jax.lax.scan(step, start, (values.swapaxes(0, 1), flags.T))
        return state, ys.swapaxes(0, 1)

    def with_gradient(run, size):
        def loss(rnn):
            results = run(size, rnn)
            return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(results)), results

        return jax.jit(jax.grad(loss, has_aux=True))(rnn)

    want = with_gradient(stepwise, 1)
    for size in (6, 2):
        assert_close(with_gradient(chunked, size), want)


FLAGS = np.zeros((1, 4), bool)
VECTORS = STREAM.with_values(STREAM.values[..., None])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sums(STREAM, reset=FLAGS, done=FLAGS), "Both reset and done"),
        (lambda: sums(STREAM, reset=FLAGS, reverse=True), "reset was given with reverse"),
        (lambda: sums(STREAM, done=FLAGS, reverse=True), "done was given with reverse"),
        (lambda: sums(STREAM, done=FLAGS.T), r"done has shape \(4, 1\)"),
        (lambda: sums(STREAM, reset=[[0, 0.5, 0, 0]]), r"reset\[0, 1\] is 0.5"),
        (
            lambda: sk.StackedRNN.init(KEY, 1, 1, direction="bidirectional")(VECTORS, done=FLAGS),
            'done is for streams.*direction="forward"',
        ),
    ],
)
def test_what_makes_no_sense_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()
