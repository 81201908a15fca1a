"""The model that every side runs: an embedding, two recurrent layers, a mean and one logit.

A training step is the loss and the gradient of every weight, with no optimiser, which would be
the same for all. The label is always 1.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import seqkit as sk
from benchmarks.measure import Side, jax_side, norms
from benchmarks.reviews import WORDS, padded
from seqkit.recipes.training.devices import Devices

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


def seqkit_losses(
    params: Any, x: sk.Ragged, dtype: Any = jnp.float32, kernel: str = "auto"
) -> tuple[jax.Array, jax.Array]:
    """The summed loss, and the number of sequences."""
    x = sk.lookup(params["embedding"], x)
    _, y = params["rnn"](x.with_values(x.values.astype(dtype)), kernel=kernel)
    logits = sk.pool(y, "mean").astype(jnp.float32) @ params["output"]
    return jax.nn.softplus(-logits).sum(where=x.segment_mask), x.segment_mask.sum()


def seqkit_side(
    name: str,
    params: Any,
    batches: Sequence[sk.Ragged],
    train: bool,
    devices: int = 1,
    **options: Any,
) -> Side:
    def shards(x: sk.Ragged) -> sk.Ragged:
        values, ids = (
            np.asarray(a).reshape(devices, -1, a.shape[1]) for a in (x.values, x.segment_ids)
        )
        own = (
            sk.Ragged(v, i, np.isin(np.arange(x.num_segments), i))
            for v, i in zip(values, ids, strict=True)
        )
        return jax.tree.map(lambda *leaves: np.stack(leaves), *own)

    tokens = sum(int(x.mask.sum()) for x in batches)
    losses = functools.partial(seqkit_losses, **options)
    return _side(name, losses, params, [shards(x) for x in batches], tokens, train, devices)


def flax_side(
    params: Any, batches: Batches, train: bool, devices: int = 1, half: bool = False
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
    name = "Flax" if devices == 1 else f"Flax, {devices} devices"
    name += " float16" * half
    return _side(name, losses, {**params, "rnn": weights}, shards, count(batches), train, devices)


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


def _side(
    name: str,
    losses: Callable[..., Any],
    params: Any,
    batches: Any,
    tokens: int,
    train: bool,
    devices: int,
) -> Side:
    """``batches`` have a leading axis over the devices, as in the recipes' own training step."""

    def step(params: Any, batch: Any) -> Any:
        if train:
            (total, number), grads = jax.value_and_grad(losses, has_aux=True)(params, batch)
        else:
            (total, number), grads = losses(params, batch), {}
        return mesh.summed((total, number, grads)), None

    def numbers(result: Any) -> list[float]:
        """The mean loss, and the size of the gradient that has come through every layer."""
        total, number, grads = result[0]
        return [size / int(number) for size in norms((total, grads.get("embedding")))]

    mesh = Devices(jax.devices()[:devices])
    calls = [(mesh.replicate(params), batch) for batch in mesh.prefetch(batches)]
    return jax_side(name, mesh.compile(step), calls, tokens, numbers=numbers)
