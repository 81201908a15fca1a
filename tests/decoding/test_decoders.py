import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

import seqkit as sk
from tests.helpers import assert_close, lists, randomised

KEY, END, START = jax.random.key(0), 0, jnp.array([1, 2])
RNN = randomised(sk.StackedRNN.init(KEY, 3, 3, num_layers=2), scale=1)
STATE = randomised(RNN.zero_state(2), 1)


@jax.jit
def step(state, token):
    state, y = RNN.step(state, jax.nn.one_hot(token, 3, dtype=jnp.float32))
    return state, 3 * y


def score(example, tokens):
    state, total = jax.tree.map(lambda a: a[example], STATE), 0.0
    for previous, token in itertools.pairwise([int(START[example]), *tokens]):
        state, logits = step(state, previous)
        total += float(jax.nn.log_softmax(logits)[token])
    return total


def with_end(found):
    return [s + [END] * bool(f) for s, f in zip(lists(found.tokens), found.finished, strict=True)]


def test_greedy_takes_the_likeliest_token_until_the_end():
    found = jax.jit(lambda s: sk.greedy_decode(step, s, START, max_length=4, end=END))(STATE)
    for i, got in enumerate(with_end(found)):
        want = []
        while len(want) < 4 and END not in want:
            want.append(max(range(3), key=lambda token: score(i, [*want, token])))
        assert got == want
        assert found.scores[i] == pytest.approx(score(i, want), abs=1e-5)


@pytest.mark.parametrize("penalty", [0.0, 1.0])
def test_a_wide_beam_equals_exhaustive_search(penalty):
    options = {"beam_size": 16, "max_length": 4, "length_penalty": penalty, "num_best": 5}
    found = jax.jit(lambda s: sk.beam_search(step, s, START, end=END, **options))(STATE)
    bodies = [list(s) for n in range(5) for s in itertools.product([1, 2], repeat=n)]
    everything = [s + [END] * (len(s) < 4) for s in bodies]
    for i in range(2):
        ranked = sorted(((score(i, s) / len(s) ** penalty, s) for s in everything), reverse=True)
        assert with_end(found)[5 * i : 5 * i + 5] == [s for _, s in ranked[:5]]
        assert_close(found.scores[5 * i : 5 * i + 5], np.array([value for value, _ in ranked[:5]]))


def test_results_that_do_not_exist_are_unused_ids():
    found = sk.beam_search(step, STATE, START, beam_size=4, max_length=1, num_results=4)
    assert found.tokens.segment_mask.tolist() == [True, True, True, False] * 2


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [1, 3, 6]),
        ({"temperature": 0.5}, [1, 9, 36]),
        ({"top_k": 2}, [0, 3, 6]),
        ({"top_p": 0.7}, [0, 3, 6]),
        ({"top_p": 0.7, "temperature": 0.5}, [0, 0, 1]),
        ({"top_p": 0.65, "top_k": 2}, [0, 0, 1]),
        ({"top_p": 1.0}, [1, 3, 6]),
    ],
)
def test_samples_follow_the_distribution(options, weights):
    logits = jnp.log(jnp.array([0.1, 0.3, 0.6]))
    draw = functools.partial(
        sk.sample_decode, lambda s, _: (s, logits), (), max_length=2, **options
    )
    found = jax.jit(draw)(jnp.zeros(20_000, int), key=KEY)
    tokens, probs = np.asarray(found.tokens.values), np.divide(weights, sum(weights))
    pairs = np.bincount(3 * tokens[:, 0] + tokens[:, 1], minlength=9) / len(tokens)
    np.testing.assert_allclose(pairs, np.outer(probs, probs).ravel(), atol=0.01)
    assert_close(found.scores, logits[tokens].sum(1))


SEARCHES = [
    sk.greedy_decode,
    functools.partial(sk.beam_search, beam_size=2),
    functools.partial(sk.sample_decode, key=KEY, top_k=1),
]


