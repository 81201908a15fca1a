"""The exact softmax and the best classes, over several blocks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from tests.helpers import assert_close, randomised, temp_bytes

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
