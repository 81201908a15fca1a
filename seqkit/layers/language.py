"""A causal language model."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from seqkit._base import checks
from seqkit._base.arrays import PyTree, as_index, mark_invalid, select
from seqkit._base.division import Division
from seqkit._base.summary import layer_repr
from seqkit.layers.combinators import reads_context, require_layer, require_reader
from seqkit.layers.containers import register_container
from seqkit.layers.embedding import Embedding
from seqkit.layers.protocol import Layer, looks_ahead
from seqkit.ops.lookup import lookup, require_ids
from seqkit.ops.losses.head import OutputHead
from seqkit.ops.matmul import take_rows
from seqkit.ops.pooling import pool
from seqkit.ops.stepwise import expand, shift
from seqkit.ragged import Ragged, flags_like, require_ragged
from seqkit.ragged.flags import Flags
from seqkit.ragged.sharding import by_rows

_COMPUTE_DTYPES = ("bfloat16", "float16", "float32", "float64")


@register_container
@dataclasses.dataclass(frozen=True, eq=False)
class CausalLM:
    """A causal language model: a ``Layer`` from token ids to the logits of each next token.

    Attributes:
        embedding: ``[vocabulary, width]``.
        body: Any layer that does not look ahead. The model's state is the body's, with any KV
            caches in it.
        head: An ``OutputHead``, whose tied matrices are the embedding. With None, the logits use
            the tied embedding and no bias.
        compute_dtype: The dtype that the embedded tokens are cast to, and so that of the matmuls,
            activations and KV caches. With float32 weights, "bfloat16" is mixed precision: the
            gradients, logits and loss stay float32. None means the embedding's dtype.

    Examples:
        >>> model = sk.CausalLM(jnp.zeros((4, 8)), sk.StackedRNN.init(jax.random.key(0), 8, 8))
        >>> (model.loss(sk.pack([[1, 2, 3], [0, 1]])) / np.log(4)).round(3).tolist()
        [2.0, 1.0]
    """

    embedding: Array
    body: Layer
    head: OutputHead | None = None
    _: dataclasses.KW_ONLY
    compute_dtype: DTypeLike | None = dataclasses.field(default=None, metadata={"static": True})

    __repr__ = layer_repr

    def __post_init__(self) -> None:
        if isinstance(self.embedding, Embedding):
            raise TypeError(
                "embedding is an sk.Embedding. Pass its matrix, layer.embedding. For learned "
                "positions, begin the body with an sk.Positions."
            )
        if self.compute_dtype is not None:  # A name can be serialised, and compares as expected.
            object.__setattr__(self, "compute_dtype", compute_dtype_name(self.compute_dtype))
        with contextlib.suppress(TypeError):  # JAX also builds pytrees of placeholders.
            self._body()

    @property
    def reads_context(self) -> bool:
        """Whether the body reads a ``context``."""
        return reads_context(self._body())

    def zero_state(
        self, *batch: int, dtype: DTypeLike | None = None, max_length: int | None = None
    ) -> PyTree:
        """The body's zero state. Without a floating-point ``dtype``, it uses the model's own."""
        if dtype is None or not jnp.issubdtype(dtype, jnp.floating):
            dtype = self._dtype()
        return self._body().zero_state(*batch, dtype=dtype, max_length=max_length)

    def __call__(
        self,
        x: Ragged,
        *,
        initial_state: PyTree = None,
        reset: Flags = None,
        done: Flags = None,
        key: Array | None = None,
        context: Ragged | None = None,
    ) -> tuple[PyTree, Ragged]:
        """The final states, and logits ``[rows, time, vocabulary]``. To train, use ``loss``.

        ``context`` is what the body's cross-attention reads, such as an encoder's outputs. It has
        the ids of ``x``, in any layout.
        """
        options = {"initial_state": initial_state, "reset": reset, "done": done, "key": key}
        state, y = self._features("x", x, context=context, **options)
        return state, y.with_values(select(y.mask, self._head().logits(y.values)))

    def features(
        self,
        tokens: Ragged,
        *,
        initial_state: PyTree = None,
        reset: Flags = None,
        done: Flags = None,
        key: Array | None = None,
        context: Ragged | None = None,
    ) -> tuple[PyTree, Ragged]:
        """A call without the head: the final states, and the last hidden states.

        Those are ``[rows, time, width]``, in ``compute_dtype``. Use it to prefill a state, or as
        the input of a value head or a classifier.
        """
        options = {"initial_state": initial_state, "reset": reset, "done": done, "key": key}
        return self._features("tokens", tokens, context=context, **options)

    def step(self, state: PyTree, x: ArrayLike) -> tuple[PyTree, Array]:
        """One decoding step: one token of one example. Pass it to a decoder as its ``step``."""
        token, size = checks.integers("x", x), self.embedding.shape[0]
        checks.shape("x", token, (), "one token (vmap maps a batch)")
        checks.in_range("x", token, size, f"The vocabulary has {size} tokens.")
        index, bad = as_index(token, size)
        embedded = mark_invalid(bad, take_rows(self.embedding, index)).astype(self._dtype())
        state, y = self._body().step(state, embedded)
        return state, self._head().logits(y)

    def log_probs(
        self,
        tokens: Ragged,
        *,
        initial_state: PyTree = None,
        start: ArrayLike | None = None,
        context: Ragged | None = None,
        key: Array | None = None,
    ) -> Ragged:
        """The log-probability of each token given those before it, laid out like ``tokens``.

        Without ``start``, a first token gets 0, even after an ``initial_state``: a state holds no
        prediction. So to score the continuation of a prefix, pass what a decoder takes: the state
        before the prefix's last token, and that token as ``start``.

        Like ``loss``, it never holds the logits of all slots at once.

        Args:
            tokens: Integers ``[rows, time]``.
            initial_state: ``[num_segments, ...]``, the state that each sequence continues from.
            start: A token that the model reads before each sequence, so that the first token is
                scored too: one for all, or ``[num_segments]``.
            context: What the body's cross-attention reads, with the ids of ``tokens``.
            key: Turns dropout on.

        Examples:
            >>> model = sk.CausalLM(jnp.zeros((4, 8)), sk.RMSNorm.init(8))
            >>> jnp.exp(model.log_probs(sk.pack([[1, 2, 3]])).values).round(2).tolist()
            [[1.0, 0.25, 0.25]]
            >>> jnp.exp(model.log_probs(sk.pack([[2, 3]]), start=1).values).round(2).tolist()
            [[0.25, 0.25]]
        """
        options = {"initial_state": initial_state, "context": context, "key": key}
        losses, lead = self._losses(tokens, start, None, 0.0, **options)
        return shift(tokens.with_values(-losses.values), steps=lead)

    def loss(
        self,
        tokens: Ragged,
        *,
        where: Flags = None,
        key: Array | None = None,
        context: Ragged | None = None,
        label_smoothing: float = 0.0,
        initial_state: PyTree = None,
        start: ArrayLike | None = None,
    ) -> Array:
        """Each sequence's next-token cross-entropy, summed over its tokens: ``[num_segments]``.

        Without ``start``, nothing predicts a sequence's first token, so a sequence of ``n`` tokens
        has ``n - 1`` targets, even after an ``initial_state``. For the mean loss per token, divide
        by the number of targets, as in the example.

        The vocabulary is processed in blocks, so the logits of all slots are never held at once.

        Args:
            tokens: Integers ``[rows, time]``.
            where: Counts only the flagged tokens, such as those of an answer: a ``Ragged`` in any
                layout, or ``[rows, time]``. Without ``start``, a first token does not count even if
                it is flagged.
            key: Turns dropout on.
            context: What the body's cross-attention reads, with the ids of ``tokens``.
            label_smoothing: The share of each target's probability that is spread evenly over the
                vocabulary, as in PyTorch.
            initial_state: As in ``log_probs``.
            start: As in ``log_probs``.

        Examples:
            A model that is uniform over 8 words has a perplexity of 8:

            >>> model = sk.CausalLM(jnp.zeros((8, 4)), sk.RMSNorm.init(4))
            >>> tokens = sk.pack([[1, 2], [3, 4], []])
            >>> targets = jnp.maximum(tokens.lengths - 1, 0).sum(dtype=jnp.float32)
            >>> round(float(jnp.exp(model.loss(tokens).sum() / targets)), 3)
            8.0
        """
        options = {"initial_state": initial_state, "context": context, "key": key}
        return pool(self._losses(tokens, start, where, label_smoothing, **options)[0], "sum")

    def division(self) -> Division:
        """Tensor parallelism divides the embedding by vocabulary."""
        return Division({"embedding": 0})

    def _losses(
        self,
        tokens: Ragged,
        start: ArrayLike | None,
        where: Flags,
        smoothing: float,
        **options: Any,
    ) -> tuple[Ragged, int]:
        """The loss of the token that each slot predicts, and how many steps later that token is."""
        inputs, lead = (tokens, 1) if start is None else (self._after(start, tokens), 0)
        y = self._features("tokens", inputs, **options)[1]
        targets = _targets(tokens, lead, where)
        labels, wanted = targets.values
        losses = self._head().softmax_loss(
            y.values, labels, where=wanted, label_smoothing=smoothing
        )
        return targets.with_values(losses), lead

    def _after(self, start: ArrayLike, tokens: Ragged) -> Ragged:
        """``start``, then each sequence without its last token."""
        self._require_tokens("tokens", tokens)
        size, first = self.embedding.shape[0], checks.integers("start", start)
        first = checks.one_or_each("start", first, tokens.num_segments)
        remedy = f"The vocabulary has {size} tokens."
        checks.in_range("start", first, size, remedy, where=tokens.segment_mask)
        return _delayed(tokens, jnp.asarray(first), size)

    def _features(
        self, name: str, tokens: Ragged, *, context: Ragged | None = None, **options: Any
    ) -> tuple[PyTree, Ragged]:
        x = self._embedded(name, tokens)
        if context is not None:
            require_reader(self._body())
            options["context"] = context
        return self._body()(x, **options)

    def _embedded(self, name: str, tokens: Ragged) -> Ragged:
        self._require_tokens(name, tokens)
        x = lookup(self.embedding, tokens)
        return x.with_values(x.values.astype(self._dtype()))

    def _dtype(self) -> np.dtype:
        return jax.dtypes.canonicalize_dtype(self.compute_dtype or self.embedding.dtype)

    def _require_tokens(self, name: str, tokens: Ragged) -> None:
        require_ragged(name, tokens)
        size = self.embedding.shape[0]
        require_ids(name, tokens, size, f"The vocabulary has {size} tokens.")
        checks.shape(f"{name}.values", tokens.values, tokens.segment_ids.shape, "[rows, time]")

    def _body(self) -> Layer:
        require_layer("body", self.body)
        if looks_ahead(self.body):
            raise ValueError(
                f"body is a {type(self.body).__name__} that looks ahead, so it would see the "
                "tokens that it must predict. Make each of its layers causal. An encoder's "
                "outputs go in as context."
            )
        return self.body

    def _head(self) -> OutputHead:
        head = OutputHead((None,)) if self.head is None else self.head
        if not isinstance(head, OutputHead):
            raise TypeError(f"head is a {type(head).__name__}. Pass an sk.OutputHead, or None.")
        return head.tie(*(self.embedding for matrix in head.weights if matrix is None))


def compute_dtype_name(dtype: Any) -> str:
    name = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
    checks.choice("compute_dtype", name, _COMPUTE_DTYPES)
    return name


@by_rows()
def _delayed(tokens: Ragged, start: Array, vocabulary: int) -> Ragged:
    earlier = shift(tokens.with_values(as_index(tokens.values, vocabulary)[0]))
    first = expand(as_index(start, vocabulary)[0], tokens)
    return tokens.with_values(jnp.where(tokens.positions == 0, first.values, earlier.values))


@by_rows(flags=("where",))
def _targets(tokens: Ragged, lead: int, where: Flags) -> Ragged:
    """The token ``lead`` steps after each slot, and whether it counts. The ids keep any fault."""
    counted = flags_like("where", tokens.mask if where is None else where, tokens)
    return shift(counted.with_values((tokens.values, counted.values)), steps=-lead)
