"""A causal language model."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from seqkit._base import checks
from seqkit._base.arrays import PyTree, as_index, mark_invalid, select
from seqkit._base.summary import layer_repr
from seqkit.layers.combinators import require_layer
from seqkit.layers.containers import register_container
from seqkit.layers.protocol import Layer
from seqkit.ops.lookup import lookup, require_ids
from seqkit.ops.losses.head import OutputHead
from seqkit.ops.matmul import take_rows
from seqkit.ops.pooling import pool
from seqkit.ops.stepwise import shift
from seqkit.ragged import Ragged, flags_like, mark_broken, require_ragged
from seqkit.ragged.flags import Flags
from seqkit.ragged.sharding import by_rows

_COMPUTE_DTYPES = ("bfloat16", "float16", "float32", "float64")


@register_container
@dataclasses.dataclass(frozen=True, eq=False)
class CausalLM:
    """A causal language model: a ``Layer`` from token ids to the logits of each next token.

    Attributes:
        embedding: ``[vocabulary, width]``.
        body: Any causal layer. The model's state is the body's, with any KV caches in it.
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
        if self.compute_dtype is not None:  # A name can be serialised, and compares as expected.
            object.__setattr__(self, "compute_dtype", compute_dtype_name(self.compute_dtype))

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
    ) -> tuple[PyTree, Ragged]:
        """The final states, and logits ``[rows, time, vocabulary]``. To train, use ``loss``."""
        options = {"initial_state": initial_state, "reset": reset, "done": done, "key": key}
        state, y = self._features("x", x, **options)
        return state, y.with_values(select(y.mask, self._head().logits(y.values)))

    def step(self, state: PyTree, x: ArrayLike) -> tuple[PyTree, Array]:
        """One decoding step: one token of one example. Pass it to a decoder as its ``step``."""
        token, size = checks.integers("x", x), self.embedding.shape[0]
        checks.shape("x", token, (), "one token (vmap maps a batch)")
        checks.in_range("x", token, size, f"The vocabulary has {size} tokens.")
        index, bad = as_index(token, size)
        embedded = mark_invalid(bad, take_rows(self.embedding, index)).astype(self._dtype())
        state, y = self._body().step(state, embedded)
        return state, self._head().logits(y)

    def loss(self, tokens: Ragged, *, where: Flags = None, key: Array | None = None) -> Array:
        """Each sequence's next-token cross-entropy, summed over its tokens: ``[num_segments]``.

        Nothing predicts a sequence's first token, so a sequence of ``n`` tokens has ``n - 1``
        targets. For the mean loss per token, divide by the number of targets, as in the example.

        The vocabulary is processed in blocks, so the logits of all slots are never held at once.

        Args:
            tokens: Integers ``[rows, time]``.
            where: Counts only the flagged tokens, such as those of an answer: a ``Ragged`` in any
                layout, or ``[rows, time]``. A first token does not count even if it is flagged.
            key: Turns dropout on.

        Examples:
            A model that is uniform over 8 words has a perplexity of 8:

            >>> model = sk.CausalLM(jnp.zeros((8, 4)), sk.RMSNorm.init(4))
            >>> tokens = sk.pack([[1, 2], [3, 4], []])
            >>> targets = jnp.maximum(tokens.lengths - 1, 0).sum(dtype=jnp.float32)
            >>> round(float(jnp.exp(model.loss(tokens).sum() / targets)), 3)
            8.0
        """
        return _losses(self._features("tokens", tokens, key=key)[1], tokens, self._head(), where)

    def _features(self, name: str, tokens: Ragged, **options: Any) -> tuple[PyTree, Ragged]:
        self._require_tokens(name, tokens)
        x = lookup(self.embedding, tokens)
        return self._body()(x.with_values(x.values.astype(self._dtype())), **options)

    def _dtype(self) -> np.dtype:
        return jax.dtypes.canonicalize_dtype(self.compute_dtype or self.embedding.dtype)

    def _require_tokens(self, name: str, tokens: Ragged) -> None:
        require_ragged(name, tokens)
        size = self.embedding.shape[0]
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


def compute_dtype_name(dtype: Any) -> str:
    name = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
    checks.choice("compute_dtype", name, _COMPUTE_DTYPES)
    return name


@by_rows(flags=("where",))
def _losses(y: Ragged, tokens: Ragged, head: OutputHead, where: Flags) -> Array:
    counted = flags_like("where", tokens.mask if where is None else where, tokens)
    targets, wanted = shift(tokens.with_values((tokens.values, counted.values)), steps=-1).values
    losses = head.softmax_loss(y.values, targets, where=wanted)
    return mark_broken(pool(tokens.with_values(losses), "sum"), counted)
