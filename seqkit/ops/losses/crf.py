"""A linear-chain conditional random field, in log space.

A path ``y`` scores ``start[y[0]] + end[y[-1]]``, plus ``emissions[t, y[t]]`` at each step and
``transitions[y[t], y[t + 1]]`` between steps. A score of ``-inf`` forbids something.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from seqkit._base import checks, compiling
from seqkit._base.arrays import as_index, common_dtype, poison, select, take, wide
from seqkit._base.numerics import logsumexp
from seqkit.ops.lookup import require_ids
from seqkit.ops.pooling import pool
from seqkit.ragged import Ragged, laid_out_like, layout, poison_broken, require_ragged
from seqkit.ragged.sharding import by_rows


@by_rows()
def crf_loss(
    emissions: Ragged,
    labels: Ragged,
    *,
    transitions: ArrayLike,
    start: ArrayLike | None = None,
    end: ArrayLike | None = None,
) -> Array:
    """The negative log-probability of each sequence's labels, among all paths.

    Forbidden labels give ``inf``, with finite gradients. A label out of range is an error, or
    under ``jit`` gives NaN.

    Args:
        emissions: Scores ``[rows, time, tags]``.
        labels: Tags ``[rows, time]``, with the same lengths in any layout.
        transitions: ``[tags, tags]``, where ``[i, j]`` scores tag ``i`` followed by ``j``.
        start: ``[tags]``, for a sequence's first tag. Zeros by default.
        end: ``[tags]``, for its last.

    Returns:
        ``[num_segments]`` in float32 or wider, and zero for an empty sequence.

    Examples:
        >>> emissions, labels = sk.pack([np.zeros((3, 2)), []]), sk.pack([[0, 1, 1], []])
        >>> jnp.exp(sk.crf_loss(emissions, labels, transitions=jnp.zeros((2, 2)))).round().tolist()
        [8.0, 1.0]
    """
    model = _model(emissions, transitions, start, end)
    tags = len(model.start)
    require_ids("labels", labels, tags, f"There are {tags} tags.")
    checks.shape("labels.values", labels.values, labels.segment_ids.shape, "[rows, time]")
    labels = laid_out_like("labels", labels, "emissions", emissions)
    return poison_broken(_loss(emissions, labels.values, model), emissions, labels)


@by_rows()
def crf_decode(
    emissions: Ragged,
    *,
    transitions: ArrayLike,
    start: ArrayLike | None = None,
    end: ArrayLike | None = None,
) -> Ragged:
    """The best path of each sequence, as int32 tags laid out like ``emissions``.

    Ties go to the lowest tag, from the last step backwards. A sequence with a NaN, or with no
    allowed path, gets -1 at every step. Arguments are as in ``crf_loss``.

    Examples:
        >>> no_repeats = jnp.array([[-jnp.inf, 0], [0, -jnp.inf]])
        >>> emissions = sk.pack([[[1.0, 0.0], [1.0, 0.0], [1.0, 0.0]]])
        >>> sk.crf_decode(emissions, transitions=no_repeats).values.tolist()
        [[0, 1, 0]]
    """
    return _decode(emissions, _model(emissions, transitions, start, end))


@by_rows()
def crf_marginals(
    emissions: Ragged,
    *,
    transitions: ArrayLike,
    start: ArrayLike | None = None,
    end: ArrayLike | None = None,
) -> Ragged:
    """The probability of each tag at each step, ``[rows, time, tags]``. See ``crf_loss``.

    Examples:
        >>> sk.crf_marginals(sk.pack([[[0.0, 0.0]]]), transitions=jnp.eye(2)).values.tolist()
        [[[0.5, 0.5]]]
    """
    return poison_broken(
        _marginals(emissions, _model(emissions, transitions, start, end)), emissions
    )


class _Model(NamedTuple):
    transitions: Array
    start: Array
    end: Array


def _model(
    emissions: Ragged, transitions: ArrayLike, start: ArrayLike | None, end: ArrayLike | None
) -> _Model:
    require_ragged("emissions", emissions)
    values = checks.array("emissions.values", emissions.values)
    checks.floats("emissions.values", values)
    if values.ndim != 3 or values.shape[2] == 0:
        raise ValueError(f"emissions.values has shape {values.shape}. Pass [rows, time, tags].")
    tags, scores = values.shape[2], []
    for name, score, rank in (
        ("transitions", transitions, 2),
        ("start", start, 1),
        ("end", end, 1),
    ):
        score = jnp.zeros(tags, values.dtype) if score is None else checks.array(name, score)
        checks.shape(name, score, (tags,) * rank, "[tags, tags]" if rank == 2 else "[tags]")
        scores.append(score)
    dtype = wide(common_dtype(values, *scores))
    return _Model(*(jnp.asarray(score, dtype) for score in scores))


def _unary(emissions: Ragged, model: _Model) -> Array:
    """Each step's own scores, with ``start`` and ``end`` added in. Zero at padding."""
    ids, scores = emissions.segment_ids, emissions.values.astype(model.start.dtype)
    for where, extra in ((layout.starts(ids), model.start), (layout.ends(ids), model.end)):
        scores += select(where, jnp.broadcast_to(extra, scores.shape))
    return select(emissions.mask, scores)


