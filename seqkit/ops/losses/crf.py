"""A linear-chain conditional random field, in log space.

A path ``y`` scores ``start[y[0]] + end[y[-1]]``, plus ``emissions[t, y[t]]`` at each step and
``transitions[y[t], y[t + 1]]`` between steps. A score of ``-inf`` forbids that choice.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from seqkit._base import checks, compiling, hardware
from seqkit._base.arrays import (
    as_index,
    common_dtype,
    is_symbolic,
    mark_invalid,
    select,
    take,
    wide,
)
from seqkit.ops.lookup import require_ids
from seqkit.ops.losses import crf_accelerator
from seqkit.ops.losses.crf_forward import forward, has_next, has_previous
from seqkit.ops.pooling import pool
from seqkit.ragged import Ragged, laid_out_like, layout, mark_broken, require_ragged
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

    Labels that follow a forbidden path give ``inf``, with finite gradients. If every path is
    forbidden, the gradient is zero. A label out of range raises an error, or under ``jit`` gives
    NaN.

    Args:
        emissions: Scores ``[rows, time, tags]``.
        labels: Tags ``[rows, time]``, with the same lengths in any layout.
        transitions: ``[tags, tags]``, where ``[i, j]`` scores tag ``i`` followed by ``j``.
        start: ``[tags]``, the score of a sequence's first tag. Zeros by default.
        end: ``[tags]``, the score of its last tag. Zeros by default.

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
    return mark_broken(_loss(emissions, labels.values, model), emissions, labels)


@by_rows()
def crf_decode(
    emissions: Ragged,
    *,
    transitions: ArrayLike,
    start: ArrayLike | None = None,
    end: ArrayLike | None = None,
) -> Ragged:
    """The Viterbi path of each sequence, as int32 tags laid out like ``emissions``.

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
    """The probability of each tag at each step, ``[rows, time, tags]``.

    A sequence with no allowed path gets zeros. Arguments are as in ``crf_loss``.

    Examples:
        >>> sk.crf_marginals(sk.pack([[[0.0, 0.0]]]), transitions=jnp.eye(2)).values.tolist()
        [[[0.5, 0.5]]]
    """
    return mark_broken(_marginals(emissions, _model(emissions, transitions, start, end)), emissions)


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
    """The emission scores, with ``start`` and ``end`` added in. Zero at padding."""
    ids, scores = emissions.segment_ids, emissions.values.astype(model.start.dtype)
    for where, extra in ((layout.starts(ids), model.start), (layout.ends(ids), model.end)):
        scores += select(where, jnp.broadcast_to(extra, scores.shape))
    return select(emissions.mask, scores)


def _log_normalisers(ids: Array, unary: Array, transitions: Array) -> Array:
    """``[rows, time]``: terms that add up to each sequence's log partition function."""
    if hardware.on_cpu() or is_symbolic(*unary.shape) or unary.size == 0:
        return forward(ids, unary, transitions)[1]
    return crf_accelerator.log_normalisers(ids, unary, transitions)


def _has_no_path(x: Ragged, normalisers: Array) -> Array:
    return pool(x.with_values(lax.stop_gradient(normalisers)), "sum") == -jnp.inf


@compiling.jit
def _loss(x: Ragged, labels: Array, model: _Model) -> Array:
    ids, unary, size = x.segment_ids, _unary(x, model), len(model.start)
    normalisers = _log_normalisers(ids, unary, model.transitions)
    tags, bad = as_index(labels, size)
    pairs = jnp.where(has_previous(ids), jnp.roll(tags, 1, 1) * size + tags, -1)
    gold = jnp.take_along_axis(unary, tags[..., None], 2)[..., 0]
    gold += take(model.transitions.ravel(), pairs)
    # Subtracting at each step, before the sum, keeps a long sequence's small loss precise.
    terms = jnp.where(normalisers == -jnp.inf, jnp.inf, normalisers - gold)
    losses = pool(x.with_values(mark_invalid(bad, terms)), "sum")
    return jnp.where(_has_no_path(x, normalisers), lax.stop_gradient(losses), losses)


@compiling.jit
def _marginals(x: Ragged, model: _Model) -> Ragged:
    def log_partition(unary: Array) -> tuple[Array, Array]:
        normalisers = _log_normalisers(x.segment_ids, unary, model.transitions)
        return normalisers.sum(where=x.mask), normalisers

    marginals, normalisers = jax.grad(log_partition, has_aux=True)(_unary(x, model))
    return x.with_values(select(~take(_has_no_path(x, normalisers), x.segment_ids), marginals))


@compiling.jit
def _decode(x: Ragged, model: _Model) -> Ragged:
    x, model = lax.stop_gradient((x, model))
    scores, normalisers = forward(x.segment_ids, _unary(x, model), model.transitions, jnp.max)

    def backtrack(following: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        scores, continues = inputs
        scores += select(continues, model.transitions.T[following])
        tag = scores.argmax(1).astype(jnp.int32)
        return tag, tag

    inputs = scores.swapaxes(0, 1), has_next(x.segment_ids).T
    initial = jnp.zeros_like(normalisers.sum(axis=1), jnp.int32)
    path = lax.scan(backtrack, initial, inputs, reverse=True)[1].T
    failed = layout.slots_of(~jnp.isfinite(pool(x.with_values(normalisers), "sum")), x.segment_ids)
    return x.with_values(select(x.mask, jnp.where(failed, -1, path)))
