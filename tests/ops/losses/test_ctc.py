import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import seqkit as sk
from tests.helpers import assert_close, lists

LENGTHS = [(60, 20), (7, 0), (0, 0), (5, 5), (1, 1), (33, 9), (3, 4), (0, 1)]


def problem(blank):
    rng = np.random.default_rng(0)
    logits = [3 * rng.normal(size=(n, 4)).astype(np.float32) for n, _ in LENGTHS]
    labels = [(blank + rng.integers(1, 4, n)) % 4 for _, n in LENGTHS]
    labels[3] = (blank + np.array([1, 2, 1, 3, 2])) % 4  # There is just one alignment.
    return sk.pack(logits), sk.pack(labels, rows=2)


def losses_and_gradient(logits, labels, blank):
    def total(values):
        losses = sk.ctc_loss(logits.with_values(values), labels, blank=blank)
        return losses.sum(), losses

    gradient, losses = jax.jit(jax.grad(total, has_aux=True))(logits.values)
    assert losses[-2:].tolist() == [np.inf] * 2
    return losses[:-2], logits.with_values(gradient).to_padded()[0]


@pytest.mark.variants(1)
@pytest.mark.core
@pytest.mark.parametrize("blank", [0, -1])
def test_against_pytorch(blank):
    torch = pytest.importorskip("torch")
    logits, labels = problem(blank)
    x, steps, y, counts = (
        torch.tensor(np.asarray(a)) for a in (*logits.to_padded(), *labels.to_padded())
    )
    x = x.double().requires_grad_()
    log_probs = x.log_softmax(-1).transpose(0, 1)
    want = torch.nn.functional.ctc_loss(log_probs, y.long(), steps, counts, blank % 4, "none", True)
    want.sum().backward()
    assert_close(
        losses_and_gradient(logits, labels, blank),
        (want[:-2].detach().numpy(), x.grad.numpy()),
        1e-4,
    )


@pytest.mark.usefixtures("with_optax")
def test_against_optax():
    logits, labels = problem(2)
    (x, steps), (y, counts) = jax.tree.map(
        lambda a: a[:-2], (logits.to_padded(), labels.to_padded())
    )
    pads = [1.0 * (np.arange(a.shape[1])[None] >= n[:, None]) for a, n in ((x, steps), (y, counts))]
    with jax.numpy_rank_promotion("allow"):
        want, pull_back = jax.vjp(lambda x: optax.ctc_loss(x, pads[0], y, pads[1], blank_id=2), x)
    losses, gradient = losses_and_gradient(logits, labels, 2)
    assert_close((losses, gradient[:-2]), (want, *pull_back(jnp.ones_like(want))), 1e-4)


def test_forbidden_classes_leave_gradients_finite():
    logits = sk.pack([[[0.0, -np.inf, 0.0]] * 2] * 2)
    labels = sk.pack([[1], [2]])
    assert_close(jnp.exp(-sk.ctc_loss(logits, labels)), np.array([0, 0.75]))
    assert np.isfinite(
        jax.grad(lambda v: sk.ctc_loss(logits.with_values(v), labels).sum())(logits.values)
    ).all()


@pytest.mark.parametrize(("bad", "message"), [(0, "That is the blank"), (3, "There are 3 classes")])
def test_a_bad_label_is_an_error_or_nan(bad, message):
    logits, labels = sk.pack([np.zeros((2, 3))] * 2), sk.pack([[bad], [1]], rows=1)
    with pytest.raises(ValueError, match=message):
        sk.ctc_loss(logits, labels)
    assert np.isnan(jax.jit(sk.ctc_loss)(logits, labels)).tolist() == [True, False]


@pytest.mark.parametrize("blank", [0, 3])
def test_decoding(blank):
    logits, _ = problem(blank)
    want = [
        [k for k, _ in itertools.groupby(s.argmax(-1)) if k != blank] for s in sk.unpack(logits)
    ]
    assert lists(sk.ctc_decode(logits, blank=blank)) == want


def test_a_nan_is_not_decoded_or_scored_as_a_label():
    found = sk.ctc_decode(sk.pack([[[np.nan, 0]], [[0, 1]]]))
    assert sk.edit_distance(found, sk.pack([[1], [1]])).tolist() == [-(2**31), 0]