@pytest.mark.parametrize("search", SEARCHES)
def test_a_nan_stays_in_its_example_and_shard_map_works(search):
    def run(state, start):
        found = search(step, state, start, max_length=3, end=END)
        return found.tokens.values, found.scores

    split = PartitionSpec("data")
    mesh = Mesh(jax.devices("cpu")[:2], "data")
    mapped = jax.jit(jax.shard_map(run, mesh=mesh, in_specs=split, out_specs=split))
    want = jax.jit(run)(STATE, START)
    assert_close(mapped(STATE, START), want)
    tokens, scores = jax.jit(run)(jax.tree.map(lambda a: a.at[0].set(jnp.nan), STATE), START)
    assert np.isnan(scores[0])
    assert_close((tokens[1], scores[1]), (want[0][1], want[1][1]))


def test_devices_that_share_a_key_draw_what_one_device_would():
    def run(start):
        found = sk.sample_decode(lambda s, _: (s, jnp.zeros(50)), (), start, key=KEY, max_length=4)
        return found.tokens.values

    split, start = PartitionSpec("data"), jnp.zeros(4, int)
    mesh = Mesh(jax.devices("cpu")[:2], "data")
    tokens = jax.jit(jax.shard_map(run, mesh=mesh, in_specs=split, out_specs=split))(start)
    assert tokens.tolist() == jax.jit(run)(start).tolist()
    assert len(set(map(tuple, tokens.tolist()))) == 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sk.greedy_decode(step, STATE, START, max_length=2, end=3), "end is 3"),
        (lambda: sk.greedy_decode(step, STATE, [1], max_length=2), r"start has shape \(1,\)"),
        (lambda: sk.greedy_decode(step, STATE, 1, max_length=0), "max_length is 0"),
        (lambda: sk.sample_decode(step, STATE, 1, key=KEY, max_length=2, temperature=-1), "greedy"),
        (lambda: sk.sample_decode(step, STATE, 1, key=KEY, max_length=2, top_p=0), "top_p is 0"),
        (
            lambda: sk.beam_search(step, STATE, 1, beam_size=1, max_length=2, num_best=2),
            "at most",
        ),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("probs", [[0.3, 0.7], [0.7, 0.3], [0.5, 0.5]])
def test_a_beam_of_one_is_greedy(probs):
    problem = lambda s, _: (s, jnp.log(jnp.array(probs))), (), jnp.ones(1, int)
    greedy = sk.greedy_decode(*problem, max_length=5, end=END)
    assert_close(sk.beam_search(*problem, beam_size=1, max_length=5, end=END), greedy)
    assert lists(greedy.tokens) == [[1] * 5 * (probs[1] > probs[0])]


@pytest.mark.parametrize("search", SEARCHES)
def test_a_search_stops_once_every_sequence_has_ended(search):
    calls = []

    def counting_down(state, token):
        jax.debug.callback(lambda: calls.append(1))
        return state, 9 * jax.nn.one_hot(token - 1, 8)

    found = search(counting_down, (), jnp.array([7, 3]), max_length=1000, end=END)
    assert lists(found.tokens) == [[6, 5, 4, 3, 2, 1], [2, 1]]
    jax.effects_barrier()
    assert len(calls) == 7


@pytest.mark.variants(1)
@pytest.mark.parametrize("search", SEARCHES)
def test_scores_are_differentiable(search):
    def scores(state, gain):
        def scaled(*arguments):
            state, logits = step(*arguments)
            return state, gain * logits

        found = search(scaled, state, START, max_length=4, end=END)
        return found.scores.sum(), found

    def rescored(states, gain, sequences):
        total = 0
        for i, tokens in enumerate(sequences):
            state = jax.tree.map(lambda a, i=i: a[i], states)
            for previous, token in itertools.pairwise([START[i], *tokens]):
                state, logits = step(state, jnp.int32(previous))
                total += jax.nn.log_softmax(gain * logits)[token]
        return total

    grads, found = jax.jit(jax.grad(scores, (0, 1), has_aux=True))(STATE, 1.0)
    assert_close(found, scores(STATE, 1.0)[1])
    assert_close(grads, jax.grad(rescored, (0, 1))(STATE, 1.0, with_end(found)))


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("end", [None, END])
def test_the_final_state_has_read_all_but_the_last_token(search, end):
    found = jax.jit(lambda s: search(step, s, START, max_length=3, end=end, with_state=True))(STATE)
    tokens, scores, finished = found
    assert (tokens, scores, finished) == (found.tokens, found.scores, found.finished)
    for i, sequence in enumerate(with_end(found)):
        state = jax.tree.map(lambda a, i=i: a[i], STATE)
        for token in [START[i], *sequence[:-1]]:
            state, _ = step(state, jnp.int32(token))
        assert_close(
            jax.tree.map(lambda a, i=i: a[i], (found.state, found.last)), (state, sequence[-1])
        )
    assert search(step, STATE, START, max_length=3).state is None


