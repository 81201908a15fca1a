"""The exact softmax and the best classes, over several blocks."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from tests.helpers import assert_close, assert_within, equations, randomised, temp_bytes

CLASSES = 1700  # Blocks of 512, for so many examples.
HEAD = randomised(sk.OutputHead.init(jax.random.key(0), (3, 2), CLASSES))
HEAD = sk.OutputHead(HEAD.weights, HEAD.bias.at[600:1300].set(-jnp.inf))
INPUTS = randomised((jnp.zeros((2, 2048, 3)), jnp.zeros((2, 2048, 2))), 1)


def plain(head, inputs):
    return jax.nn.log_softmax(
        inputs[0] @ head.weights[0].T + inputs[1] @ head.weights[1].T + head.bias[None, None]
    )


@pytest.mark.core
def test_the_softmax_loss_and_its_gradient():
    labels = np.random.default_rng(0).choice(np.r_[:600, 1300:CLASSES], (2, 2048))
    where = labels % 5 > 0

    def ours(head, inputs):
        return head.softmax_loss(inputs, np.where(where, labels, -1), where=where).mean()

    def whole(head, inputs):
        own = jnp.take_along_axis(plain(head, inputs), labels[..., None], -1)[..., 0]
        return jnp.where(where, -own, 0).mean()

    assert_close(*(jax.jit(jax.value_and_grad(f, (0, 1)))(HEAD, INPUTS) for f in (ours, whole)))


def mean_loss(labels, head, inputs):
    return head.softmax_loss(inputs, labels).mean()


def plain_mean_loss(labels, head, inputs):
    return -jnp.take_along_axis(plain(head, inputs), labels[..., None], -1).mean()


def test_forward_mode_and_second_derivatives_over_blocks():
    labels, point = np.random.default_rng(0).integers(600, size=(2, 2048)), (HEAD, INPUTS)

    def slopes(loss):
        gradient = jax.value_and_grad(functools.partial(loss, labels), (0, 1))
        return jax.jit(lambda p, d: jax.jvp(gradient, p, d)[1])(point, randomised(point, 2))

    assert_close(slopes(mean_loss), slopes(plain_mean_loss))


@pytest.mark.parametrize("form", ["accelerator"], indirect=True)
@pytest.mark.parametrize(
    ("dtype", "time"), [("bfloat16", 2048), ("bfloat16", 8), ("float16", 2048)]
)
def test_an_accelerator_rounds_cotangents_to_bfloat16_but_not_to_float16(form, dtype, time):
    labels = np.random.default_rng(0).integers(600, size=(2, time))
    inputs = tuple(x[:, :time].astype(dtype) for x in INPUTS)
    traced = jax.jit(jax.grad(functools.partial(mean_loss, labels), (0, 1))).trace(HEAD, inputs)
    products = [e for e, _ in equations(traced.jaxpr) if e.primitive.name == "dot_general"]
    factors = {str(v.aval.dtype) for e in products for v in e.invars}
    assert factors == ({dtype} if dtype == "bfloat16" else {dtype, "float32"})
    exact = jax.jit(jax.grad(functools.partial(plain_mean_loss, labels), (0, 1)))
    want = exact(HEAD, tuple(x.astype("float32") for x in inputs))
    assert_within(traced.lower().compile()(HEAD, inputs), want, 2**-6)


@pytest.mark.parametrize("k", [1, 5, 700])
def test_top_k(k):
    log_probs, classes = HEAD.top_k(INPUTS, k)
    want = plain(HEAD, INPUTS)
    assert_close(log_probs, jax.lax.top_k(want, k)[0])
    assert_close(jnp.take_along_axis(want, classes, -1), log_probs)


def test_top_k_of_one_example_with_ties_and_the_other_score():
    head = sk.OutputHead((jnp.zeros((4, 1)),), jnp.array([0.0, 1.0, 0.0, 1.0]))
    log_probs, classes = head.top_k(jnp.ones(1), 3, score="sigmoid")
    assert classes.tolist() == [1, 3, 0]
    assert_close(log_probs, head.log_probs(jnp.ones(1), score="sigmoid")[classes])
    with pytest.raises(ValueError, match="k is 5, but there are 4 classes"):
        head.top_k(jnp.ones(1), 5)


def test_400_000_classes_need_under_500_mib():
    head = jax.eval_shape(lambda: sk.OutputHead.init(jax.random.key(0), 64, 400_000))
    gradient = jax.grad(lambda head, x, labels: head.softmax_loss(x, labels).mean(), (0, 1))
    x = jnp.zeros((2048, 64))
    assert temp_bytes(gradient, head, x, jnp.zeros(2048, int)) < 500 * 2**20
    assert temp_bytes(lambda head, x: head.top_k(x, 10), head, x) < 500 * 2**20
