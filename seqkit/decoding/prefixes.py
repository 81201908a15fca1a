"""CTC prefix beam search (Hannun et al., 2014), along the rows of a batch."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from seqkit._base import checks, compiling
from seqkit._base.arrays import PyTree, select, take, varying_as
from seqkit.decoding.beams import top_indices
from seqkit.decoding.decoders import Decoded
from seqkit.decoding.problem import Problem, TokenStep, checked, solved
from seqkit.ops.filtering import filter
from seqkit.ops.losses.ctc import classes_and_blank
from seqkit.ops.losses.lattice import NEVER, log_add, log_probs_of
from seqkit.ragged import Ragged, layout, mark_broken, mark_invalid_slots, require_ragged
from seqkit.ragged.sharding import on_every_device


@on_every_device
def ctc_beam_search(
    logits: Ragged,
    *,
    beam_size: int,
    blank: int = 0,
    step: TokenStep | None = None,
    state: PyTree = None,
    start: ArrayLike = 0,
    weight: ArrayLike = 1.0,
    bonus: ArrayLike = 0.0,
    end: int | None = None,
) -> Decoded:
    """CTC prefix beam search: the likeliest text of each sequence, summed over its alignments.

    A text's score is ``log p(text | frames) + weight * log p(text) + bonus * len(text)``, in which
    the first term counts only the alignments that stayed in the beam.

    Args:
        logits: ``[rows, time, classes]``, as in ``ctc_loss``.
        beam_size: How many prefixes to keep.
        blank: As in ``ctc_loss``.
        step: A language model for shallow fusion, ``(state, token) -> (state, logits)`` for one
            example. Its vocabulary begins with the classes, and may be larger. It runs for each
            prefix at each frame.
        state: ``[num_segments, ...]``, the language model's state before ``start``.
        start: The language model's first token: one for all, or ``[num_segments]``.
        weight: Multiplies the language model's log-probabilities.
        bonus: The insertion bonus for each label. It offsets a language model's bias towards short
            texts.
        end: The language model's end-of-text token, whose probability is then part of the score.

    Returns:
        The texts, laid out as by ``ctc_decode``, and their scores. All are ``finished``.

    Examples:
        >>> logits = sk.pack([np.log([[0.6, 0.4]] * 2)])  # The likeliest path is all blanks.
        >>> found = sk.ctc_beam_search(logits, beam_size=4)
        >>> sk.unpack(found.tokens)[0].tolist(), round(float(jnp.exp(found.scores[0])), 2)
        ([1], 0.64)
    """
    require_ragged("logits", logits)
    (classes, blank), count = classes_and_blank(logits, blank), logits.num_segments
    sizes = {"size": checks.integer("beam_size", beam_size), "blank": blank}
    for name, number in (("weight", weight), ("bonus", bonus)):
        checks.shape(name, checks.array(name, number), (), "one number")
    if step is None:
        if state is not None or end is not None:
            raise ValueError("state and end are for a language model. Pass its step too.")
        tokens, scores = _without_model(None, logits, weight, bonus, **sizes)
    else:
        start = checks.one_or_each("start", checks.integers("start", start), count, "num_segments")
        end = None if end is None else checks.integer("end", end, minimum=0)
        model = checked(step, state, start, 1, end, None, False)
        if model.vocabulary < classes - (blank == classes - 1):
            raise ValueError(
                f"step scores {model.vocabulary} tokens, but there are {classes} classes. "
                "Give it a token for each, under the same number."
            )
        tokens, scores = solved(_search, model, logits, weight, bonus, **sizes)
    return Decoded(*mark_broken((tokens, scores), logits), jnp.asarray(logits.segment_mask))


class _Beam(NamedTuple):
    """One row's prefixes.

    Attributes:
        blank_end: The log-probability of each prefix's alignments that end in a blank.
        label_end: The log-probability of its alignments that end in a label.
        added: The rest of its score: the language model's part, and the insertion bonus.
        last: Its last label, or the blank if it has none.
        hash: A hash of the prefix, as two 32-bit words.
        parent: The hash of the prefix without its last label.
        model: The language model's state, and its log-probabilities for the next token.
    """

    blank_end: Array
    label_end: Array
    added: Array
    last: Array
    hash: Array
    parent: Array
    model: tuple[PyTree, Array] | None


def _search(
    model: Problem | None,
    logits: Ragged,
    weight: ArrayLike,
    bonus: ArrayLike,
    size: int,
    blank: int,
) -> tuple[Ragged, Array]:
    ids, log_probs = logits.segment_ids, log_probs_of(logits)
    classes, dtype = log_probs.shape[2], log_probs.dtype
    weight, bonus = jnp.asarray(weight, dtype), jnp.asarray(bonus, dtype)
    each = jnp.arange(classes, dtype=jnp.int32)[None]

    def lm_step(state: PyTree, tokens: Array) -> tuple[PyTree, Array] | None:
        if model is None:
            return None
        state, scores = jax.vmap(model.log_probs)(state, tokens)
        scores = weight * jnp.maximum(scores.astype(dtype), NEVER)
        return state, jnp.pad(scores, ((0, 0), (0, max(classes - model.vocabulary, 0))))

    def end_score(lm: tuple[PyTree, Array] | None) -> Array:
        return lm[1][:, model.ends[0]] if lm and model and model.ends else jnp.zeros((), dtype)

    def begin(lm: tuple[PyTree, Array] | None) -> _Beam:
        never, hashes = jnp.full(size, NEVER, dtype), jnp.zeros((size, 2), jnp.uint32)
        lm = jax.tree.map(lambda leaf: lax.broadcast(leaf, (size,)), lm)
        last = jnp.full(size, blank, jnp.int32)
        return _Beam(never.at[0].set(0), never, 0 * never, last, hashes + 1, hashes, lm)

    def advance(beam: _Beam, frame: Array) -> tuple[_Beam, Array]:
        """Candidates are ``[prefix, class]``, where the blank leaves the prefix as it is."""
        total, last = log_add(beam.blank_end, beam.label_end), beam.last
        longer = (
            jnp.where(each == last[:, None], beam.blank_end[:, None], total[:, None]) + frame[None]
        )
        # An extension that equals another prefix in the beam is merged into that prefix.
        live = total > NEVER / 2
        joins = (beam.parent[:, None] == beam.hash[None]).all(axis=2) & live[:, None] & live[None]
        twin = jnp.where(joins, jnp.arange(size, dtype=jnp.int32)[None], -1).max(axis=1)
        place = jnp.where(twin < 0, -1, twin * classes + last)
        joined = jnp.where(twin < 0, NEVER, take(longer.ravel(), place))
        longer = longer.ravel().at[place].set(NEVER, mode="drop", wrap_negative_indices=False)
        blank_end, label_end = total + frame[blank], log_add(beam.label_end + frame[last], joined)

        gain = bonus if beam.model is None else bonus + beam.model[1][:, :classes]
        added = beam.added[:, None] + jnp.where(each == blank, 0, gain)
        paths = jnp.where(
            each == blank, log_add(blank_end, label_end)[:, None], longer.reshape(size, -1)
        )
        picks = top_indices(lax.stop_gradient(paths + added).ravel(), size)
        parents, tokens = jnp.divmod(picks, classes)
        same = jax.tree.map(
            lambda leaf: leaf[parents], beam._replace(blank_end=blank_end, label_end=label_end)
        )
        lm = lm_step(same.model and same.model[0], jnp.where(tokens == blank, 0, tokens))
        scores = jnp.full_like(blank_end, NEVER), longer[picks], added.ravel()[picks]
        new = _Beam(*scores, tokens, _hashed(same.hash, tokens), same.hash, lm)
        return select(tokens == blank, same, new), picks

    def at_frame(beams: _Beam, now: PyTree) -> tuple[_Beam, PyTree]:
        segments, fresh, frames = now
        beams, picks = jax.vmap(advance)(select(fresh, starts(segments), beams), frames)
        ends = log_add(beams.blank_end, beams.label_end) + beams.added
        ends += jax.vmap(end_score)(beams.model) if model and model.ends else 0
        return beams, (picks, ends.argmax(axis=1).astype(jnp.int32), ends.max(axis=1))

    def starts(segments: Array) -> _Beam:
        return jax.vmap(begin, axis_size=segments.shape[0])(take(first, jnp.maximum(segments, 0)))

    def backtrack(chosen: Array, now: PyTree) -> tuple[Array, Array]:
        picks, best, ending = now
        chosen = jnp.where(ending, best, chosen)
        return jnp.divmod(jnp.take_along_axis(picks, chosen[:, None], axis=1)[:, 0], classes)

    first = lm_step(model and model.state, model and model.start)  # type: ignore[arg-type]
    inputs = ids.T, (layout.starts(ids) | (ids < 0)).T, log_probs.swapaxes(0, 1)
    nowhere = jnp.zeros(ids.shape[0], jnp.int32)
    beams, nowhere = varying_as((starts(nowhere), nowhere), (inputs, first, weight, bonus))
    _, (picks, best, scores) = lax.scan(at_frame, beams, inputs)
    tokens = lax.scan(backtrack, nowhere, (picks, best, layout.ends(ids).T), reverse=True)[1].T

    last = layout.bounds(ids, logits.num_segments)[1]
    scores = jnp.where(last < 0, end_score(first), take(scores.T.ravel(), last))
    lost = take(jnp.isnan(scores), ids)
    found = filter(mark_invalid_slots(logits.with_values(tokens), lost), (tokens != blank) | lost)
    return found, jnp.where(scores < NEVER / 2, -jnp.inf, scores)


_without_model = compiling.jit(_search, static_argnames=("size", "blank"))


def _hashed(hashes: Array, tokens: Array) -> Array:
    """Two prefixes in a beam have the same hash about once in 2 ** 64 times."""
    high, low = hashes[:, 0], hashes[:, 1] + tokens.astype(jnp.uint32)
    for factor in (0x85EBCA6B, 0xC2B2AE35, 0x9E3779B1):
        mixed = (low ^ (low >> 15)) * jnp.uint32(factor)
        high, low = low, high + (mixed ^ (mixed >> 13))
    return jnp.stack([high, low], axis=1)
