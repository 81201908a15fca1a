"""What a step reads and never changes, and a key for each example."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

import seqkit as sk
from tests.helpers import assert_close, compilations, equations, lists, randomised, temp_bytes

KEY, START = jax.random.key(0), jnp.array([1, 2])
STATE, MEMORY = randomised(jnp.zeros((2, 4)), 1), randomised(jnp.zeros((2, 11, 4)), 2, scale=2)
FRAMES = sk.pack(list(np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)), rows=1)


def attending(h, token, memory):
    h = jnp.tanh(h + jax.nn.one_hot(token, 4, dtype=h.dtype))
    return h, jax.nn.softmax(memory @ h) @ memory


def carrying(state, token):
    h, logits = attending(state[0], token, state[1])
    return (h, state[1]), logits


def fused(step, state, start, *, max_length, **options):
    return sk.ctc_beam_search(FRAMES, step=step, state=state, start=start, **options)


SEARCHES = {
    "greedy": sk.greedy_decode,
    "sampling": functools.partial(sk.sample_decode, key=KEY),
    "beam": functools.partial(sk.beam_search, beam_size=3, num_best=2),
    "ctc": functools.partial(fused, beam_size=3, num_best=2),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", SEARCHES)
def test_a_context_acts_as_it_would_in_the_state(name):
    search = functools.partial(SEARCHES[name], start=START, max_length=4, end=0)
    got = jax.jit(lambda memory: search(attending, STATE, context=memory))(MEMORY)
    assert_close(got, jax.jit(lambda memory: search(carrying, (STATE, memory)))(MEMORY))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["greedy", "beam"])
def test_a_context_is_differentiable_and_works_under_shard_map(name):
    search = functools.partial(SEARCHES[name], start=1, max_length=4, end=0)

    def scores(state, memory):
        return search(attending, state, context=memory).scores

    rows, mesh = PartitionSpec("data"), Mesh(jax.devices("cpu")[:2], "data")
    mapped = jax.shard_map(scores, mesh=mesh, in_specs=rows, out_specs=rows)
    got = jax.jit(jax.grad(lambda memory: mapped(STATE, memory).sum()))(MEMORY)
    want = jax.jit(jax.grad(lambda memory: search(carrying, (STATE, memory)).scores.sum()))(MEMORY)
    assert np.abs(want).max() > 0.1
    assert_close(got, want)


def test_a_context_alone_gives_the_batch_and_a_new_one_compiles_nothing():
    step = jax.tree_util.Partial(lambda state, token, logits: (state, logits))
    decode = functools.partial(sk.greedy_decode, step, (), 0, max_length=2)
    first, second = np.eye(3, dtype=np.float32)[[2, 0]], np.eye(3, dtype=np.float32)[[1, 2]]
    assert lists(decode(context=first).tokens) == [[2, 2], [0, 0]]
    with compilations() as seen:
        assert lists(decode(context=second).tokens) == [[1, 1], [2, 2]]
    assert seen == []


@pytest.mark.exhaustive
def test_beams_do_not_copy_the_context():
    memory = jax.ShapeDtypeStruct((2, 10_000, 64), jnp.float32)

    def search(memory):
        options = {"beam_size": 8, "max_length": 4, "end": 0, "context": memory}
        return sk.beam_search(attending_widely, jnp.zeros((2, 64)), 1, **options)

    def attending_widely(h, token, memory):
        return h, jax.nn.softmax(memory @ (h + jax.nn.one_hot(token, 64))) @ memory

    assert temp_bytes(search, memory) < 2 * memory.size * 4


def reading_a_cache(state, token):
    h, logits = attending(state["h"], token, state["cache"].keys)
    return {**state, "h": h}, logits


CACHED = {"h": STATE, "cache": sk.ContextCache(MEMORY, MEMORY, START)}


@pytest.mark.parametrize("name", SEARCHES)
def test_no_loop_carries_the_keys_of_cross_attention_and_no_beam_gets_a_copy(name):
    options = {"max_length": 4, "end": 0} | ({} if name == "ctc" else {"with_state": True})
    program = jax.make_jaxpr(lambda s: SEARCHES[name](reading_a_cache, s, START, **options))(CACHED)
    for equation, _ in equations(program.jaxpr):
        shapes = [v.aval.shape for v in equation.outvars if v.aval.shape[-2:] == (11, 4)]
        assert not any(3 in shape for shape in shapes)
        assert not (shapes and equation.primitive.name in ("while", "scan", "cond"))


@pytest.mark.exhaustive
def test_each_result_gets_its_examples_keys_back_in_its_state():
    search = functools.partial(SEARCHES["beam"], start=START, max_length=3, end=0, with_state=True)
    got = jax.jit(lambda state: search(reading_a_cache, state))(CACHED)
    want = jax.jit(lambda state: search(carrying, state))((STATE, MEMORY))
    assert_close((got.scores, got.state["h"], got.state["cache"].keys), (want.scores, *want.state))


def test_with_a_key_of_its_own_a_sample_does_not_depend_on_the_batch():
    @jax.jit
    def draw(key, start):
        found = sk.sample_decode(lambda s, _: (s, jnp.zeros(50)), (), start, key=key, max_length=5)
        return found.tokens.values

    start = jnp.zeros(3, int)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(KEY, jnp.arange(3))
    together = draw(keys, start).tolist()
    assert len(set(map(tuple, together))) == 3
    assert draw(KEY, start).tolist() == together
    assert draw(jax.random.key_data(keys)[::-2], start[:2]).tolist() == together[::-2]


def test_bad_input_is_named():
    for options, message in [
        ({"context": MEMORY[:1]}, r"context has shape \(1, 11, 4\). Pass \[batch"),
        ({"context": {"memory": FRAMES}}, "context holds a Ragged"),
        ({"key": jax.random.split(KEY, 3)}, r"key has shape \(3,\)"),
        ({"key": 0}, "Pass a random key"),
        ({"step": carrying}, r"step does not take \(state, token, context\)"),
    ]:
        given = {"step": attending, "key": KEY, "context": MEMORY, "max_length": 2} | options
        with pytest.raises((ValueError, TypeError), match=message):
            sk.sample_decode(state=STATE, start=START, **given)
