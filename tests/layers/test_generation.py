"""``generate`` and ``generate_stream``, against plain loops over the model's whole form."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from tests.helpers import assert_close, compilations, lists, randomised, temp_bytes
from tests.layers.models import KEY, MLP, RNN, WIDTH, attention, block

SIZE = 11
EMBEDDING = randomised(jnp.zeros((SIZE, WIDTH)), scale=3)
BLOCK = sk.Sequential([block(attention()), block(MLP)])
OTHER = jax.tree.map(lambda a: a[::-1], BLOCK)
MODEL = sk.CausalLM(
    EMBEDDING, sk.Sequential([sk.Sequential([BLOCK, OTHER]), sk.RMSNorm.init(WIDTH)])
)
SHALLOW = sk.CausalLM(EMBEDDING, block(attention()))
PROMPTS = [[1, 2, 3, 4], [5], [6, 0]]


@jax.jit
def all_logits(model, x):
    return model(x)[1].values[0]


def logits(tokens, model=MODEL):
    x = sk.pack([tokens], time=64 if len(tokens) <= 64 else 1200)
    return np.asarray(all_logits(model, x))[: len(tokens)]


def score(prompt, new, model=MODEL):
    z = logits(prompt + new, model)[len(prompt) - 1 : -1].astype(float)
    return (z[np.arange(len(new)), new] - np.log(np.exp(z).sum(1))).sum()


def greedy(prompt, steps, end=None, edit=lambda z, new: z, model=MODEL):
    """The new tokens, with any end token."""
    new = []
    while len(new) < steps and end not in new:
        new.append(int(edit(logits(prompt + new, model)[-1].copy(), new).argmax()))
    return new


def with_ends(found):
    ends = np.asarray(found.last)[np.asarray(found.tokens.segment_mask)].tolist()
    ended = np.asarray(found.finished)[np.asarray(found.tokens.segment_mask)].tolist()
    return [s + [e] * f for s, e, f in zip(lists(found.tokens), ends, ended, strict=True)]


def text(length, seed=0):
    return np.random.default_rng([seed, length]).integers(SIZE, size=length).tolist()


@functools.cache
def an_end():
    """A token that ends the prompts' greedy answers at different steps."""
    stops = {e: {len(greedy(p, 6, e)) for p in PROMPTS} for e in range(SIZE)}
    end = max(stops, key=lambda e: len(stops[e]))
    assert len(stops[end]) > 1
    return end


def session(prompts, **options):
    """Every call has the same options, so that the tests share their programs."""
    return {"model": MODEL, "prompts": prompts, "end": an_end(), "with_state": True, **options}


def test_a_session_continues_where_each_answer_stopped_and_leaves_its_state_alone():
    first = sk.generate(**session(PROMPTS, max_length=6))
    answers = with_ends(first)
    assert answers == [greedy(p, 6, an_end()) for p in PROMPTS]
    assert first.tokens.values.shape == (3, 6)
    before = jax.tree.map(np.array, first.state)
    for turns in ([[7], text(40), [9, 9]], [[2, 2], [3], [4]]):  # The second goes back.
        found = sk.generate(**session(turns, max_length=4, state=first.state))
        whole = [p + a + t for p, a, t in zip(PROMPTS, answers, turns, strict=True)]
        assert with_ends(found) == [greedy(p, 4, an_end()) for p in whole]
        assert_close(found.scores, np.float32(list(map(score, whole, with_ends(found)))), 1e-4)
    assert_close(first.state, before, 0)


def test_a_stream_gives_the_same_tokens_and_stops_with_its_reader():
    found = sk.generate(**session(PROMPTS, max_length=6))
    with compilations() as seen:
        steps = np.array(list(sk.generate_stream(**session(PROMPTS, max_length=6))))
    assert seen == []
    want = lists(found.tokens)
    assert steps.T.tolist() == [s + [-1] * (max(map(len, want)) - len(s)) for s in want]
    stream = sk.generate_stream(**session(PROMPTS, max_length=6))
    next(stream)
    early, short = stream.result(), sk.generate(**session(PROMPTS, max_length=1))
    assert with_ends(early) == with_ends(short)
    assert_close((early.state, early.scores), (short.state, short.scores), 0)
    assert len(list(stream)) == len(steps) - 1
    assert_close(stream.result(), found, 0)