def _forward(
    x: Ragged, unary: Array, transitions: Array, total: Callable[[Array, int], Array]
) -> tuple[Array, Array]:
    """The forward recursion, with ``total`` as its sum over alternatives.

    Scores are normalised at each step, so that long sequences lose no precision. Returns them,
    and what was taken out: along a sequence that adds up to the total over all paths.
    """

    def step(previous: Array, inputs: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        own, continues = inputs
        arriving = total(select(continues, previous)[:, :, None] + transitions[None], 1)
        scores = own + select(continues, arriving)
        level = total(scores, 1)
        scores -= jnp.where(level == -jnp.inf, 0, level)[:, None]
        return scores, (scores, level)

    inputs = unary.swapaxes(0, 1), (x.mask & ~layout.starts(x.segment_ids)).T
    none = jnp.zeros_like(unary.sum(axis=1) + transitions[:1])
    scores, levels = lax.scan(step, none, inputs)[1]
    return scores.swapaxes(0, 1), levels.T


@compiling.jit
def _loss(x: Ragged, labels: Array, model: _Model) -> Array:
    unary = _unary(x, model)
    _, levels = _forward(x, unary, model.transitions, logsumexp)
    tags, bad = as_index(labels, len(model.start))
    pairs = jnp.where(
        x.mask & (x.positions > 0), jnp.roll(tags, 1, 1) * len(model.start) + tags, -1
    )
    gold = jnp.take_along_axis(unary, tags[..., None], 2)[..., 0] + take(
        model.transitions.ravel(), pairs
    )
    losses = jnp.where(gold == -jnp.inf, jnp.inf, levels - gold)
    return pool(x.with_values(poison(bad, jnp.where(levels == -jnp.inf, jnp.inf, losses))), "sum")


@compiling.jit
def _marginals(x: Ragged, model: _Model) -> Ragged:
    def log_partition(unary: Array) -> Array:
        return _forward(x, unary, model.transitions, logsumexp)[1].sum(where=x.mask)

    return x.with_values(jax.grad(log_partition)(_unary(x, model)))


@compiling.jit
def _decode(x: Ragged, model: _Model) -> Ragged:
    x, model = lax.stop_gradient((x, model))
    scores, levels = _forward(x, _unary(x, model), model.transitions, jnp.max)

    def step(following: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        own, continues = inputs
        tag = (own + select(continues, model.transitions.T[following])).argmax(1).astype(jnp.int32)
        return tag, tag

    inputs = scores.swapaxes(0, 1), (x.mask & ~layout.ends(x.segment_ids)).T
    none = jnp.zeros_like(levels.sum(axis=1), jnp.int32)
    path = lax.scan(step, none, inputs, reverse=True)[1].T
    failed = layout.slots_of(~jnp.isfinite(pool(x.with_values(levels), "sum")), x.segment_ids)
    return x.with_values(select(x.mask, jnp.where(failed, -1, path)))
