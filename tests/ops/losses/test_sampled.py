import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import seqkit as sk
from tests.helpers import assert_close, equations, randomised

KEY = jax.random.key(0)
FOUR = {"weights": jnp.zeros((4, 2)), "noise_log_probs": sk.UniformNoise(4).log_probs}
LOSSES = [sk.nce_loss, sk.sampled_softmax_loss]


@pytest.mark.parametrize(("noise", "softmax"), [([1, 2], 3), ([0, 2], 2), ([0, 0], 1)])
def test_nce_keeps_accidental_hits_and_the_sampled_softmax_removes_them(noise, softmax):
    assert sk.nce_loss(jnp.ones(2), 0, noise=noise, **FOUR) == pytest.approx(2.602690)
    loss, grad = jax.value_and_grad(sk.sampled_softmax_loss)(jnp.ones(2), 0, noise=noise, **FOUR)
    assert loss == pytest.approx(math.log(softmax))
    assert np.isfinite(grad).all()


@pytest.mark.parametrize("logit", [-1e30, -110.0, 110.0, 1e30])
@pytest.mark.parametrize(
    "loss", [*LOSSES, lambda *args, **kwargs: sk.nce_loss(*args, **kwargs, score="sigmoid")]
)
def test_any_logit_gives_a_finite_loss_and_gradient(loss, logit):
    function = jax.value_and_grad(lambda b: loss(jnp.ones(2), 0, bias=b, noise=[1, 0], **FOUR))
    assert all(np.isfinite(a).all() for a in function(jnp.array([logit, logit, 0, 0])))


def test_the_sampled_softmax_over_every_class_is_the_softmax():
    x, weights = randomised((jnp.zeros((3, 2)), jnp.zeros((4, 2))))
    labels = jnp.array([0, 3, 1])
    got = sk.sampled_softmax_loss(x, labels, noise=jnp.arange(4), **FOUR | {"weights": weights})
    assert_close(got, -jax.nn.log_softmax(x @ weights.T)[jnp.arange(3), labels])


@pytest.mark.parametrize("loss", LOSSES)
def test_several_inputs_uneven_labels_and_noise_for_each_example(loss):
    a, b, wa, wb, bias = randomised([jnp.zeros(s) for s in [(3, 2), (3, 4), (6, 2), (6, 4), 6]])
    labels, noise = [[1, 2], [4], []], jnp.array([[0, 2], [3, 5], [1, 1]])
    shared = {"bias": bias, "noise_log_probs": sk.LogUniformNoise(6).log_probs}
    padded = jnp.array([[1, 2], [4, 3], [-1, 99]])
    mask = jnp.array([[1, 1], [1, 0], [0, 0]])

    got = loss((a, b), padded, weights=(wa, wb), noise=noise, label_mask=mask, **shared)

    x, w = jnp.hstack([a, b]), jnp.hstack([wa, wb])
    assert_close(
        got,
        jnp.stack([loss(x[i], labels[i], weights=w, noise=noise[i], **shared) for i in range(3)]),
    )


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("bad", [4, -1])
def test_under_jit_a_class_out_of_range_is_nan_for_its_example(loss, bad):
    run = jax.jit(lambda labels, noise: loss(jnp.ones((2, 2)), labels, noise=noise, **FOUR))
    assert np.isnan(run(jnp.array([0, bad]), jnp.array([1]))).tolist() == [False, True]
    assert np.isnan(run(jnp.array([0, 0]), jnp.array([[bad], [1]]))).tolist() == [True, False]


@pytest.mark.parametrize("loss", LOSSES)
def test_no_array_has_both_a_batch_and_a_class_axis(loss):
    def mean(x, w):
        noise = sk.UniformNoise(1009)
        options = {"noise": noise.sample(KEY, 5), "noise_log_probs": noise.log_probs}
        return loss(x, jnp.zeros(31, int), weights=w, **options).mean()

    jaxpr = jax.make_jaxpr(jax.grad(mean, (0, 1)))(jnp.ones((31, 2)), jnp.ones((1009, 2)))
    assert max(v.aval.size for e, _ in equations(jaxpr) for v in e.outvars) == 2 * 1009


@pytest.mark.exhaustive
@pytest.mark.usefixtures("with_optax")
@pytest.mark.parametrize("name", ["nce_loss", "sampled_softmax_loss"])
def test_training_recovers_a_known_distribution(name):
    truth = jnp.array([[0.5, 0.3, 0.1, 0.05, 0.05], [0.05, 0.1, 0.15, 0.3, 0.4]])
    noise, contexts = sk.LogUniformNoise(5), jnp.arange(40) // 20
    labels = np.repeat(np.arange(10) % 5, np.rint(20 * truth).astype(int).ravel())
    head = sk.OutputHead.init(KEY, 2, 5)
    optimizer = optax.adam(optax.linear_schedule(0.03, 0, 2000))

    def step(state, key):
        head, opt_state = state
        options = {"key": key, "noise": noise, "num_samples": 500}
        grads = jax.grad(lambda h: getattr(h, name)(jnp.eye(2)[contexts], labels, **options).mean())
        updates, opt_state = optimizer.update(grads(head), opt_state)
        return (optax.apply_updates(head, updates), opt_state), None

    (head, _), _ = jax.lax.scan(step, (head, optimizer.init(head)), jax.random.split(KEY, 2000))
    if name == "nce_loss":
        np.testing.assert_allclose(jnp.exp(head.logits(jnp.eye(2))), truth, atol=0.02)
    else:
        # Removing hits biases the estimate when classes are this few, but keeps their order.
        assert head.log_probs(jnp.eye(2)).argmax(axis=1).tolist() == [0, 4]


