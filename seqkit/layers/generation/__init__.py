"""Generation from a language model: a prefill, then decoding step by step."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from seqkit._base import checks, compiling
from seqkit._base.arrays import PyTree, as_index, is_concrete, mark_invalid, select
from seqkit._base.summary import layer_repr
from seqkit.decoding import closures
from seqkit.decoding.decoders import Decoded, beam_search, greedy_decode, sample_decode
from seqkit.decoding.problem import Ends
from seqkit.layers.combinators import require_layer
from seqkit.layers.containers import register_container
from seqkit.layers.language import CausalLM
from seqkit.layers.protocol import Layer
from seqkit.ops.lookup import lookup, require_ids
from seqkit.ops.losses.head import OutputHead
from seqkit.ops.matmul import take_rows
from seqkit.ops.pooling import pool
from seqkit.ops.restructure import slice
from seqkit.ops.stepwise import shift
from seqkit.packing import pack
from seqkit.ragged import Ragged, assemble, flags_like, mark_broken, require_ragged
from seqkit.ragged.flags import Flags
from seqkit.ragged.sharding import by_rows, on_every_device
from seqkit.rnn.foreign import unwrapped

_MIN_PROMPT_CAPACITY = 64


@on_every_device
def generate(
    model: CausalLM,
    prompts: Ragged | Sequence[Sequence[int]],
    *,
    max_length: int,
    end: Ends = None,
    key: Array | None = None,
    temperature: ArrayLike = 1.0,
    top_k: int | None = None,
    top_p: ArrayLike | None = None,
    beam_size: int | None = None,
    length_penalty: float = 0.0,
) -> Decoded:
    """Continues prompts of any lengths: one packed prefill for all, then decoding step by step.

    Decoding is greedy, unless there is a ``key`` to sample with, or a ``beam_size``. The options
    are those of ``sample_decode`` and ``beam_search``. Any KV caches are allocated to fit.

    A repeated call compiles nothing. If the model holds your own functions or classes, each call
    traces them again, to notice a change in a value that they read. Under your own ``jax.jit``,
    that happens only once.

    Args:
        model: The language model.
        prompts: Token ids, as a batch in any layout or as lists. None may be empty.
        max_length: The most new tokens. An end token counts as one.
        end: The token that ends a sequence, or several.

    Returns:
        The new tokens alone, with the ids of their prompts.

    Examples:
        >>> counter = sk.CausalLM(jnp.eye(6), sk.Stepwise(lambda x: jnp.roll(x, 1)))
        >>> found = sk.generate(counter, [[0, 1], [3]], max_length=9, end=5)
        >>> [s.tolist() for s in sk.unpack(found.tokens)]
        [[2, 3, 4], [4]]
    """
    if not isinstance(model := unwrapped(model), CausalLM):
        raise TypeError(f"model is a {type(model).__name__}. Pass an sk.CausalLM.")
    prompts = prompts if isinstance(prompts, Ragged) else pack(prompts)
    model._require_tokens("prompts", prompts)
    _check_search(key, temperature, top_k, top_p, beam_size, length_penalty)
    capacity = _prompt_capacity(prompts) + checks.integer("max_length", max_length)
    fingerprint = closures.fingerprint(
        functools.partial(_prefill, capacity=capacity), model, prompts
    )
    prefill = _prefill if fingerprint is None else _compiled_prefill
    state, last, unused = prefill(model, prompts, capacity=capacity, fingerprint=fingerprint)
    problem = model.step, state, last
    limits: dict[str, Any] = {"max_length": max_length, "end": end, "finished": unused}
    if beam_size is not None:
        found = beam_search(*problem, beam_size=beam_size, length_penalty=length_penalty, **limits)
    elif key is not None:
        limits |= {"temperature": temperature, "top_k": top_k, "top_p": top_p}
        found = sample_decode(*problem, key=key, **limits)
    else:
        found = greedy_decode(*problem, **limits)
    tokens = assemble(found.tokens.values, found.tokens.segment_ids, prompts.segment_mask)
    return Decoded(tokens, found.scores, found.finished & ~unused)


def _check_search(
    key: Array | None,
    temperature: ArrayLike,
    top_k: int | None,
    top_p: ArrayLike | None,
    beam_size: int | None,
    length_penalty: float,
) -> None:
    if key is not None and beam_size is not None:
        raise ValueError(
            "Both key and beam_size were given. Pass one: key to sample, or beam_size to search."
        )
    tempered = not is_concrete(temperature) or not np.isin(temperature, (0, 1)).all()
    if key is None and (tempered or top_k is not None or top_p is not None):
        raise ValueError("temperature, top_k and top_p are for sampling. Pass a key too.")
    if beam_size is None and (not is_concrete(length_penalty) or length_penalty):
        raise ValueError("length_penalty is for beam search. Pass beam_size too.")


def _prompt_capacity(prompts: Ragged) -> int:
    """The longest prompt, rounded up so that few sizes are compiled. Under ``jit``, a whole row."""
    time = prompts.segment_ids.shape[1]
    if not is_concrete(lengths := prompts.lengths):
        return time
    if (empty := np.asarray(prompts.segment_mask) & (np.asarray(lengths) == 0)).any():
        raise ValueError(
            f"prompts[{empty.argmax()}] is empty, so there is nothing to continue. "
            "Begin it with the token that starts a text."
        )
    return min(time, max(_MIN_PROMPT_CAPACITY, 1 << (int(lengths.max(initial=1)) - 1).bit_length()))


def _prefill(
    model: CausalLM, prompts: Ragged, *, capacity: int, fingerprint: str | None = None
) -> tuple[PyTree, Array, Array]:
    """The state before each prompt's last token, that token, and which ids are unused.

    ``fingerprint`` is here only to be part of the cache key of ``jit``.
    """
    earlier = slice(prompts, 0, jnp.maximum(prompts.lengths - 1, 0))
    start = model.zero_state(prompts.num_segments, max_length=capacity)
    state, _ = model._features("prompts", earlier, initial_state=start)
    # An empty prompt gets the token -1, which makes its results NaN.
    ids, _ = as_index(prompts.values, model.embedding.shape[0])
    last = pool(prompts.with_values(ids), "last", empty=-1)
    return state, jnp.where(prompts.segment_mask, last, 0), ~prompts.segment_mask


_compiled_prefill = compiling.jit(_prefill, static_argnames=("capacity", "fingerprint"))
