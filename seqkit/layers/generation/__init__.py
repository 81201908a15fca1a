"""Generation from a language model: a prefill, then decoding step by step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from seqkit._base.arrays import PyTree, is_concrete
from seqkit.decoding.decoders import Decoded
from seqkit.decoding.problem import Ends
from seqkit.layers.generation import outliers
from seqkit.layers.generation.edits import ProcessLogits
from seqkit.layers.generation.request import checked
from seqkit.layers.generation.search import Search, generated
from seqkit.layers.language import CausalLM
from seqkit.ragged import Ragged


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
    num_best: int | None = None,
    repetition_penalty: float = 1.0,
    min_length: int = 0,
    process_logits: ProcessLogits | None = None,
    state: PyTree = None,
    with_state: bool = False,
    context: Ragged | None = None,
    max_prompt_length: int | None = None,
) -> Decoded:
    """Continues prompts of any lengths: a packed prefill for all, then decoding step by step.

    Decoding is greedy, unless there is a ``key`` to sample with, or a ``beam_size``. Their options
    are those of ``sample_decode`` and ``beam_search``. Any KV caches are allocated to fit.

    It needs no ``jit``, and is best without one. It then compiles a few small programs, which serve
    prompts of other lengths and other values of ``max_length`` too. If the model holds your own
    functions or classes, each call traces them again, to notice a change in a value that they read.

    Args:
        model: The language model.
        prompts: Token ids, as a batch in any layout or as lists. None may be empty.
        max_length: The most new tokens. An end token counts as one.
        end: The token that ends a sequence, or several.
        key: One key, or one for each prompt, whose answer is then independent of the others.
        repetition_penalty: As in transformers: for each token that is in the prompt or in the
            answer so far, it divides a positive logit and multiplies a negative one.
        min_length: The fewest new tokens before an end token, transformers' ``min_new_tokens``.
        process_logits: ``(logits, tokens, length) -> logits`` for one example, applied after the
            two options above. ``tokens[:length]`` is the answer so far. The rest of ``tokens``
            holds the size of the vocabulary. A beam search passes log-probabilities as ``logits``.
        state: What the prompts continue from: a ``zero_state``, or an earlier result's ``state``.
            It is left unchanged. Outside ``jit``, KV caches that are too small are grown.
        with_state: Also returns the ``state``, which has read the prompt and every new token, an
            end token too. The last of those is ``last``.
        context: What the body's cross-attention reads, with the ids of the prompts.
        max_prompt_length: Sizes the KV caches, which is of most use under ``jit``, where the
            lengths cannot be seen. A longer prompt is an error, or under ``jit`` gives NaN.

    Returns:
        The new tokens alone, with the ids of their prompts. With ``num_best``, prompt ``i``'s
        ``k``-th best has the id ``i * num_best + k``. The scores are the model's own
        log-probabilities, except that those of a beam search include the edits to the logits.

    Examples:
        >>> counter = sk.CausalLM(jnp.eye(6), sk.Stepwise(lambda x: jnp.roll(x, 1)))
        >>> found = sk.generate(counter, [[0, 1], [3]], max_length=9, end=5)
        >>> [s.tolist() for s in sk.unpack(found.tokens)]
        [[2, 3, 4], [4]]
    """
    request = checked(
        model,
        prompts,
        max_length=max_length,
        end=end,
        sampling=(key, temperature, top_k, top_p),
        controls=(repetition_penalty, min_length, process_logits),
        state=state,
        with_state=with_state,
        context=context,
        max_prompt_length=max_prompt_length,
        beams=(beam_size, length_penalty, num_best),
    )
    return outliers.apart(generated, request) if outliers.may_exist(request) else generated(request)


def generate_stream(
    model: CausalLM,
    prompts: Ragged | Sequence[Sequence[int]],
    *,
    max_length: int,
    end: Ends = None,
    key: Array | None = None,
    temperature: ArrayLike = 1.0,
    top_k: int | None = None,
    top_p: ArrayLike | None = None,
    repetition_penalty: float = 1.0,
    min_length: int = 0,
    process_logits: ProcessLogits | None = None,
    state: PyTree = None,
    with_state: bool = False,
    context: Ragged | None = None,
    max_prompt_length: int | None = None,
) -> TokenStream:
    """``generate``, as an iterator over each step's tokens. It takes a step only when asked to.

    The arguments, the tokens and the compiled programs are those of ``generate``. There is no beam
    search, whose tokens are not known until its end. It cannot be used under ``jit``.

    Examples:
        >>> counter = sk.CausalLM(jnp.eye(6), sk.Stepwise(lambda x: jnp.roll(x, 1)))
        >>> [t.tolist() for t in sk.generate_stream(counter, [[0, 1], [3]], max_length=9, end=5)]
        [[2, 4], [3, -1], [4, -1]]
    """
    request = checked(
        model,
        prompts,
        max_length=max_length,
        end=end,
        sampling=(key, temperature, top_k, top_p),
        controls=(repetition_penalty, min_length, process_logits),
        state=state,
        with_state=with_state,
        context=context,
        max_prompt_length=max_prompt_length,
    )
    search = Search(request)
    if not is_concrete((search.carry, search.sampling, search.problem)):
        raise TypeError(
            "generate_stream hands tokens to the host, so it cannot be traced. "
            "Call it outside jit, vmap and grad, or use sk.generate."
        )
    return TokenStream(search)


class TokenStream(Iterator[np.ndarray]):
    """What ``generate_stream`` returns: an iterator over each step's tokens, int32 ``[batch]``.

    A sequence gives -1 in place of its end token and after it, and so does an unused id. The
    iterator stops when all would. A sequence whose score is NaN gives the lowest int32.
    """

    def __init__(self, search: Search) -> None:
        self._search, self._is_over = search, False

    def __next__(self) -> np.ndarray:
        if not self._is_over and self._search.steps < self._search.request.max_length:
            tokens = np.asarray(self._search.advance(1))
            self._is_over = bool((tokens == -1).all())
            if not self._is_over:
                return tokens
        raise StopIteration

    def result(self) -> Decoded:
        """What ``generate`` would return if it had stopped here, with any ``state``."""
        return self._search.result()
