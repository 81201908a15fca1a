"""CTC's lattice of alignments: the forward algorithm for the loss, and Viterbi for the best path.

The recursion runs along the rows of the frames. Its state has one place for each label of the
current sequence's transcript, which holds two scores: for paths that are at that label, and for
paths in the blanks after it. Transcripts are aligned to the right, so every path ends in the last
place.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from seqkit._base.arrays import PyTree, as_index, mark_invalid, select, take, varying_as, widen
from seqkit.ops.pooling import pool
from seqkit.ragged import Ragged, layout

NEVER = -1e30
"""Stands for the log of zero. Unlike ``-inf``, it can be subtracted from itself."""
_ONLY_SHARES = jax.checkpoint_policies.save_only_these_names("share")
_Pair = tuple[Array, Array]


def log_probs_of(logits: Ragged) -> Array:
    return jnp.maximum(jax.nn.log_softmax(select(logits.mask, widen(logits.values))), NEVER)


class Lattice(NamedTuple):
    """One batch's frames and transcripts.

    Attributes:
        frames: Log-probabilities ``[rows, time, classes]``.
        blank: The blank's class.
        transcripts: ``[num_segments, places]``, the labels, aligned right and padded with -1.
        counts: The number of labels in each transcript.
        faulty: Whether a transcript has an invalid label, or more than ``max_labels``.
    """

    frames: Ragged
    blank: int
    transcripts: Array
    counts: Array
    faulty: Array

    @staticmethod
    def of(logits: Ragged, labels: Ragged, blank: int, max_labels: int | None) -> "Lattice":
        (_, time, classes), log_probs = logits.values.shape, log_probs_of(logits)
        most = labels.segment_ids.shape[1] if max_labels is None else max_labels
        size = jax.core.min_dim(jax.core.min_dim(most, labels.segment_ids.shape[1]), time)
        index, bad = as_index(labels.values, classes)
        counts = layout.lengths(labels.segment_ids, labels.num_segments)
        last = layout.bounds(labels.segment_ids, labels.num_segments)[1][:, None]
        back = jnp.arange(size + 1, dtype=jnp.int32)[None, ::-1]
        transcripts = jnp.where(back < counts[:, None], take(index.ravel(), last - back), -1)
        faulty = pool(labels.with_values(bad | (index == blank)), "max") | (counts > most)
        return Lattice(logits.with_values(log_probs), blank, transcripts, counts, faulty)

    def scores(self, join: Callable[[Array, Array], Array], marks: Array | None = None) -> Array:
        """Each sequence's log-probability, with ``join`` wherever two paths meet.

        ``marks`` ``[time, rows, places]`` are added to the labels' log-probabilities, so that the
        gradient with respect to them shows which labels the paths visit.
        """
        ids, size = self.frames.segment_ids, self.transcripts.shape[1]
        # Every path begins in the blanks of this place, just before the first label.
        first = take(size - 1 - self.counts, ids.T)
        places = jnp.arange(size, dtype=jnp.int32)[None]
        repeats = self.transcripts == jnp.roll(self.transcripts, -1, axis=1)
        rows, _, classes = self.frames.values.shape
        offsets = classes * jnp.arange(rows, dtype=jnp.int32)[:, None]

        @functools.partial(jax.checkpoint, prevent_cse=False, policy=_ONLY_SHARES)
        def step(scores: _Pair, now: PyTree) -> tuple[_Pair, _Pair]:
            """Advances the scores of the paths at each label, and in the blanks after it."""
            segment, fresh, first, frame, mark = now
            index = offsets + take(jnp.maximum(self.transcripts, 0), segment)
            label = (
                frame.ravel().at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
            )
            label, gap = label if mark is None else label + mark, frame[:, self.blank]
            start = jnp.where(places == first[:, None], 0, NEVER).astype(label.dtype)
            at, after = select(fresh, (jnp.full_like(start, NEVER), start), scores)
            either = join(at, after)
            # A label that repeats can be reached only through a blank.
            leaving = jnp.where(take(repeats, segment), after, either)
            arriving = jnp.pad(leaving[:, :-1], ((0, 0), (1, 0)), constant_values=NEVER)
            at, after = join(at, arriving) + label, either + gap[:, None]
            return (at, after), (at[:, -1], after[:, -1])

        fresh = (layout.starts(ids) | (ids < 0)).T
        inputs = ids.T, fresh, first, self.frames.values.swapaxes(0, 1), marks
        zeros = varying_as(
            jnp.zeros((rows, size), self.frames.values.dtype), (inputs, self.transcripts)
        )
        _, ends = lax.scan(step, (zeros, zeros), inputs)
        last = layout.bounds(ids, self.frames.num_segments)[1]
        return self.finish(join(*take([each.T.ravel() for each in ends], last, distinct=True)))

    def finish(self, total: Array) -> Array:
        """Corrects the scores of empty sequences, impossible transcripts and faulty labels."""
        empty = layout.bounds(self.frames.segment_ids, self.frames.num_segments)[1] < 0
        total = jnp.where(empty, jnp.where(self.counts == 0, 0, NEVER), total)
        return mark_invalid(self.faulty, jnp.where(total < NEVER / 2, -jnp.inf, total))

    def best_path(self) -> tuple[Array, Array]:
        """The Viterbi score and path. Backtracking is the gradient with respect to the marks."""
        shape = *self.frames.segment_ids.shape[::-1], self.transcripts.shape[1]
        marks = varying_as(
            jnp.zeros(shape, self.frames.values.dtype), (self.frames, self.transcripts)
        )
        scores, pull_back = jax.vjp(functools.partial(self.scores, _larger), marks)
        passed = lax.stop_gradient(pull_back(jnp.ones_like(scores))[0]) > 0
        places = jnp.arange(size := self.transcripts.shape[1], dtype=jnp.int32)[None, None]
        place = jnp.where(passed, places, -1).max(axis=2).T
        position = place - size + take(self.counts, self.frames.segment_ids)
        return scores, select(self.frames.mask, jnp.where(place < 0, -1, position))


def _larger(a: Array, b: Array) -> Array:
    """Unlike ``jnp.maximum``, it gives a tie's whole gradient to one side."""
    return jnp.where(checkpoint_name((a >= b) | jnp.isnan(a), "share"), a, b)


@jax.custom_jvp
def log_add(a: Array, b: Array) -> Array:
    """``jnp.logaddexp`` for finite numbers, which stores one factor for the backward pass."""
    return jnp.maximum(a, b) + jnp.log(1 + jnp.exp(jnp.where(a > b, b - a, a - b)))


@log_add.defjvp
def _log_add_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    a, b = primals
    smaller = jnp.exp(jnp.where(a > b, b - a, a - b))
    share = checkpoint_name(jnp.where(a > b, 1, smaller) / (1 + smaller), "share")
    return log_add(*primals), tangents[1] + share * (tangents[0] - tangents[1])
