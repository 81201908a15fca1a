"""Cells that users write get right values and gradients, whatever they do in a step."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from tests import reference
from tests.helpers import assert_close, randomised

KEY = jax.random.key(0)


def cell_with(step, **methods):
    fields = ["input_kernel", "recurrent_kernel", "bias"]
    namespace = {"step": lambda self, *arguments: (step(*arguments),) * 2, **methods}
    kind = dataclasses.make_dataclass("Own", fields, bases=(sk.Cell,), namespace=namespace)
    return jax.tree_util.register_dataclass(kind)(jnp.eye(2), jnp.eye(2), jnp.zeros(2))


def unit(z):
    return z / jnp.linalg.norm(z)


def assert_as_a_plain_loop(cell, steps, time, **options):
    def ours(cell):
        return jnp.sin(sk.dynamic_rnn(cell, sk.pack([steps], time=time), **options)[1].values).sum()

    def plain(cell):
        reverse = options.get("reverse", False)
        return jnp.sin(reference.loop(cell.__call__, cell.zero_state(), steps, reverse)[1]).sum()

    assert_close(*(jax.jit(jax.value_and_grad(f))(cell) for f in (ours, plain)))


STEPS = np.float32([[3, 4], [1, -2], [2, 2]])


@pytest.mark.parametrize(
    ("count", "options"),
    [(1, {}), (3, {"remat": 2}), (3, {"unroll": 2}), (2, {"shrink": True, "reverse": True})],
)
def test_a_step_that_is_singular_at_zero(count, options):
    cell = cell_with(lambda h, x, product: unit(product(h, plus=x)))
    assert_as_a_plain_loop(cell, STEPS[:count], 3, **options)


def test_a_built_in_cell_with_such_an_activation():
    assert_as_a_plain_loop(sk.GRU.init(KEY, 2, 2, activation=unit), STEPS[:1], 3)


@pytest.mark.parametrize(
    "step",
    [
        lambda h, x, product: jax.checkpoint(lambda h: jnp.tanh(product(h, plus=x)))(h),
        lambda h, x, product: jax.lax.cond(x[1] > 0, lambda: product(h, plus=x), lambda: h),
        lambda h, x, product: jax.jit(product)(h) + x,
        lambda h, x, product: jax.vmap(product)(jnp.stack([h, x])).prod(0) + x,
        lambda h, x, product: jnp.tanh(product(product(h, plus=x))),
        lambda h, x, product: h + x,
    ],
    ids=["checkpoint", "cond", "jit", "vmap", "twice", "never"],
)
def test_products_that_cannot_be_hoisted_still_run(step):
    assert_as_a_plain_loop(randomised(cell_with(step)), STEPS, 4)


def test_a_zero_state_that_is_not_zeros_is_where_sequences_start_and_restart():
    cell = cell_with(
        lambda h, x, product: product(h, plus=x),
        zero_state=lambda self, *batch, dtype=None: jnp.full((*batch, 2), 10.0),
    )
    state, y = sk.dynamic_rnn(cell, sk.pack([np.ones((3, 2)), []]), reset=[[0, 0, 1]])
    assert (state[:, 0].tolist(), y.values[0, :, 0].tolist()) == ([11, 10], [11, 12, 11])


@pytest.mark.parametrize("silence", [0.0, 1e-20])
@pytest.mark.parametrize(
    ("kind", "options"), [(sk.LSTM, {}), (sk.GRU, {}), (sk.GRU, {"reset_after": False})]
)
def test_layer_norm_has_sane_gradients_on_silence(kind, options, silence):
    cell = kind.init(KEY, 4, 16, layer_norm=True, **options)
    speech = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)

    @jax.jit
    def largest_gradient(x):
        grads = jax.grad(lambda cell: sk.dynamic_rnn(cell, x)[1].values[:, -1].sum())(cell)
        return jnp.stack([abs(leaf).max() for leaf in jax.tree.leaves(grads)]).max()

    def after(frames):
        steps = np.concatenate([silence * np.resize(speech, (frames, 4)), speech])
        return sk.Ragged.from_padded(
            np.pad(steps, ((205 - len(steps), 0), (0, 0)))[None],
            mask=[np.arange(205) >= 200 - frames],
        )

    for frames in (2, 10, 200) if silence == 0 else (2,):
        assert largest_gradient(after(frames)) < 10 * largest_gradient(after(0))
    want = reference.loop(cell, cell.zero_state(), after(2).values[0, -7:])[1]
    assert_close(sk.unpack(sk.dynamic_rnn(cell, after(2))[1]), [want], 1e-4)