@pytest.mark.parametrize("search", SEARCHES)
def test_any_of_several_tokens_ends_a_sequence_and_it_stays_finished(search):
    def counting(state, token):
        return state + 1, 9 * jax.nn.one_hot(token + 1, 12)

    options = {"max_length": 3, "end": [3, 9], "with_state": True}
    first = search(counting, jnp.zeros(3), jnp.array([1, 4, 7]), **options)
    assert (lists(first.tokens), first.last.tolist()) == ([[2], [5, 6, 7], [8]], [3, 7, 9])
    more = search(counting, first.state, first.last, finished=first.finished, **options)
    assert (lists(more.tokens), more.finished.tolist()) == ([[], [8], []], [True] * 3)
    assert (more.state.tolist(), more.last.tolist()) == ([2, 5, 2], [3, 9, 9])
    assert more.scores[::2].tolist() == [0, 0]


def test_a_wide_beam_with_two_ends_equals_exhaustive_search():
    options = {"beam_size": 8, "max_length": 3, "num_best": 7, "with_state": True}
    found = sk.beam_search(step, STATE, START, end=(0, 2), **options)
    everything = [[1] * 3, *([1] * n + [end] for n in range(3) for end in (0, 2))]
    want = sorted((score(0, s) for s in everything), reverse=True)
    assert_close(found.scores[:7], np.array(want))


@pytest.mark.parametrize("top_k", [None, 3])
def test_each_example_has_its_own_temperature_and_top_p_and_a_bad_one_is_nan(top_k):
    @jax.jit
    def draw(temperature, top_p):
        options = {"temperature": temperature, "top_p": top_p, "top_k": top_k, "max_length": 60}
        logits = jnp.log(jnp.array([0.2, 0.5, 0.3]))
        return sk.sample_decode(lambda s, _: (s, logits), (), jnp.ones(8, int), key=KEY, **options)

    found = draw(
        jnp.array([100, 0.001, 0, 1e-37, 1, -1, np.nan, 1]), jnp.array([1, 1, 1, 1, 0.6, 1, 1, 0])
    )
    drawn = [set(tokens) for tokens in lists(found.tokens)]
    assert drawn == [{0, 1, 2}, {1}, {1}, {1}, {1, 2}, *[{-(2**31)}] * 3]
    assert np.isnan(found.scores).tolist() == [False] * 5 + [True] * 3


def test_a_state_that_would_run_away_after_its_end_harms_no_gradient():
    def total(gain):
        def squaring(state, token):
            return gain * state**2, gain * 9 * jax.nn.one_hot(token - 1, 12) + 0 * state

        start = jnp.array([1, 11])
        return sk.greedy_decode(squaring, jnp.array([9.0, 0.5]), start, max_length=11, end=0).scores

    assert np.isfinite(total(1.0)).all()
    assert np.isfinite(jax.grad(lambda gain: total(gain).sum())(1.0))


def test_replace_keeps_the_state_and_the_last_token():
    found = sk.greedy_decode(step, STATE, START, max_length=2, with_state=True)
    other = found._replace(scores=None)
    assert (type(other), other.scores) == (sk.Decoded, None)
    assert (other.state is found.state, other.last is found.last) == (True, True)
    assert found._replace(last=7).last == 7
