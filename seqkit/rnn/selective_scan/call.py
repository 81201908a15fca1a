"""What a back end of the selective scan is given, and what it computes at a step."""

from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import Array

from seqkit.kernels.choice import Backends
from seqkit.ragged import Ragged

BACKENDS = Backends("selective_scan", "seqkit.rnn.selective_scan")
Result: TypeAlias = tuple[Array, Array]
"""The final states, and the values of the outputs."""


class Selection(NamedTuple):
    """One step: the first two are ``[state_size]``, and the others ``[channels]``."""

    queries: Array
    keys: Array
    values: Array
    durations: Array


class Call(NamedTuple):
    """A batch of ``Selection``, in float32 or wider. ``rates`` has the shape of one state."""

    x: Ragged
    rates: Array
    initial: Array | None
    reset: Array | None
    done: Array | None


def advance(rates: Array, state: Array, now: Selection) -> tuple[Array, Array]:
    state = jnp.exp(-rates * now.durations[None]) * state + now.keys[:, None] * now.values[None]
    return state, (now.queries[:, None] * state).sum(axis=0)
