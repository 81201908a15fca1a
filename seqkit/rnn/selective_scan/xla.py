"""The definition of the selective scan: the scan of its step, which keeps few of its states."""

import functools

import jax.numpy as jnp

from seqkit.rnn.backends import scan
from seqkit.rnn.backends.call import Call as CellCall
from seqkit.rnn.backends.call import Options
from seqkit.rnn.selective_scan.call import Call, Result, advance

_OPTIONS = Options("scan", remat=32)


def declines(call: Call) -> None:
    return None


def run(call: Call) -> Result:
    x, rates, initial, reset, done = call
    if initial is None:
        initial = jnp.zeros((x.num_segments, *rates.shape), rates.dtype)
    step = functools.partial(advance, rates)
    return scan.run(CellCall(step, x, initial, reset, done, None, _OPTIONS))
