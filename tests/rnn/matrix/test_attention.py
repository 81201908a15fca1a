"""``linear_attention`` against a loop in float64, on sequences of several chunks."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from seqkit._base import hardware
from tests import reference
from tests.helpers import assert_close, assert_within, lay_out, layout_ids, temp_bytes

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


@pytest.mark.variants(1)
@pytest.mark.core
@pytest.mark.parametrize("form", ["head", "channel_delta"])
def test_the_optimised_program(form):
    assert_matches_the_loop(form)


@pytest.mark.variants(1)
@pytest.mark.parametrize("form", FORMS)
def test_any_decay_and_a_beta_of_two(form):
    assert_matches_the_loop(form, hard=True)


@pytest.mark.variants(1)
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


@pytest.mark.parametrize("form", ["head", "head_delta"])
def test_an_accelerators_lanes(form, monkeypatch):
    jax.clear_caches()
    monkeypatch.setattr(hardware, "on_cpu", lambda: False)
    assert_matches_the_loop(form)
    jax.clear_caches()


@pytest.mark.parametrize("shape", [(1,), (1, 2)])
def test_a_decay_of_minus_infinity_is_a_reset(shape):
    x = sk.pack([np.ones((4, 1, 2))])

    def run(log_decay):
        return sk.linear_attention(x, x, x, log_decay=x.with_values(log_decay), scale=0.5)[1].values

    log_decay = jnp.zeros((1, 4, *shape)).at[0, 2].set(-jnp.inf)
    assert run(log_decay)[0, :, 0, 0].tolist() == [1, 2, 1, 2]
    assert np.isfinite(jax.grad(lambda a: run(a).sum())(log_decay)).all()


@pytest.mark.variants(1)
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
        (lambda: sk.linear_attention(X, X, X.map(jnp.int32)), "values.values has dtype int32"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