@pytest.mark.exhaustive
def test_new_lengths_compile_a_few_programs_in_all():
    rng = np.random.default_rng(0)
    with compilations() as seen:
        for length in rng.integers(1, 501, 100):
            sk.generate(MODEL, [text(length)], max_length=int(rng.integers(1, 40)))
    assert 0 < len(seen) <= 10
    assert sum("_block" in name for name in seen) == 2  # One for each size of chunk.
    for length in (1, 33, 34, 130, 257, 258, 400):  # Around the edges of the chunks.
        found = sk.generate(MODEL, [text(length)], max_length=3)
        assert_close(found.scores[0], np.float32(score(text(length), *lists(found.tokens))), 1e-4)


@pytest.mark.exhaustive
def test_a_full_cache_grows_and_an_unused_id_keeps_its_state():
    model = sk.CausalLM(EMBEDDING, sk.Sequential([block(attention(window=3)), SHALLOW.body, RNN]))
    state = jax.jit(lambda x: model(x, initial_state=model.zero_state(2, max_length=5))[0])(
        sk.pack(PROMPTS[:2])
    )
    turn = sk.pack([[7, 8]], num_segments=2)
    found = sk.generate(model, turn, max_length=5, state=state, with_state=True)
    assert lists(found.tokens) == [greedy([*PROMPTS[0], 7, 8], 5, model=model)]
    assert [part[1].keys.shape[2] for part in found.state[:2]] == [3, 512]
    assert found.state[1][1].length.tolist() == [11, 1]
    assert_close(*(jax.tree.map(lambda a: a[1], s[::2]) for s in (found.state, state)), 0)
    # A cache that overflowed under jit has lost steps, and growing it must not hide that.
    lost = (state[0], ((), state[1][1]._replace(length=jnp.int32([6, 1]))), state[2])
    assert np.isnan(sk.generate(model, turn, max_length=5, state=lost, with_state=True).scores[0])


@pytest.mark.exhaustive
def test_the_controls_follow_their_definitions():
    end = an_end()

    def edit(prompt, z, new):
        seen = list({*prompt, *new})
        z[seen] = np.where(z[seen] < 0, z[seen] * 1.7, z[seen] / 1.7)
        z[end] = -np.inf if len(new) < 3 else z[end]
        z[[*new[-1:], barred]] = -np.inf
        return z

    def run():
        return sk.generate(
            **session(PROMPTS, max_length=8, repetition_penalty=1.7, min_length=3),
            process_logits=lambda z, tokens, n: (
                z.at[tokens[n - 1]].set(-np.inf).at[barred].set(-np.inf)
            ),
        )

    barred = (end + 1) % SIZE
    want = [greedy(p, 8, end, functools.partial(edit, p)) for p in PROMPTS]
    found = run()
    assert with_ends(found) == want
    assert_close(found.scores, np.float32(list(map(score, PROMPTS, want))), 1e-4)
    with compilations() as seen:
        run()  # A new function object that computes the same.
    assert seen == []
    barred = want[0][0]
    assert with_ends(run()) == [greedy(p, 8, end, functools.partial(edit, p)) for p in PROMPTS]


@pytest.mark.exhaustive
def test_each_call_runs_its_own_host_callback():
    def only(token):
        def mask(z):
            return np.where(np.arange(SIZE) == token, z, -np.inf)

        return lambda z, tokens, n: jax.pure_callback(mask, z, z, vmap_method="sequential")

    model = sk.CausalLM(EMBEDDING, sk.Sequential([]))
    for token in (3, 4):
        found = sk.generate(model, [[1]], max_length=2, process_logits=only(token))
        assert lists(found.tokens) == [[token, token]]


@pytest.mark.exhaustive
def test_the_results_lie_on_the_device_of_the_model():
    device = jax.devices("cpu")[1]
    model = jax.device_put(sk.CausalLM(EMBEDDING, sk.Sequential([])), device)
    found = sk.generate(model, [[1]], max_length=2)
    assert all(leaf.devices() == {device} for leaf in jax.tree.leaves(found))


@pytest.mark.release
def test_the_cache_of_a_model_that_cannot_go_through_jit_grows_too():
    unchanged = sk.Stepwise(jax.tree_util.Partial(jnp.multiply, 1.0))  # A leaf that is no array.
    model = sk.CausalLM(EMBEDDING, sk.Sequential([unchanged, SHALLOW.body]))
    first = sk.generate(model, [[1, 2]], max_length=2, with_state=True)
    second = sk.generate(model, [[3]], max_length=2, state=first.state)
    assert lists(second.tokens) == [greedy([1, 2, *lists(first.tokens)[0], 3], 2, model=SHALLOW)]


