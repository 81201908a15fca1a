"""Losses over many classes that score only the labels and a sample of noise."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from seqkit._base import checks, compiling
from seqkit._base.numerics import logsumexp
from seqkit.ops.losses.candidates import Arrays, Candidates, Request, gather, request

Score = Literal["exp", "sigmoid"]


def nce_loss(
    inputs: Arrays,
    labels: ArrayLike,
    *,
    weights: Arrays,
    bias: ArrayLike | None = None,
    noise: ArrayLike,
    noise_log_probs: ArrayLike,
    score: Score = "exp",
    label_mask: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """Noise-contrastive estimation (Gutmann and Hyvärinen, 2010), for each example:

        logit(c) = bias[c] + sum(x @ w[c] for x, w in zip(inputs, weights))
        odds(c) = log(score(logit(c))) - log(K * q(c))
        loss = sum(softplus(-odds(c)) for c in labels) + sum(softplus(odds(c)) for c in noise)

    A noise sample that equals a label (an accidental hit) is kept. A class out of range, or a flag
    other than 0 or 1, raises an error, or under ``jit`` makes that example's loss NaN.

    Args:
        inputs: ``[..., width]``, or a tuple of such arrays, each with a width of its own.
        labels: ``[...]``, or ``[..., num_true]``. Several labels share one set of noise.
        weights: ``[classes, width]``, or a tuple with one for each input.
        bias: ``[classes]``, shared by all inputs.
        noise: The sampled classes: ``[K]`` shared by the whole batch, which is much faster, or
            ``[..., K]`` for each example.
        noise_log_probs: ``[classes]``, the ``log q`` that the noise was drawn from.
        score: "exp", which trains logits to be log-probabilities, or Paddle's "sigmoid".
        label_mask: Shaped like ``labels``, and false for those that are only padding.
        where: ``[...]``, false for examples to leave out, such as a ``Ragged``'s ``mask``.
            Their loss is zero, and their values affect no gradient, even if they are NaN.

    Returns:
        The unreduced losses ``[...]``, in float32 or wider.

    Examples:
        >>> loss = sk.nce_loss(
        ...     jnp.zeros(3), 0, weights=jnp.zeros((4, 3)),
        ...     noise=[1, 2], noise_log_probs=sk.UniformNoise(4).log_probs,
        ... )
        >>> round(float(loss), 4)
        2.6027
    """
    checks.choice("score", score, ("exp", "sigmoid"))
    log_q = checks.array("noise_log_probs", noise_log_probs)
    losses = _nce(request(inputs, labels, weights, bias, noise, log_q, label_mask, where), score)
    return checks.nan_for_invalid_flags(losses, label_mask, where)


def sampled_softmax_loss(
    inputs: Arrays,
    labels: ArrayLike,
    *,
    weights: Arrays,
    bias: ArrayLike | None = None,
    noise: ArrayLike,
    noise_log_probs: ArrayLike,
    label_mask: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """Sampled softmax: a softmax over the label and the noise, with the log-Q correction.

    ``log(K * q)`` is subtracted from each logit, and noise samples that equal one of the example's
    labels (accidental hits) are removed. With several labels, each one competes with the noise
    alone, and their losses are summed. Arguments and result are as in ``nce_loss``.

    Examples:
        >>> loss = sk.sampled_softmax_loss(
        ...     jnp.zeros(3), 0, weights=jnp.zeros((4, 3)),
        ...     noise=[0, 2], noise_log_probs=sk.UniformNoise(4).log_probs,
        ... )
        >>> round(float(jnp.exp(loss)), 4)
        2.0
    """
    log_q = checks.array("noise_log_probs", noise_log_probs)
    losses = _softmax(request(inputs, labels, weights, bias, noise, log_q, label_mask, where))
    return checks.nan_for_invalid_flags(losses, label_mask, where)


def negative_sampling_loss(
    inputs: Arrays,
    labels: ArrayLike,
    *,
    weights: Arrays,
    bias: ArrayLike | None = None,
    noise: ArrayLike,
    label_mask: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """word2vec's loss: NCE without the correction for the noise, so ``odds`` is the logit.

    It learns embeddings, not probabilities. Arguments and result are as in ``nce_loss``.

    Examples:
        >>> loss = sk.negative_sampling_loss(jnp.zeros(3), 0, weights=jnp.zeros((4, 3)), noise=[1])
        >>> round(float(jnp.exp(loss)), 4)
        4.0
    """
    losses = _negative(request(inputs, labels, weights, bias, noise, None, label_mask, where))
    return checks.nan_for_invalid_flags(losses, label_mask, where)


@functools.partial(compiling.jit, static_argnames="score")
def _nce(request: Request, score: Score) -> Array:
    found = gather(request)
    log_score = jax.nn.log_sigmoid if score == "sigmoid" else lambda logits: logits
    true, noise = (log_score(c.logits) - c.log_expected for c in (found.true, found.noise))
    return _logistic(found, true, noise)


@compiling.jit
def _negative(request: Request) -> Array:
    found = gather(request)
    return _logistic(found, found.true.logits, found.noise.logits)


def _logistic(found: Candidates, true: Array, noise: Array) -> Array:
    missed = jax.nn.softplus(-true).sum(axis=-1, where=found.counted)
    return found.losses(missed + jax.nn.softplus(noise).sum(axis=-1))


@compiling.jit
def _softmax(request: Request) -> Array:
    found = gather(request)
    true, noise = (c.logits - c.log_expected for c in (found.true, found.noise))
    hit = (found.noise.ids[..., None] == found.true.ids[..., None, :]).any(axis=-1)
    # A finite floor keeps the gradient finite where every noise sample is an accidental hit.
    floor = jnp.finfo(noise.dtype).min / 2
    rivals = logsumexp(jnp.where(hit, floor, noise), -1)[..., None]
    return found.losses(jax.nn.softplus(rivals - true).sum(axis=-1, where=found.counted))
