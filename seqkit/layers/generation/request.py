"""Checks the arguments of ``generate`` and ``generate_stream``, and makes a ``Request`` of them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from seqkit._base import checks
from seqkit._base.arrays import PyTree, is_concrete
from seqkit.decoding.beams import checked_sizes
from seqkit.decoding.problem import Ends, end_tokens
from seqkit.layers.combinators import require_reader
from seqkit.layers.cross_attention import narrowed
from seqkit.layers.generation import edits
from seqkit.layers.generation.edits import Edits, ProcessLogits
from seqkit.layers.language import CausalLM
from seqkit.layers.sharding import without_fsdp
from seqkit.packing import pack
from seqkit.ragged import Ragged, require_same_ids
from seqkit.ragged.sharding import on_every_device
from seqkit.rnn.foreign import unwrapped


class Choice(NamedTuple):
    """The options of sampling, as the user gave them."""

    key: Array
    temperature: ArrayLike
    top_k: int | None
    top_p: ArrayLike | None


class Beams(NamedTuple):
    size: int
    wanted: int
    length_penalty: ArrayLike


class Request(NamedTuple):
    """One call. With neither ``choice`` nor ``beams``, decoding is greedy."""

    model: CausalLM
    prompts: Ragged
    state: PyTree
    context: Ragged | None
    max_length: int
    max_prompt_length: int | None
    with_state: bool
    edits: Edits
    choice: Choice | None
    beams: Beams | None


def checked(
    model: CausalLM,
    prompts: Ragged | Sequence[Sequence[int]],
    *,
    max_length: int,
    end: Ends,
    sampling: tuple[Array | None, ArrayLike, int | None, ArrayLike | None],
    controls: tuple[float, int, ProcessLogits | None],
    state: PyTree,
    with_state: bool,
    context: Ragged | None,
    max_prompt_length: int | None,
    beams: tuple[int | None, float, int | None] = (None, 0.0, None),
) -> Request:
    if not isinstance(model := unwrapped(model), CausalLM):
        raise TypeError(f"model is a {type(model).__name__}. Pass an sk.CausalLM.")
    batch, context = _whole(prompts if isinstance(prompts, Ragged) else pack(prompts), context)
    model._require_tokens("prompts", batch)
    choice, search = _choice(*sampling), _beams(*beams)
    if choice is not None and search is not None:
        raise ValueError(
            "Both key and beam_size were given. Pass one: key to sample, or beam_size to search."
        )
    max_length = checks.integer("max_length", max_length)
    if max_prompt_length is not None:
        max_prompt_length = checks.integer("max_prompt_length", max_prompt_length)
    if context is not None:
        require_reader(model)
        require_same_ids("prompts", batch, "context", context)
        context = narrowed(context)
    return Request(
        without_fsdp(model),
        batch,
        None if state is None else _state(state, batch.num_segments),
        context,
        max_length,
        max_prompt_length,
        bool(with_state),
        edits.checked(*controls, end_tokens(end), max_length),
        choice,
        search,
    )


@on_every_device
def _whole(prompts: Ragged, context: Ragged | None) -> tuple[Ragged, Ragged | None]:
    return prompts, context


def _choice(
    key: Array | None, temperature: ArrayLike, top_k: int | None, top_p: ArrayLike | None
) -> Choice | None:
    if key is not None:
        return Choice(key, temperature, top_k, top_p)
    tempered = not is_concrete(temperature) or not np.isin(temperature, (0, 1)).all()
    if tempered or top_k is not None or top_p is not None:
        raise ValueError("temperature, top_k and top_p are for sampling. Pass a key too.")
    return None


def _beams(beam_size: int | None, length_penalty: float, num_best: int | None) -> Beams | None:
    if beam_size is not None:
        return Beams(*checked_sizes(beam_size, num_best), length_penalty)
    if not is_concrete(length_penalty) or length_penalty:
        raise ValueError("length_penalty is for beam search. Pass beam_size too.")
    if num_best is not None:
        raise ValueError(
            "num_best is for beam search. Pass beam_size too, or repeat a prompt to sample it "
            "several times."
        )
    return None


def _state(state: PyTree, batch: int) -> PyTree:
    if hasattr(state, "scores"):
        raise TypeError("state is a whole result. Pass its .state, which with_state=True fills in.")
    state = checks.arrays("state", state, 1)
    checks.leading("state", state, (batch,), "prompts")
    return state
