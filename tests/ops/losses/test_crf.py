import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from tests.helpers import LAYOUTS, assert_close, lay_out, layout_ids, lists, temp_bytes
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


@pytest.mark.usefixtures("crf_form")
def test_brute_force_with_forbidden_transitions():
    for seed in range(12):
        assert_matches_brute_force(seed)


def assert_matches_brute_force(seed):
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
    d_transitions = np.zeros((3, 3))
    for i, emissions in enumerate(data):
        paths, scores = crf_paths(emissions, **model)
        log_probs = scores - np.logaddexp.reduce(scores)
        assert_close(losses[i], -log_probs[(paths == labels[i]).all(1)][0])
        assert lists(best)[i] == paths[scores.argmax()].tolist()
        one_hot, gold = np.eye(3)[paths], (paths == labels[i]).all(1)
        assert_close(sk.unpack(marginals)[i], np.einsum("p,ptk->tk", np.exp(log_probs), one_hot))
        # Each gradient is an expected count minus the labels' count, even if those are forbidden.
        excess = np.exp(log_probs) - gold
        assert_close(grads[0][ids == i], np.einsum("p,ptk->tk", excess, one_hot))
        d_transitions += np.einsum("p,pti,ptj->ij", excess, one_hot[:, :-1], one_hot[:, 1:])
    assert_close(grads[1]["transitions"], d_transitions)


@pytest.mark.usefixtures("crf_form")
def test_a_sequence_with_no_path_or_a_nan_harms_no_other():
    model = {"transitions": jnp.full((2, 2), -jnp.inf)}
    x = sk.pack([[[0.0, 1.0]] * 2, [[np.nan, 0.0]], [[0.0, 1.0]]], rows=1)
    losses, grads, best, marginals = everything(x, sk.pack([[0, 0], [0], [1]], rows=1), model)
    np.testing.assert_allclose(losses, [np.inf, np.nan, np.log1p(np.exp(-1))], rtol=1e-5)
    assert lists(best) == [[-1, -1], [-1], [1]]
    assert np.isfinite(grads[0][0, 3]).all()
    assert_close((grads[0][0, :2], marginals.values[0, :2]), (np.zeros((2, 2)),) * 2, 0)


@pytest.mark.usefixtures("crf_form")
def test_a_long_confident_sequence_keeps_its_precision():
    x, labels = sk.pack([[[30.0, 20.0]] * 10_000]), sk.pack([[0] * 10_000])
    assert sk.crf_loss(x, labels, **ZEROS)[0] == pytest.approx(
        10_000 * np.log1p(np.exp(-10)), rel=0.02
    )


def plain_marginals(emissions, transitions):
    """The forward-backward algorithm, in float64."""
    alpha, beta = np.float64(emissions), np.zeros(emissions.shape)
    for t in range(1, len(emissions)):
        alpha[t] += np.logaddexp.reduce(alpha[t - 1][:, None] + transitions, axis=0)
        beta[-t - 1] = np.logaddexp.reduce(transitions + emissions[-t] + beta[-t], axis=1)
    return np.exp(alpha + beta - np.logaddexp.reduce(alpha[-1]))


@pytest.mark.usefixtures("crf_form")
def test_long_sequences_with_extreme_scores_keep_their_precision():
    """Tag 3 scores best at every step, but no path reaches it. Other bans are huge and finite."""
    rng = np.random.default_rng(0)
    data = [np.float32(3 * rng.normal(size=(n, 4)) + [0, 0, 0, 50]) for n in (700, 1, 323)]
    transitions = np.float32(rng.normal(size=(4, 4)))
    transitions[:3, 3], transitions[0, 1], transitions[1, 2] = -np.inf, -1e30, -1e4
    for emissions in data:
        emissions[0, 3], emissions[5::7, 0] = -np.inf, -1e9
    marginals = sk.crf_marginals(sk.pack(data, rows=1), transitions=transitions)
    assert_close(sk.unpack(marginals), [plain_marginals(s, transitions) for s in data])


@pytest.mark.parametrize("crf_form", ["many_tags"], indirect=True)
def test_an_accelerator_stores_no_pairs_of_tags_for_each_step(crf_form):
    x, labels = sk.pack([np.zeros((256, 100))]), sk.pack([[0] * 256])

    def total(values, transitions):
        return sk.crf_loss(x.with_values(values), labels, transitions=transitions).sum()

    pairs_for_each_step = 256 * 100 * 100 * 4
    assert temp_bytes(jax.grad(total, (0, 1)), x.values, jnp.eye(100)) < pairs_for_each_step / 4


def test_bad_labels_are_an_error_or_nan():
    x = sk.pack([np.zeros((2, 2)), np.zeros((1, 2))])
    for labels, message in [([[0, 1], [2]], "is 2.*2 tags"), ([[0, 1], []], r"lengths\[1\] is 0")]:
        with pytest.raises(ValueError, match=message):
            sk.crf_loss(x, sk.pack(labels), **ZEROS)
        assert np.isnan(jax.jit(sk.crf_loss)(x, sk.pack(labels), **ZEROS)).tolist() == [False, True]
    with pytest.raises(ValueError, match=r"transitions has shape \(4, 2\)"):
        sk.crf_decode(x, transitions=jnp.zeros((4, 2)))