@pytest.mark.release
def test_process_logits_may_read_a_traced_value():
    def total(bias):
        options = {"beam_size": 1, "process_logits": lambda z, tokens, n: z - bias}
        return sk.generate(SHALLOW, [[1]], max_length=3, **options).scores[0]

    want = score([1], greedy([1], 3, model=SHALLOW), SHALLOW) - 3 * 2
    assert_close(jax.value_and_grad(total)(2.0), (np.float32(want), np.float32(-3)), 1e-4)


@pytest.mark.exhaustive
def test_with_its_own_key_an_answer_does_not_depend_on_the_batch():
    keys, options = jax.random.split(KEY, 3), {"max_length": 8, "temperature": 3.0}
    together = lists(sk.generate(SHALLOW, PROMPTS, key=keys, **options).tokens)
    others = sk.generate(SHALLOW, [text(50), PROMPTS[0], PROMPTS[0]], key=keys[::-1], **options)
    assert lists(others.tokens)[2] == together[0] != lists(others.tokens)[1]


@pytest.mark.exhaustive
def test_the_best_beams_are_those_of_brute_force_and_each_has_its_state():
    options = {"beam_size": SIZE, "num_best": 3, "with_state": True}
    found = sk.generate(SHALLOW, sk.pack(PROMPTS[:2], num_segments=3), max_length=2, **options)
    pairs = [[a, b] for a in range(SIZE) for b in range(SIZE)]
    best = [sorted(pairs, key=lambda s: -score(p, s, SHALLOW))[:3] for p in PROMPTS[:2]]
    assert lists(found.tokens) == best[0] + best[1]
    assert found.state[1].length[:6].tolist() == [6, 6, 6, 3, 3, 3]


@pytest.mark.exhaustive
def test_learned_positions_are_used_to_the_last_whatever_the_buckets():
    positions = sk.Positions(randomised(jnp.zeros((7, WIDTH))))
    model = sk.CausalLM(EMBEDDING, sk.Sequential([positions, SHALLOW.body]))
    found = sk.generate(model, PROMPTS, max_length=4)
    assert lists(found.tokens) == [greedy(p, 4, model=model) for p in PROMPTS]
    for run in (sk.generate, lambda *given, **more: list(sk.generate_stream(*given, **more))):
        with pytest.raises(ValueError, match=r"room for 4 new tokens after prompts\[0\]"):
            run(model, PROMPTS, max_length=5)
    end = lists(found.tokens)[0][-1]
    assert sk.generate(model, PROMPTS[:1] * 3, max_length=20, end=end).finished.all()


@pytest.mark.exhaustive
def test_under_jit_a_session_and_the_controls_give_the_same():
    options = {"max_length": 4, "repetition_penalty": 1.5, "end": 3, "with_state": True}

    def turn(prompts, state):
        return sk.generate(SHALLOW, prompts, state=state, max_prompt_length=4, **options)

    state = SHALLOW.zero_state(4, max_length=16)
    prompts, jitted = sk.pack(PROMPTS, rows=1, time=10, num_segments=4), jax.jit(turn)
    for _ in range(2):
        assert_close(jitted(prompts, state), found := turn(prompts, state))
        state = found.state
    too_long = sk.pack([[1] * 5, [2], [3], [4]], rows=1, time=10)
    assert np.isnan(jitted(too_long, SHALLOW.zero_state(4, max_length=16)).scores).sum() == 1


@pytest.mark.parametrize(
    "options",
    [
        pytest.param(
            {"key": KEY, "temperature": np.linspace(0, 4, 30)}, marks=pytest.mark.exhaustive
        ),
        pytest.param({"beam_size": 2, "num_best": 2}, marks=pytest.mark.release),
    ],
    ids=["sampling", "beams"],
)
def test_under_jit_prompts_far_longer_than_the_mean_get_the_same_answers(options):
    lengths = [1, 21, 1, 1, 20, 20, *[1] * 19, 22, 1, 20]  # Five outliers make two groups.
    prompts = sk.pack([text(n, i) for i, n in enumerate(lengths)], rows=1, num_segments=30)
    run = functools.partial(sk.generate, SHALLOW, max_length=4, end=3, **options)
    assert_close(jax.jit(run)(prompts), run(prompts), 1e-4)


