"""``linear_attention`` against a loop in float64, on both paths and on several chunks."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from seqkit._base import hardware
from seqkit.ragged.blocks import Blocks
from seqkit.rnn.linear_attention import lanes
from tests import reference
from tests.helpers import assert_close, assert_within, lay_out, layout_ids, temp_bytes

pytestmark = pytest.mark.usefixtures("either_path")

HEADS, K, V = 2, 4, 3
LENGTHS = (150, 0, 64, 1, 65)
FORMS = {
    "plain": (None, False),
    "head": ((HEADS,), False),
    "delta": (None, True),
    "head_delta": ((HEADS,), True),
    "channel": ((HEADS, K), False),
    "channel_delta": ((HEADS, K), True),
}


@pytest.fixture
def pretending(monkeypatch):
    """The choices made for an accelerator, on a CPU."""
    jax.clear_caches()
    monkeypatch.setattr(hardware, "on_cpu", lambda: False)
    yield
    jax.clear_caches()


def sequence(rng, steps, form, hard):
    decay, delta = FORMS[form]
    q, k, v = (rng.normal(size=(steps, HEADS, n)) for n in (K, K, V))
    arrays = {"queries": q, "keys": k / np.linalg.norm(k, axis=-1, keepdims=True), "values": v}
    if decay:
        strengths = rng.choice(
            [1e-6, 1e-2, 30, 1e4, 1e30], (steps, *decay), p=[0.5, 0.44] + [0.02] * 3
        )
        arrays["log_decay"] = -rng.random((steps, *decay)) * (strengths if hard else 0.2)
    if delta:
        arrays["beta"] = np.full((steps, HEADS), 2.0) if hard else rng.random((steps, HEADS))
    return {name: a.astype(np.float32) for name, a in arrays.items()}


def problem(form, hard=False):
    rng = np.random.default_rng(0)
    data = [sequence(rng, steps, form, hard) for steps in LENGTHS]
    ids = layout_ids("scattered", LENGTHS, 3, 220, rng)
    batches = {n: lay_out([s[n] for s in data], ids, padding=np.nan) for n in data[0]}
    return data, batches, rng.normal(size=(len(data), HEADS, K, V)).astype(np.float32)


def assert_matches_the_loop(form, hard=False, flag=None, reverse=False, reset_to=False):
    data, batches, initial = problem(form, hard)
    x, flags = batches["queries"], [np.random.default_rng(n).random(n) < 0.03 for n in LENGTHS]
    flags[2][[0, -1]] = True

    def ours(values, initial):
        given = {name: x.with_values(a) for name, a in values.items()}
        given |= {flag: sk.pack(flags)} if flag else {}
        given |= {"reset_to": jnp.cos(initial)} if reset_to else {}
        state, y = sk.linear_attention(**given, initial_state=initial, reverse=reverse)
        return jnp.sin(state).sum() + jnp.sin(y.values).sum(), (state, y)

    def loop(data, initial):
        own = [{flag: each} if flag else {} for each in flags]
        own = [o | {"reset_to": jnp.cos(initial[i])} if reset_to else o for i, o in enumerate(own)]
        run = functools.partial(reference.linear_attention, reverse=reverse)
        states, ys = zip(*(run(initial[i], **s, **own[i]) for i, s in enumerate(data)), strict=True)
        return sum(jnp.sin(a).sum() for a in states + ys), (jnp.stack(states), ys)

    values = {name: batch.values for name, batch in batches.items()}
    (d_values, d_initial), (state, y) = jax.jit(jax.grad(ours, (0, 1), has_aux=True))(
        values, initial
    )
    with jax.enable_x64():
        wide = jax.tree.map(lambda a: a.astype(np.float64), (data, initial))
        (d_data, d_want), want = jax.jit(jax.grad(loop, (0, 1), has_aux=True))(*wide)
    assert_within((state, sk.unpack(y)), want, 1e-5)
    for name, gradient in d_values.items():
        flat = x.with_values(gradient).to_offsets()[0]
        assert_within(flat, np.concatenate([s[name] for s in d_data]), 1e-4)
    assert_within(d_initial, d_want, 1e-4)


@pytest.mark.variants(2)
@pytest.mark.core
@pytest.mark.parametrize("form", ["head", "channel_delta"])
def test_the_optimised_program(form):
    assert_matches_the_loop(form)


@pytest.mark.variants(2)
@pytest.mark.parametrize("form", FORMS)
def test_any_decay_and_a_beta_of_two(form):
    assert_matches_the_loop(form, hard=True)


@pytest.mark.variants(2)
@pytest.mark.parametrize(
    ("form", "flag", "reverse"),
    [
        ("plain", "reset", False),
        ("head_delta", "done", False),
        ("channel", "done", True),
        ("head", "reset", True),
    ],
)
def test_flags_and_reverse(form, flag, reverse):
    assert_matches_the_loop(form, flag=flag, reverse=reverse)


@pytest.mark.variants(2)
@pytest.mark.usefixtures("pretending")
@pytest.mark.parametrize("either_path", ["xla"], indirect=True)
@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("head", {"hard": True}),
        ("head_delta", {"flag": "done", "reverse": True, "reset_to": True}),
        ("channel", {"flag": "reset"}),
    ],
)
def test_an_accelerators_lanes(form, options):
    assert_matches_the_loop(form, **options)


@pytest.mark.usefixtures("pretending")
@pytest.mark.parametrize("either_path", ["xla"], indirect=True)
def test_lanes_run_each_chunk_once_and_in_order_however_sequences_wrap_around():
    @jax.jit
    def scheduled(x):
        blocks, owners = lanes.schedule(Blocks.of(x, 4))
        return blocks.slots, blocks.places, owners

    rng = np.random.default_rng(0)
    for _ in range(30):
        cuts = [np.sort(rng.integers(0, 31, 2)) for _ in range(4)] + [[0, 0]]
        ids = np.stack([3 * i + np.searchsorted(c, range(30), "right") for i, c in enumerate(cuts)])
        ids = rng.permutation(15)[ids]
        slots, places, owners = jax.device_get(scheduled(sk.Ragged(ids, ids, np.ones(15, bool))))
        assert owners.shape[0] <= 9  # A row has 8 chunks.
        assert slots.ravel()[places.ravel()].tolist() == list(range(ids.size))
        for i in range(15):
            assert (owners == i).sum(axis=1).max() <= 1
            steps = slots[owners.ravel() == i].ravel()
            assert steps[steps >= 0].tolist() == np.flatnonzero(ids == i).tolist()


@pytest.mark.parametrize("shape", [(1,), (1, 2)])
def test_a_decay_of_minus_infinity_is_a_reset(shape):
    x = sk.pack([np.ones((4, 1, 2))])

    def run(log_decay):
        return sk.linear_attention(x, x, x, log_decay=x.with_values(log_decay), scale=0.5)[1].values

    log_decay = jnp.zeros((1, 4, *shape)).at[0, 2].set(-jnp.inf)
    assert run(log_decay)[0, :, 0, 0].tolist() == [1, 2, 1, 2]
    assert np.isfinite(jax.grad(lambda a: run(a).sum())(log_decay)).all()


@pytest.mark.variants(2)
@pytest.mark.parametrize(
    ("form", "flag", "reverse"),
    [("channel_delta", "done", False), ("plain", "reset", False), ("head", "reset", True)],
)
def test_the_state_after_a_flag(form, flag, reverse):
    assert_matches_the_loop(form, flag=flag, reverse=reverse, reset_to=True)


def test_a_scalar_stands_for_a_whole_state():
    x = sk.pack([np.ones((3, 1, 1))])
    state, y = sk.linear_attention(x, x, x, initial_state=10, reset=[[0, 1, 0]], reset_to=0.5)
    assert (state.item(), y.values.ravel().tolist()) == (2.5, [11, 1.5, 2.5])


def test_a_nan_stays_in_its_episode():
    x = sk.pack([np.reshape([1, np.nan, 1, 1, 1], (5, 1, 1))])
    state, y = sk.linear_attention(x, x, x, done=[[0, 0, 1, 0, 0]])
    np.testing.assert_array_equal(y.values.ravel(), [1, np.nan, np.nan, 1, 2])
    assert state.item() == 2
    ones = x.map(jnp.ones_like)
    _, y = sk.linear_attention(ones, ones, ones, initial_state=np.nan, reset=[[0, 1, 0, 0, 0]])
    np.testing.assert_array_equal(y.values.ravel(), [np.nan, 1, 2, 3, 4])


@pytest.mark.variants(2)
@pytest.mark.parametrize("form", ["head_delta", "plain", "channel_delta"])
@pytest.mark.parametrize("reverse", [False, True])
def test_no_output_depends_on_a_later_step(form, reverse):
    steps = sequence(np.random.default_rng(0), 70, form, hard=False)
    earlier = slice(41, None) if reverse else slice(40)

    def outputs(steps):
        batches = {name: sk.Ragged.from_padded(a[None]) for name, a in steps.items()}
        return sk.linear_attention(**batches, reverse=reverse)[1].values[0]

    for name, junk in itertools.product(steps, (np.nan, np.inf, 3e38)):
        changed = steps[name].copy()
        changed[40] = junk
        got = outputs({**steps, name: changed})
        assert_close(got[earlier], outputs(steps)[earlier], 0)
        assert junk == junk or np.isnan(got[40]).all()


def test_the_delta_rule_in_bfloat16_on_a_key_that_repeats(either_path, request):
    if either_path == "xla":  # Only an accelerator multiplies in bfloat16.
        request.getfixturevalue("pretending")
    rng = np.random.default_rng(0)
    key = rng.normal(size=16)
    steps = {"keys": np.tile(key / np.linalg.norm(key), (64, 1, 1)), "beta": np.full((64, 1), 1.9)}
    steps |= {name: rng.normal(size=(64, 1, 16)) for name in ("queries", "values")}
    steps = jax.tree.map(jnp.bfloat16, steps)
    state, y = sk.linear_attention(**{n: sk.Ragged.from_padded(a[None]) for n, a in steps.items()})
    want = reference.linear_attention(jnp.zeros((1, 16, 16)), **jax.tree.map(jnp.float32, steps))
    assert_within((state[0], y.values[0]), want, 0.02)


@pytest.mark.variants(2)
@pytest.mark.usefixtures("pretending")
@pytest.mark.parametrize("either_path", ["xla"], indirect=True)
@pytest.mark.parametrize("form", ["head", "head_delta", "repeated_key", "delta"])
def test_an_accelerators_bfloat16_products_with_shared_keys(form):
    rng = np.random.default_rng(0)
    steps = sequence(rng, 200, "delta" if form == "repeated_key" else form, hard=False)
    if form == "repeated_key":
        steps |= {
            "keys": np.tile(steps["keys"][0], (200, 1, 1)),
            "beta": np.ones((200, HEADS)),
        }
    steps |= {name: steps[name][:, :1] for name in ("queries", "keys")}
    steps, d_y = jax.tree.map(jnp.bfloat16, (steps, rng.normal(size=(200, HEADS, V))))

    def ours(steps):
        batches = {
            n: sk.Ragged.from_padded(a.reshape(2, 100, *a.shape[1:])) for n, a in steps.items()
        }
        return sk.linear_attention(**batches)[1].values.reshape(d_y.shape)

    def loop(steps):
        steps = steps | {n: jnp.repeat(steps[n], HEADS, axis=1) for n in ("queries", "keys")}
        zero, reset = jnp.zeros((HEADS, K, V)), jnp.arange(200) == 100
        return reference.linear_attention(zero, **steps, reset=reset)[1]

    @functools.partial(jax.jit, static_argnums=0)
    def with_gradients(function, steps, d_y):
        y, pull_back = jax.vjp(function, steps)
        return y, pull_back(d_y)

    got, want = (
        with_gradients(ours, steps, d_y),
        with_gradients(loop, *jax.tree.map(jnp.float32, (steps, d_y))),
    )
    assert_within(got[0], want[0], 0.02)
    assert_within(got[1], want[1], 2**-5)


@pytest.mark.variants(3)
@pytest.mark.parametrize("form", ["head", "head_delta", "channel"])
def test_the_gradient_of_a_strong_decay(form):
    steps = sequence(np.random.default_rng(0), 64, form, hard=False)
    strong = np.full_like(steps.pop("log_decay"), -15)

    def ours(log_decay):
        given = {**steps, "log_decay": log_decay}
        batches = {name: sk.Ragged.from_padded(a[None]) for name, a in given.items()}
        return jnp.sin(sk.linear_attention(**batches)[1].values).sum()

    def loop(log_decay):
        wide, zero = jax.tree.map(np.float64, steps), jnp.zeros((HEADS, K, V))
        return jnp.sin(reference.linear_attention(zero, **wide, log_decay=log_decay)[1]).sum()

    got = jax.grad(ours)(strong)
    with jax.enable_x64():
        assert_within(got, jax.grad(loop)(np.float64(strong)), 1e-4)


def test_values_may_have_a_multiple_of_the_keys_heads():
    rng = np.random.default_rng(0)
    shapes = (2, K), (2, K), (6, V), (6,), (6,)
    x = sk.pack([np.zeros(n) for n in (40, 3)], rows=1)
    arrays = [np.float32(rng.random((1, 43, *shape)) / 2) for shape in shapes]

    def loss(arrays, copies):
        q, k, v, rate, beta = arrays
        q, k = (x.with_values(jnp.repeat(a, copies, axis=2)) for a in (q, k))
        gates = {"log_decay": x.with_values(-rate), "beta": x.with_values(beta)}
        state, y = sk.linear_attention(q, k, x.with_values(v), **gates)
        return jnp.sin(state).sum() + jnp.sin(y.values).sum()

    run = jax.jit(jax.value_and_grad(loss), static_argnums=1)
    assert_close(run(arrays, 1), run(arrays, 3))


def test_pieces_and_other_layouts_equal_the_whole():
    _, batches, initial = problem("head_delta")
    whole = sk.linear_attention(**batches, initial_state=initial)
    cut = batches["keys"].lengths // 3
    batches["values"] = batches["values"].to_row()
    state, first = sk.linear_attention(
        **{n: sk.slice(x, 0, cut) for n, x in batches.items()}, initial_state=initial
    )
    state, rest = sk.linear_attention(
        **{n: sk.slice(x, cut) for n, x in batches.items()}, initial_state=state
    )
    assert_close((state, sk.unpack(sk.concatenate([first, rest]))), (whole[0], sk.unpack(whole[1])))


def test_memory_follows_the_steps():
    def needed(time):
        x = jax.eval_shape(lambda: sk.Ragged.from_padded(jnp.zeros((4, time, 4, 64))))

        def loss(values, x):
            x = x.with_values(values)
            gate = x.with_values(values[..., 0])
            return jnp.sin(sk.linear_attention(x, x, x, log_decay=gate, beta=gate)[1].values).sum()

        return temp_bytes(jax.grad(loss), x.values, x)

    assert needed(10_240) < 12 * needed(1024)


X, GATE = sk.pack([np.ones((2, 2, 3))]), sk.pack([np.ones((2, 2))])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sk.linear_attention(GATE, GATE, GATE), "an axis of 1 for a single head"),
        (lambda: sk.linear_attention(X, X, X, beta=X), r"beta.values has shape \(1, 2, 2, 3\)"),
        (
            lambda: sk.linear_attention(X, X, X, log_decay=-0.1),
            "log_decay is a float, not a Ragged",
        ),
        (lambda: sk.linear_attention(X, X, sk.slice(X, 1)), r"values.lengths\[0\] is 1"),
        (
            lambda: sk.linear_attention(X, X, X, initial_state=GATE.values),
            "initial_state has shape",
        ),
        (lambda: sk.linear_attention(X, X, X, kernel="scan"), "kernel is 'scan'.*'xla'"),
        (lambda: sk.linear_attention(X, X, X.map(jnp.int32)), "values.values has dtype int32"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
