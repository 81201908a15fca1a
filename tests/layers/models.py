"""Layers that forget slowly, since the fast decays of a fresh one would hide a leak."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import seqkit as sk
from tests.helpers import randomised

KEY, WIDTH = jax.random.key(0), 4


def slow(make, *arguments, **options):
    layer = randomised(jax.eval_shape(lambda: make(KEY, *arguments, **options)))
    if isinstance(layer, sk.StackedRNN):
        forget = jnp.repeat(jnp.float32([0, 5, 0, 0]), WIDTH)
        return sk.StackedRNN([dataclasses.replace(c, bias=c.bias + forget) for c in layer.cells])
    return (
        dataclasses.replace(layer, log_rate=layer.log_rate - 5)
        if hasattr(layer, "log_rate")
        else layer
    )


def attention(**options):
    return slow(sk.Attention.init, WIDTH, **{"heads": 2, **options})


def block(mixer, **options):
    return sk.Residual([randomised(sk.RMSNorm.init(WIDTH)), mixer], **options)


RNN = slow(sk.StackedRNN.init, WIDTH, WIDTH)
MAMBA = slow(sk.Mamba.init, WIDTH, state_size=3)
SHORT_CONV = slow(sk.ShortConv.init, WIDTH, bias=True)
MAMBA2 = slow(sk.Mamba2.init, WIDTH, state_size=2, head_size=4)
DELTANET = slow(sk.GatedDeltaNet.init, WIDTH, heads=2)
MLP = slow(sk.MLP.init, WIDTH, 3)
SMALL = sk.Sequential([block(attention(window=3)), block(MLP), RNN])
HYBRID = sk.Sequential(
    [block(MAMBA2), block(attention(key_heads=1)), block(DELTANET, dropout=0.1), SMALL]
)


def batch(lengths=(7, 0, 3), dtype=np.float32, **shape):
    rng = np.random.default_rng(0)
    return sk.pack([rng.normal(size=(n, WIDTH)).astype(dtype) for n in lengths], **shape)