@pytest.mark.parametrize(
    "bound",
    [pytest.param(None, marks=pytest.mark.exhaustive), pytest.param(32, marks=pytest.mark.release)],
)
def test_under_jit_memory_is_linear_in_the_packed_prompts(bound):
    model = sk.CausalLM(jnp.zeros((SIZE, 64)), sk.Attention.init(KEY, 64, heads=2))

    def memory(count):
        run = functools.partial(sk.generate, max_length=4, max_prompt_length=bound)
        return temp_bytes(run, model, sk.pack([[1] * 32] * count, rows=1))

    assert memory(200) < 12 * memory(20)


@pytest.mark.exhaustive
def test_vmap_and_export_with_symbolic_sizes():
    def run(tokens):
        found = sk.generate(SHALLOW, sk.Ragged.from_padded(tokens), max_length=3)
        return found.tokens.values

    tokens = np.int32([[1, 2, 3], [6, 0, 5]])
    want = [greedy(p, 3, model=SHALLOW) for p in tokens.tolist()]
    assert jax.vmap(run)(tokens[:, None])[:, 0].tolist() == want
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, time"), np.int32)
    assert jax.export.export(jax.jit(run))(shape).call(tokens).tolist() == want


@pytest.mark.parametrize(
    ("kind", "role"),
    [
        pytest.param("Explicit", "tensor", marks=pytest.mark.exhaustive),
        pytest.param("Auto", "tensor", marks=pytest.mark.release),
        pytest.param("Explicit", "fsdp", marks=pytest.mark.release),
        pytest.param("Auto", "fsdp", marks=pytest.mark.release),
    ],
)
def test_a_session_on_a_sharded_model(kind, role):
    blocks = [BLOCK.layers[0], OTHER.layers[0]] * 2
    model = sk.CausalLM(EMBEDDING[:10], sk.Sequential(blocks))
    with jax.set_mesh(jax.make_mesh((2,), (role,), (getattr(jax.sharding.AxisType, kind),))):
        placed, options = sk.shard(model, **{role: role}), {"max_length": 3, "with_state": True}
        first = sk.generate(placed, PROMPTS, **options)
        second = sk.generate(placed, PROMPTS, state=first.state, **options)
        answers = lists(first.tokens), lists(second.tokens)
    for prompt, one, two in zip(PROMPTS, *answers, strict=True):
        assert two == greedy(prompt + one + prompt, 3, model=model)
    keys = second.state[0][1].keys
    assert keys.sharding.shard_shape(keys.shape)[1] == (1 if role == "tensor" else 2)


@pytest.mark.exhaustive
def test_a_session_keeps_its_context():
    cross = randomised(sk.CrossAttention.init(KEY, WIDTH, heads=2))
    body = sk.Sequential([BLOCK, block(cross)] * 2 + [sk.Stepwise(lambda x: 2 * x)])
    model = dataclasses.replace(MODEL, body=body)
    memory = sk.pack([np.random.default_rng(n).normal(size=(n, WIDTH)).astype("f") for n in (3, 0)])
    prompts, options = [text(40), [5]], {"max_length": 3, "with_state": True}
    first = sk.generate(model, prompts, context=memory, **options)
    second = sk.generate(model, [[1], [2]], state=first.state, **options)
    parts = zip(prompts, lists(first.tokens), [[1], [2]], lists(second.tokens), strict=True)
    whole = sk.pack([p + a + q + b for p, a, q, b in parts])
    each = sk.unpack(jax.jit(lambda x: model.log_probs(x, context=memory))(whole))
    assert_close(second.scores, np.float32([s[-3:].sum() for s in each]), 1e-4)
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(first.state))


def test_bad_input_is_named():
    for options, message in [
        ({"max_prompt_length": 3}, r"prompts\[0\] has 4 tokens"),
        ({"repetition_penalty": 0}, "repetition_penalty is 0"),
        ({"min_length": 7}, "min_length is 7"),
        ({"process_logits": 1}, "Pass a function"),
        ({"process_logits": lambda z, tokens, n: z[:2]}, r"process_logits returned \(2,\)"),
        ({"num_best": 2}, "Pass beam_size"),
        ({"end": "</s>"}, "end is '</s>'. Pass that token's id"),
        ({"state": np.zeros(2)}, "state has shape"),
        ({"state": np.zeros(3)}, "structure of this model's state"),
        ({"state": sk.Decoded(None, None, None)}, "Pass its .state"),
        ({"context": sk.pack([[[1.0]]] * 3)}, "nothing in this CausalLM reads one"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            sk.generate(**session(PROMPTS, max_length=6, **options))
    stream = functools.partial(sk.generate_stream, SHALLOW, [[1]], max_length=2)
    with pytest.raises(TypeError, match="cannot be traced"):
        jax.eval_shape(stream)
