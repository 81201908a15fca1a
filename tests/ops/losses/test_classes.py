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


@pytest.mark.parametrize("time", [8, pytest.param(2048, marks=pytest.mark.exhaustive)])
def test_label_smoothing_is_pytorchs(time):
    torch = pytest.importorskip("torch")
    head, x = randomised(sk.OutputHead.init(jax.random.key(0), 3, CLASSES)), INPUTS[0][:, :time]
    labels = np.random.default_rng(0).integers(CLASSES, size=(2, time))
    labels[0, :3] = -100

    def ours(head, x):
        losses = head.softmax_loss(x, labels, where=labels >= 0, label_smoothing=0.1)
        return losses.mean(), losses

    gradients, losses = jax.jit(jax.grad(ours, (0, 1), has_aux=True))(head, x)
    w, b, v = (torch.tensor(np.array(a), requires_grad=True) for a in jax.tree.leaves((head, x)))
    want = torch.nn.functional.cross_entropy(
        (v @ w.T + b).mT, torch.tensor(labels), label_smoothing=0.1, reduction="none"
    )
    want.mean().backward()
    assert_close(losses, want.detach().numpy())
    assert_close(jax.tree.leaves(gradients), [a.grad.numpy() for a in (w, b, v)])


def test_label_smoothing_may_be_traced_and_must_be_a_share():
    head = sk.OutputHead((jnp.zeros((3, 1)),), jnp.array([0.0, 0.0, -jnp.inf]))

    def loss(share):
        return head.softmax_loss(jnp.ones(1), 0, label_smoothing=share)

    traced = jax.jit(jax.vmap(loss))(jnp.array([0, 0.5, 1, 1.5, -0.1]))
    np.testing.assert_allclose(traced, [np.log(2), np.inf, np.inf, np.nan, np.nan], rtol=1e-6)
    for share in (-0.1, 1.5, np.nan):
        with pytest.raises(ValueError, match=f"label_smoothing is {share}"):
            loss(share)
    for share in (None, "0.1", np.zeros(2)):
        with pytest.raises(TypeError, match="Pass one number"):
            loss(share)


def test_top_k_leaves_out_the_excluded_classes():
    inputs = tuple(x.reshape(4096, -1) for x in INPUTS)
    want = np.array(plain(HEAD, INPUTS)).reshape(4096, -1)
    seen = [order[::2][: i % 4] for i, order in enumerate(np.argsort(-want)[:, :6].astype("i4"))]
    for row, classes in zip(want, seen, strict=True):
        row[classes] = -np.inf
    log_probs, classes = HEAD.top_k(inputs, 5, exclude=sk.pack(seen, time=64))
    assert_close(log_probs, -np.sort(-want)[:, :5])
    assert_close(np.take_along_axis(want, np.asarray(classes), -1), log_probs)


def test_top_k_with_too_few_classes_left_or_a_bad_exclusion():
    head, x = sk.OutputHead((jnp.zeros((3, 1)),), jnp.arange(3.0)), jnp.ones((3, 1))
    seen = sk.pack([[2, 2, 0], [], [3]])
    log_probs, classes = jax.jit(lambda seen: head.top_k(x, 2, exclude=seen))(seen)
    assert classes[:2].tolist() == [[1, -1], [2, 1]]
    assert log_probs[0, 1] == -np.inf
    assert np.isnan(log_probs).all(axis=1).tolist() == [False, False, True]
    with pytest.raises(ValueError, match=r"is 3\. There are 3 classes"):
        head.top_k(x, 2, exclude=seen)
    with pytest.raises(ValueError, match="exclude has 2 sequences"):
        head.top_k(x, 2, exclude=sk.pack([[0], [1]]))
    with pytest.raises(TypeError, match="exclude"):
        head.top_k(x, 2, exclude=[[0], [1], [2]])


def test_label_smoothing_holds_no_more_logits():
    head = jax.eval_shape(lambda: sk.OutputHead.init(jax.random.key(0), 64, 400_000))
    labels = np.zeros(2048, int)
    gradient = jax.grad(lambda h, x: h.softmax_loss(x, labels, label_smoothing=0.1).mean(), (0, 1))
    assert temp_bytes(gradient, head, jnp.zeros((2048, 64))) < 500 * 2**20
