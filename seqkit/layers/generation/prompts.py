"""Divides prompts into what the prefill reads, and the last tokens, which decoding starts from."""

from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from seqkit._base.arrays import AnyArray, PyTree, as_index, is_concrete
from seqkit.layers.generation import prefill, states
from seqkit.layers.generation.programs import Programs, bucket
from seqkit.layers.generation.request import Request
from seqkit.layers.language import CausalLM
from seqkit.ops.pooling import pool
from seqkit.ops.restructure import slice
from seqkit.ragged import Ragged


class Start(NamedTuple):
    """Where decoding starts. Every array is ``[batch, ...]``.

    Attributes:
        unread: The chunks that ``state`` has yet to read. None if it has read the prompts.
        last: Each prompt's last token, or -1 for a bad prompt, which makes its results NaN.
        seen: ``[batch, vocabulary]``, flags each prompt's tokens. None unless it is wanted.
    """

    state: PyTree
    last: AnyArray
    in_use: AnyArray
    seen: AnyArray | None
    unread: Iterator[Ragged] | None = None


def start_of(programs: Programs, request: Request) -> tuple[Start, int]:
    """Also returns the capacity that chose the sizes of the chunks."""
    prompts, state, bound = request.prompts, request.state, request.max_prompt_length
    if is_concrete((prompts.segment_ids, prompts.segment_mask)):
        lengths = _checked_lengths(prompts, bound)
        bound = bound or int(lengths.max(initial=1))
        if programs.eager:
            return _in_chunks(programs, request, lengths, bound)
        if state is not None and is_concrete(state):
            state, _ = _continued(programs, request, lengths)
        bound = request.max_prompt_length or min(bucket(bound), prompts.segment_ids.shape[1])
    bound = prompts.segment_ids.shape[1] if bound is None else bound
    arrays = request.model, prompts, state, request.context
    sizes = {"bound": bound, "capacity": bound + request.max_length}
    return programs.run(_at_once, *arrays, **sizes, wants_seen=request.edits.needs_prompt), 0


def _checked_lengths(prompts: Ragged, bound: int | None) -> np.ndarray:
    ids = np.asarray(prompts.segment_ids)
    lengths = np.bincount(ids[ids >= 0], minlength=prompts.num_segments)
    if (empty := np.asarray(prompts.segment_mask) & (lengths == 0)).any():
        raise ValueError(
            f"prompts[{empty.argmax()}] is empty, so there is nothing to continue. "
            "Begin it with the token that starts a text. A session's turn needs a token too."
        )
    if bound is not None and (lengths > bound).any():
        raise ValueError(
            f"prompts[{lengths.argmax()}] has {lengths.max()} tokens, but max_prompt_length is "
            f"{bound}. Raise it, or shorten the prompt."
        )
    return lengths


def _continued(programs: Programs, request: Request, lengths: np.ndarray) -> tuple[PyTree, int]:
    steps = np.where(lengths > 0, lengths + request.max_length, 0)
    return states.continued(programs, request.model, request.state, steps)


def _in_chunks(
    programs: Programs, request: Request, lengths: np.ndarray, bound: int
) -> tuple[Start, int]:
    """The host cuts up the prompts, so that no program depends on their layout or lengths."""
    model, prompts, batch = request.model, request.prompts, len(lengths)
    if request.state is None:
        # Beams copy their KV caches at every step, so they get no spare capacity.
        capacity = bucket(bound + request.max_length, batch if request.beams is None else None)
        state = states.new(programs, model, batch, capacity)
    else:
        state, capacity = _continued(programs, request, lengths)
    ids = np.asarray(prompts.segment_ids).ravel()
    order = np.argsort(ids, kind="stable")[np.count_nonzero(ids < 0) :]
    tokens, ids = np.asarray(prompts.values).ravel()[order], ids[order]
    is_last = np.diff(ids, append=-1) != 0
    earlier = prefill.chunks(tokens[~is_last], ids[~is_last], prompts.segment_mask, capacity)
    last, seen = np.zeros(batch, np.int32), None
    last[ids[is_last]] = tokens[is_last]
    if request.edits.needs_prompt:
        seen = np.zeros((batch, model.embedding.shape[0]), bool)
        seen[ids, tokens] = True
    return Start(state, last, prompts.segment_mask, seen, earlier), capacity


def _at_once(
    model: CausalLM,
    prompts: Ragged,
    state: PyTree,
    context: Ragged | None,
    *,
    bound: int,
    capacity: int,
    wants_seen: bool,
) -> Start:
    """Under a transform, the prompts are read in one call, as they are laid out."""
    batch, size, in_use = prompts.num_segments, model.embedding.shape[0], prompts.segment_mask
    earlier = slice(prompts, 0, jnp.maximum(prompts.lengths - 1, 0))
    state = model.zero_state(batch, max_length=capacity) if state is None else state
    state, _ = model._features("prompts", earlier, initial_state=state, context=context)
    tokens, _ = as_index(prompts.values, size)
    last = pool(prompts.with_values(tokens), "last", empty=-1)
    last = jnp.where(prompts.lengths > bound, -1, last)
    seen = _seen(prompts.segment_ids, tokens, batch, size) if wants_seen else None
    return Start(state, jnp.where(in_use, last, 0), in_use, seen)


def _seen(ids: Array, tokens: Array, batch: int, size: int) -> Array:
    flags = jnp.zeros((batch, size), bool)
    return flags.at[ids, tokens].set(True, mode="drop", wrap_negative_indices=False)