@pytest.mark.parametrize(
    ("noise", "probs"),
    [
        (sk.UniformNoise(4), [0.25] * 4),
        (sk.LogUniformNoise(3), np.log([2, 3 / 2, 4 / 3]) / np.log(4)),
        (sk.UnigramNoise.from_counts([0.1, 0.3, 0.6]), [0.1, 0.3, 0.6]),
        (sk.UnigramNoise.from_counts([0, 16, 0, 1], power=0.5), [0, 0.8, 0, 0.2]),
        (sk.UnigramNoise.from_counts([0, 5, 1], power=0), [0, 0.5, 0.5]),
    ],
)
def test_draws_follow_the_stated_probabilities(noise, probs):
    draw = jax.jit(lambda noise, key: noise.sample(key, (1000, 100)))
    ids = draw(noise, KEY)
    shares = np.bincount(ids.ravel(), minlength=len(probs)) / ids.size
    np.testing.assert_allclose(shares, probs, atol=0.01)
    assert not shares[np.equal(probs, 0)].any()
    assert_close(jnp.exp(noise.log_probs), np.array(probs))
    np.testing.assert_array_equal(ids, draw(noise, KEY))


@pytest.mark.parametrize("seed", range(5))
def test_the_alias_table_is_exact(seed):
    counts = np.random.default_rng(seed).zipf(1.5, 500) - 1
    noise = sk.UnigramNoise.from_counts(counts)
    keep = np.minimum(np.asarray(noise.keep, float), 1)
    mass = (keep + np.bincount(noise.alias, 1 - keep, 500)) / 500
    np.testing.assert_allclose(mass, counts / counts.sum(), rtol=1e-5)


def test_log_uniform_reaches_every_kind_of_id_among_a_billion():
    ids = np.asarray(sk.LogUniformNoise(10**9).sample(KEY, 100_000))
    rare = ids[ids > 10**8]
    assert len(rare) / len(ids) == pytest.approx(1 / 9, abs=0.005)
    assert len(np.unique(rare % 64)) == 64
    assert ids.max() < 10**9


def test_the_head_takes_an_initialiser_a_matrix_or_a_tie_for_each_input():
    given, embedding = jnp.full((5, 3), 2.0), randomised(jnp.zeros((5, 4)))
    head = sk.OutputHead.init(KEY, (2, 3, 4), 5, weights=(jax.nn.initializers.ones, given, "tied"))
    assert [leaf.tolist() for leaf in jax.tree.leaves(head.weights)] == [
        [[1] * 2] * 5,
        given.tolist(),
    ]
    xs = randomised(tuple(jnp.zeros((6, n)) for n in (2, 3, 4)))
    want = jax.nn.log_softmax(xs[2] @ embedding.T)
    assert_close(head.tie(embedding).log_probs(xs), want)
    labels = jnp.arange(6)
    losses = head.tie(embedding).softmax_loss(xs, labels, where=labels < 5)
    assert_close(losses, jnp.append(-jnp.diag(want), 0.0))
    assert np.isnan(jax.jit(head.tie(embedding).softmax_loss)(xs, labels)).tolist() == [0] * 5 + [1]
    with pytest.raises(ValueError, match=r"head\.tie"):
        head.log_probs(xs)


def nce(inputs=None, labels=(0, 1, 2), **options):
    inputs = jnp.ones((3, 2)) if inputs is None else inputs
    return sk.nce_loss(inputs, labels, **{"noise": [1], **FOUR, **options})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nce(labels=[0, 4, 1]), r"labels\[1\] is 4.*where="),
        (lambda: nce(labels=[0, 1]), r"labels has shape \(2,\)"),
        (lambda: nce(labels=[0.0, 1.0, 1.0]), "labels has dtype float32"),
        (lambda: nce(noise=[-1]), r"noise\[0\] is -1"),
        (lambda: nce(noise=[]), "K at least 1"),
        (lambda: nce(noise_log_probs=[0.25] * 4), "Pass logarithms"),
        (lambda: nce(noise_log_probs=[0, -np.inf, -9, -9]), "probability is 0"),
        (lambda: nce(weights=jnp.zeros((2, 4))), r"\[classes, width\]"),
        (lambda: nce((jnp.ones((3, 2)),) * 2), "2 inputs and 1 weights"),
        (lambda: nce(sk.pack([[[1.0, 1.0]]])), r"x\.values and where=x\.mask"),
        (lambda: nce(bias=jnp.zeros((4, 1))), r"bias has shape \(4, 1\)"),
        (lambda: nce(score="log"), "score is 'log'"),
        (lambda: sk.UnigramNoise.from_counts([1, -1]), r"counts\[1\] is -1"),
        (lambda: sk.UnigramNoise.from_counts([np.nan]), r"counts\[0\] is nan"),
        (lambda: sk.UnigramNoise.from_counts([0, 0]), "no entry above 0"),
        (lambda: sk.UniformNoise(0), "num_classes is 0"),
        (lambda: sk.OutputHead.init(KEY, 2, 5, weights=jnp.ones((2, 5))), r"\(5, 2\)"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
