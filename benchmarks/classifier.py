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

import seqkit as sk
from benchmarks.measure import Side, jax_side, norms
from benchmarks.reviews import WORDS
from seqkit.recipes.training.devices import Devices

LAYERS = 2
Batches = Sequence[list[np.ndarray]]


def init(cell: Any, inputs: int, hidden: int, **options: Any) -> dict[str, Any]:
    keys = jax.random.split(jax.random.key(0), 3)
    rnn = sk.StackedRNN.init(keys[1], inputs, hidden, num_layers=LAYERS, cell=cell, **options)
    return {
        "embedding": jax.random.normal(keys[0], (WORDS, inputs)),
        "rnn": rnn,
        "output": jax.random.normal(keys[2], (rnn.output_size,)),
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
    tuned: bool = True,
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
    return compiled_side(
        name, losses, params, [shards(x) for x in batches], tokens, train, devices, tuned
    )


def compiled_side(
    name: str,
    losses: Callable[..., Any],
    params: Any,
    batches: Any,
    tokens: int,
    train: bool,
    devices: int,
    tuned: bool = True,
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

    mesh = Devices(jax.devices()[:devices], tuned=tuned)
    calls = [(mesh.replicate(params), batch) for batch in mesh.prefetch(batches)]
    return jax_side(name, mesh.compile(step), calls, tokens, numbers=numbers)
