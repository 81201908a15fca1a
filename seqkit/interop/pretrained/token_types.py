"""BERT's input layer, which adds an embedding of each token's type."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from seqkit._base import checks
from seqkit._base.arrays import PyTree
from seqkit._base.summary import layer_repr
from seqkit.layers.containers import register_container
from seqkit.layers.embedding import Embedding
from seqkit.layers.protocol import Layer
from seqkit.ops.lookup import require_ids
from seqkit.ragged import Ragged, require_ragged


@register_container
@dataclasses.dataclass(frozen=True, eq=False)
class TypedEmbedding:
    """Embeds token ids, or pairs ``(ids, types)``. Without types, every token has type 0.

    Attributes:
        tokens: Embeds the ids and their positions. Its state is this layer's.
        types: ``[types, width]``. In a pair of texts, the second has type 1.
        compute_dtype: The dtype of the result. None means that of the embedding.
    """

    tokens: Embedding
    types: Array
    compute_dtype: str | None = dataclasses.field(default=None, metadata={"static": True})

    __repr__ = layer_repr

    def zero_state(
        self, *batch: int, dtype: DTypeLike | None = None, max_length: int | None = None
    ) -> PyTree:
        return self.tokens.zero_state(*batch)

    def __call__(self, x: Ragged, **options: Any) -> tuple[PyTree, Ragged]:
        require_ragged("x", x)
        ids, types = map(x.with_values, _pair("x.values", x.values))
        state, y = self.tokens(ids, **options)
        size = self.types.shape[0]
        require_ids("types", types, size, f"The model has {size} token types.")
        return state, y.with_values(self._sum(y.values, Embedding(self.types)(types)[1].values))

    def step(self, state: PyTree, x: PyTree) -> tuple[PyTree, Array]:
        token, kind = _pair("x", x)
        types: Layer = Embedding(self.types)
        state, y = self.tokens.step(state, token)
        return state, self._sum(y, types.step(types.zero_state(), kind)[1])

    def _sum(self, tokens: Array, types: Array) -> Array:
        return (tokens + types.astype(tokens.dtype)).astype(self.compute_dtype or tokens.dtype)


def _pair(name: str, x: PyTree) -> tuple[Array, Array]:
    if not isinstance(x, tuple | list | dict):
        return x, jnp.zeros_like(checks.integers(name, x), jnp.int32)
    if isinstance(x, dict) or len(x) != 2:
        raise TypeError(
            f"{name} is a {type(x).__name__} of {len(x)} entries. Pass token ids, or a pair "
            "(ids, types), as sk.zip((ids, types)) makes."
        )
    return x[0], x[1]
