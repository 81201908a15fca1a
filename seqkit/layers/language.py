"""A language model, and generating from it."""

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
from seqkit._base.arrays import PyTree, as_index, is_concrete, poison, select, take
from seqkit._base.summary import layer_repr
from seqkit.decoding.decoders import Decoded, beam_search, greedy_decode, sample_decode
from seqkit.decoding.problem import Ends
from seqkit.layers.combinators import require_layer
from seqkit.layers.protocol import Layer
from seqkit.ops.lookup import lookup, require_ids
from seqkit.ops.losses.head import OutputHead
from seqkit.ops.pooling import pool
from seqkit.ops.restructure import slice
from seqkit.ops.stepwise import shift
from seqkit.packing import pack
from seqkit.ragged import Ragged, assemble, flags_like, poison_broken
from seqkit.ragged.flags import Flags
from seqkit.ragged.sharding import by_rows, on_every_device
from seqkit.rnn.foreign import unwrapped

_LEAST_ROOM = 64


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class CausalLM:
    """A ``Layer`` from token ids to the logits of each next token.

    Attributes:
        embedding: ``[vocabulary, width]``.
        body: Any layer that does not look ahead. Its state is the model's.
        head: An ``OutputHead``, in which a tied matrix is the embedding. None is that alone.

    Examples:
        >>> model = sk.CausalLM(jnp.zeros((4, 8)), sk.StackedRNN.init(jax.random.key(0), 8, 8))
        >>> (model.loss(sk.pack([[1, 2, 3], [0, 1]])) / np.log(4)).round(3).tolist()
        [2.0, 1.0]
    """

    embedding: Array
    body: Layer
    head: OutputHead | None = None

    __repr__ = layer_repr

    def zero_state(
        self, *batch: int, dtype: DTypeLike | None = None, max_length: int | None = None
    ) -> PyTree:
        """The body's zero state, for inputs of the embedding's dtype unless a float's is given."""
        if dtype is None or not jnp.issubdtype(dtype, jnp.floating):
            dtype = self.embedding.dtype
        return self._body().zero_state(*batch, dtype=dtype, max_length=max_length)

    def __call__(
        self,
        x: Ragged,
        *,
        initial_state: PyTree = None,
        reset: Flags = None,
        done: Flags = None,
        key: Array | None = None,
    ) -> tuple[PyTree, Ragged]:
        """The final states, and logits ``[rows, time, vocabulary]``. To train, use ``loss``."""
        options = {"initial_state": initial_state, "reset": reset, "done": done, "key": key}
        state, y = self._features("x", x, **options)
        return state, y.with_values(select(y.mask, self._head().logits(y.values)))

    def step(self, state: PyTree, x: ArrayLike) -> tuple[PyTree, Array]:
        """Reads one token of one example. It is a step function for the decoders."""
        token, size = checks.integers("x", x), len(self.embedding)
        checks.shape("x", token, (), "one token (vmap maps a batch)")
        checks.in_range("x", token, size, f"The vocabulary has {size} tokens.")
        index, bad = as_index(token, size)
        state, y = self._body().step(state, poison(bad, take(self.embedding, index)))
        return state, self._head().logits(y)

    def loss(self, tokens: Ragged, *, where: Flags = None, key: Array | None = None) -> Array:
        """Each sequence's summed loss on its tokens after the first, ``[num_segments]``.

        It works through the vocabulary in blocks, and never holds every slot's logits.

        Args:
            tokens: Integers ``[rows, time]``.
            where: Counts only the flagged tokens, such as those of an answer: a ``Ragged`` in any
                layout, or ``[rows, time]``. Nothing predicts a first token, so that never counts.
            key: Turns dropout on.
        """
        return _losses(self._features("tokens", tokens, key=key)[1], tokens, self._head(), where)

    def _features(self, name: str, tokens: Ragged, **options: Any) -> tuple[PyTree, Ragged]:
        self._require_tokens(name, tokens)
        return self._body()(lookup(self.embedding, tokens), **options)

    def _require_tokens(self, name: str, tokens: Ragged) -> None:
        size = len(self.embedding)
        require_ids(name, tokens, size, f"The vocabulary has {size} tokens.")
        checks.shape(f"{name}.values", tokens.values, tokens.segment_ids.shape, "[rows, time]")

    def _body(self) -> Layer:
        require_layer("body", self.body)
        return self.body

    def _head(self) -> OutputHead:
        head = OutputHead((None,)) if self.head is None else self.head
        if not isinstance(head, OutputHead):
            raise TypeError(f"head is a {type(head).__name__}. Pass an sk.OutputHead, or None.")
        return head.tie(*(self.embedding for matrix in head.weights if matrix is None))


@by_rows(flags=("where",))
def _losses(y: Ragged, tokens: Ragged, head: OutputHead, where: Flags) -> Array:
    counted = flags_like("where", tokens.mask if where is None else where, tokens)
    targets, wanted = shift(tokens.with_values((tokens.values, counted.values)), steps=-1).values
    losses = head.softmax_loss(y.values, targets, where=wanted)
    return poison_broken(pool(tokens.with_values(losses), "sum"), counted)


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
    """Reads prompts of any lengths in one pass, and continues each.

    It is greedy, unless there is a ``key`` to sample with, or a ``beam_size``. The options are
    those of ``sample_decode`` and ``beam_search``. A repeated call compiles nothing.

    Args:
        model: The language model.
        prompts: Token ids, as a batch in any layout or as lists. Each needs at least one.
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
    room = _room_for(prompts) + checks.integer("max_length", max_length)
    state, last, unused = _prefill(model, prompts, room)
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
        raise ValueError("Both key and beam_size were given. Pass one: to sample, or for a beam.")
    tempered = not is_concrete(temperature) or not np.isin(temperature, (0, 1)).all()
    if key is None and (tempered or top_k is not None or top_p is not None):
        raise ValueError("temperature, top_k and top_p are for sampling. Pass a key too.")
    if beam_size is None and (not is_concrete(length_penalty) or length_penalty):
        raise ValueError("length_penalty is for a beam. Pass beam_size too.")


def _room_for(prompts: Ragged) -> int:
    """The longest prompt, rounded up so that few sizes are compiled. Under ``jit``, a whole row."""
    time = prompts.segment_ids.shape[1]
    if not is_concrete(lengths := prompts.lengths):
        return time
    if (empty := np.asarray(prompts.segment_mask) & (np.asarray(lengths) == 0)).any():
        raise ValueError(
            f"prompts[{empty.argmax()}] is empty, so there is nothing to go on from. "
            "Begin it with the token that starts a text."
        )
    return min(time, max(_LEAST_ROOM, 1 << (int(lengths.max(initial=1)) - 1).bit_length()))


@functools.partial(compiling.jit, static_argnames="room")
def _prefill(model: CausalLM, prompts: Ragged, room: int) -> tuple[PyTree, Array, Array]:
    """The state before each prompt's last token, that token, and which ids are unused."""
    earlier = slice(prompts, 0, jnp.maximum(prompts.lengths - 1, 0))
    start = model.zero_state(prompts.num_segments, max_length=room)
    state, _ = model._features("prompts", earlier, initial_state=start)
    # A token that no vocabulary has makes an empty prompt NaN.
    ids, _ = as_index(prompts.values, len(model.embedding))
    last = pool(prompts.with_values(ids), "last", empty=-1)
    return state, jnp.where(prompts.segment_mask, last, 0), ~prompts.segment_mask
