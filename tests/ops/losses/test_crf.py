import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from tests.helpers import LAYOUTS, assert_close, lay_out, layout_ids, lists
from tests.reference import crf_paths

ZEROS = {"transitions": jnp.zeros((2, 2))}


def test_all_scores_zero():
    losses = sk.crf_loss(sk.pack([np.zeros((3, 2)), []]), sk.pack([[0, 1, 0], []]), **ZEROS)
    assert_close(losses, np.array([3 * np.log(2), 0]))


@jax.jit
def everything(x, labels, model):
    def total(values, model):
        losses = sk.crf_loss(x.with_values(values), labels, **model)
        return losses.sum(), losses

    grads, losses = jax.grad(total, (0, 1), has_aux=True)(x.values, model)
    return losses, grads, sk.crf_decode(x, **model), sk.crf_marginals(x, **model)


@pytest.mark.parametrize("seed", range(12))
def test_brute_force_with_forbidden_transitions(seed):
    """Tag 2 can neither start nor be reached from tag 0, and other bans fall at random."""
    rng = np.random.default_rng(seed)
    model = {
        "transitions": rng.normal(size=(3, 3)),
        "start": rng.normal(size=3),
        "end": rng.normal(size=3),
    }
    model["transitions"][1:][rng.random((2, 3)) < 0.4] = -np.inf
    model["transitions"][0, 2] = model["start"][2] = -np.inf
    lengths = rng.integers(1, 6, 4)
    data, labels = (
        [rng.normal(size=(n, 3)) for n in lengths],
        [rng.integers(3, size=n) for n in lengths],
    )
    ids = layout_ids(LAYOUTS[seed % 4], lengths, 4, 6, rng)

    losses, grads, best, marginals = everything(
        lay_out(data, ids, padding=np.nan), sk.pack(labels, rows=4, time=5), model
    )

    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(grads))
    for i, emissions in enumerate(data):
        paths, scores = crf_paths(emissions, **model)
        log_probs = scores - np.logaddexp.reduce(scores)
        assert_close(losses[i], -log_probs[(paths == labels[i]).all(1)][0])
        assert lists(best)[i] == paths[scores.argmax()].tolist()
        assert_close(
            sk.unpack(marginals)[i], np.einsum("p,ptk->tk", np.exp(log_probs), np.eye(3)[paths])
        )


def test_a_sequence_with_no_path_or_a_nan_harms_no_other():
    model = {"transitions": jnp.full((2, 2), -jnp.inf)}
    x = sk.pack([[[0.0, 1.0]] * 2, [[np.nan, 0.0]], [[0.0, 1.0]]], rows=1)
    losses, grads, best, _ = everything(x, sk.pack([[0, 0], [0], [1]], rows=1), model)
    np.testing.assert_allclose(losses, [np.inf, np.nan, np.log1p(np.exp(-1))], rtol=1e-5)
    assert lists(best) == [[-1, -1], [-1], [1]]
    assert np.isfinite(grads[0][0, [0, 1, 3]]).all()


def test_a_long_confident_sequence_keeps_its_precision():
    x, labels = sk.pack([[[30.0, 20.0]] * 10_000]), sk.pack([[0] * 10_000])
    assert sk.crf_loss(x, labels, **ZEROS)[0] == pytest.approx(
        10_000 * np.log1p(np.exp(-10)), rel=0.02
    )


def test_bad_labels_are_an_error_or_nan():
    x = sk.pack([np.zeros((2, 2)), np.zeros((1, 2))])
    for labels, message in [([[0, 1], [2]], "is 2.*2 tags"), ([[0, 1], []], r"lengths\[1\] is 0")]:
        with pytest.raises(ValueError, match=message):
            sk.crf_loss(x, sk.pack(labels), **ZEROS)
        assert np.isnan(jax.jit(sk.crf_loss)(x, sk.pack(labels), **ZEROS)).tolist() == [False, True]
    with pytest.raises(ValueError, match=r"transitions has shape \(4, 2\)"):
        sk.crf_decode(x, transitions=jnp.zeros((4, 2)))
