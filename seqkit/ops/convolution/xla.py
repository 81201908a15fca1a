"""The definition of the outputs of ``causal_conv``, in plain JAX."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from seqkit._base.arrays import flatten_slots, put, select, take
from seqkit.ops.convolution.call import Call
from seqkit.ragged import layout


def declines(call: Call) -> None:
    return None


def run(call: Call) -> Array:
    x, kernel, silu_bias, initial, reach = call
    history, time = len(kernel) - 1, x.segment_ids.shape[1]
    positions = jnp.where(x.mask, jnp.minimum(reach, x.positions), -1)
    padded = jnp.pad(x.values, ((0, 0), (history, 0), (0, 0)))
    terms = (
        select(positions >= history - k, padded[:, k : k + time]) * kernel[k][None, None]
        for k in range(history + 1)
    )
    y = flatten_slots(functools.reduce(jnp.add, terms))
    if initial is not None and history:
        # The initial state affects only a sequence's first window - 1 outputs.
        first, last = (bound[:, None] for bound in layout.bounds(x.segment_ids, x.num_segments))
        steps = jnp.arange(history, dtype=jnp.int32)[None]
        slots = jnp.where((first >= 0) & (first + steps <= last), first + steps, -1)
        reached = take(reach.ravel(), slots) > steps
        early = [
            select(reached[:, t], initial[:, t:]) * kernel[None, : history - t]
            for t in range(history)
        ]
        y = put(y, slots, jnp.stack([terms.sum(axis=1) for terms in early], axis=1), add=True)
    y = y if silu_bias is None else jax.nn.silu(y + silu_bias[None])
    return select(x.mask, y.reshape(x.values.shape))
