"""The model that every side runs: an embedding, two recurrent layers, a mean and one logit.

A training step is the loss and the gradient of every weight, with no optimiser, which would be
the same for all. The label is always 1.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import seqkit as sk
from benchmarks.measure import Side, jax_side, norms
from benchmarks.reviews import WORDS, padded

LAYERS = 2
Batches = Sequence[list[np.ndarray]]


def init(cell: Any, inputs: int, hidden: int) -> dict[str, Any]:
    keys = jax.random.split(jax.random.key(0), 3)
    return {
        "embedding": jax.random.normal(keys[0], (WORDS, inputs)),
        "rnn": sk.StackedRNN.init(keys[1], inputs, hidden, num_layers=LAYERS, cell=cell),
        "output": jax.random.normal(keys[2], (hidden,)),
    }


def flops_per_token(params: dict[str, Any], train: bool) -> float:
    weights = sum(c.input_kernel.size + c.recurrent_kernel.size for c in params["rnn"].cells)
    return 2 * weights * (3 if train else 1)


def count(batches: Batches) -> int:
    return sum(len(sequence) for batch in batches for sequence in batch)


def seqkit_loss(params: Any, x: sk.Ragged, dtype: Any = jnp.float32, **options: Any) -> jax.Array:
    x = sk.lookup(params["embedding"], x)
    _, y = params["rnn"](x.with_values(x.values.astype(dtype)), **options)
    logits = sk.pool(y, "mean").astype(jnp.float32) @ params["output"]
    return jax.nn.softplus(-logits).mean(where=x.segment_mask)


def seqkit_side(
    name: str, params: Any, batches: Sequence[sk.Ragged], train: bool, **options: Any
) -> Side:
    def loss(params: Any, x: sk.Ragged) -> jax.Array:
        return seqkit_loss(params, x, **options)

    tokens = sum(int(x.mask.sum()) for x in batches)
    return _side(name, loss, [(params, x) for x in batches], tokens, train)


def flax_side(params: Any, batches: Batches, train: bool) -> Side:
    """``nnx.RNN`` over Flax's fused cells, on batches padded to their longest sequence."""
    unroll = 1 if jax.default_backend() == "cpu" else 8
    layers = nnx.List(nnx.RNN(_flax_cell(cell), unroll=unroll) for cell in params["rnn"].cells)

    def loss(params: Any, ids: jax.Array, lengths: jax.Array) -> jax.Array:
        x = params["embedding"][ids]
        for layer in nnx.merge(structure, params["rnn"], rest, copy=True):
            x = layer(x, initial_carry=_flax_carry(layer.cell, len(ids)))
        real = jnp.arange(ids.shape[1])[None] < lengths[:, None]
        return jax.nn.softplus(-x.mean(axis=1, where=real[..., None]) @ params["output"]).mean()

    structure, weights, rest = nnx.split(layers, nnx.Param, ...)
    calls = [({**params, "rnn": weights}, *padded(batch)) for batch in batches]
    return _side("Flax", loss, calls, count(batches), train)


def _flax_cell(cell: sk.LSTM | sk.GRU) -> Any:
    is_lstm = isinstance(cell, sk.LSTM)
    kind = nnx.OptimizedLSTMCell if is_lstm else nnx.GRUCell
    twin = kind(cell.input_size, cell.hidden_size, rngs=nnx.Rngs(0))
    twin.dense_i.kernel[...], twin.dense_h.kernel[...] = cell.input_kernel, cell.recurrent_kernel
    (twin.dense_h if is_lstm else twin.dense_i).bias[...] = cell.bias
    return twin


def _flax_carry(cell: Any, batch: int) -> Any:
    zeros = jnp.zeros((batch, cell.hidden_features))
    return zeros if isinstance(cell, nnx.GRUCell) else (zeros, zeros)


def _side(name: str, loss: Callable[..., Any], calls: Any, tokens: int, train: bool) -> Side:
    def numbers(result: Any) -> list[float]:
        """The loss, and the size of the gradient that has come through every layer."""
        return norms((result[0], result[1]["embedding"]) if train else result)

    function = jax.value_and_grad(loss) if train else loss
    return jax_side(name, function, calls, tokens, options=sk.compiler_options(), numbers=numbers)
