"""The definition of ``selective_scan``: a loop over its step, checkpointed every 32 steps."""

import functools

import jax.numpy as jnp
from jax import Array

from seqkit.rnn.backends import scan
from seqkit.rnn.backends.call import Call as CellCall
from seqkit.rnn.backends.call import Options
from seqkit.rnn.selective_scan.call import Call, Result, Selection

_OPTIONS = Options("scan", remat=32)


def selective_scan_step(rates: Array, state: Array, now: Selection) -> tuple[Array, Array]:
    """One step of one sequence: the next state ``[state_size, channels]``, and the output."""
    state = jnp.exp(-rates * now.durations[None]) * state + now.keys[:, None] * now.values[None]
    return state, (now.queries[:, None] * state).sum(axis=0)


def declines(call: Call) -> None:
    return None


def run(call: Call) -> Result:
    x, rates, initial, reset, done = call
    if initial is None:
        initial = jnp.zeros((x.num_segments, *rates.shape), rates.dtype)
    step = functools.partial(selective_scan_step, rates)
    return scan.run(CellCall(step, x, initial, reset, done, None, _OPTIONS))
