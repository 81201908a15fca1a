"""The Flax peer, with the same compiler options as seqkit."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import seqkit as sk
from benchmarks.classifier import Batches, compiled_side, count
from benchmarks.measure import Side
from benchmarks.reviews import padded


def classifier_side(
    name: str, params: Any, batches: Batches, train: bool, *, devices: int = 1, half: bool = False
) -> Side:
    """``nnx.RNN`` over Flax's fused cells, on batches padded to their longest sequence."""
    unroll = 1 if jax.default_backend() == "cpu" else 8
    dtype = jnp.float16 if half else jnp.float32
    layers = nnx.List(
        nnx.RNN(_flax_cell(cell, dtype), unroll=unroll) for cell in params["rnn"].cells
    )
    structure, weights, rest = nnx.split(layers, nnx.Param, ...)

    def losses(params: Any, batch: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, int]:
        ids, lengths = batch
        x = params["embedding"][ids]
        for layer in nnx.merge(structure, params["rnn"], rest, copy=True):
            x = layer(x, initial_carry=_flax_carry(layer.cell, len(ids), dtype))
        real = jnp.arange(ids.shape[1])[None] < lengths[:, None]
        logits = x.mean(axis=1, where=real[..., None], dtype=jnp.float32) @ params["output"]
        return jax.nn.softplus(-logits).sum(), len(ids)

    shards = [tuple(np.stack(np.split(a, devices)) for a in padded(batch)) for batch in batches]
    return compiled_side(
        name, losses, {**params, "rnn": weights}, shards, count(batches), train, devices
    )


def _flax_cell(cell: sk.LSTM | sk.GRU, dtype: Any) -> Any:
    is_lstm = isinstance(cell, sk.LSTM)
    kind = nnx.OptimizedLSTMCell if is_lstm else nnx.GRUCell
    twin = kind(cell.input_size, cell.hidden_size, dtype=dtype, rngs=nnx.Rngs(0))
    twin.dense_i.kernel[...], twin.dense_h.kernel[...] = cell.input_kernel, cell.recurrent_kernel
    (twin.dense_h if is_lstm else twin.dense_i).bias[...] = cell.bias
    return twin


def _flax_carry(cell: Any, batch: int, dtype: Any) -> Any:
    zeros = jnp.zeros((batch, cell.hidden_features), dtype)
    return zeros if isinstance(cell, nnx.GRUCell) else (zeros, zeros)
