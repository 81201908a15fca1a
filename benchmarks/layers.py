"""Stacks of layers: how generating and training grow with length, batch and depth."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import seqkit as sk
from benchmarks.measure import Case, Side, jax_side, norms, without_kernels
from benchmarks.reviews import Reviews, packed, some
from benchmarks.setting import size

WIDTH, WORDS, BATCH = 128, 1000, 16


def hybrid(blocks: int, window: int | None = 64, scan: bool = False) -> sk.CausalLM:
    """A block is a Mamba-2, an attention and an MLP, each in a residual after a norm."""

    def block(key: jax.Array) -> sk.Sequential:
        keys = jax.random.split(key, 3)
        layers = [
            sk.Mamba2.init(keys[0], WIDTH, state_size=32),
            sk.Attention.init(keys[1], WIDTH, heads=2, window=window),
            sk.MLP.init(keys[2], WIDTH, 2 * WIDTH),
        ]
        return sk.Sequential([sk.Residual([sk.RMSNorm.init(WIDTH), own]) for own in layers])

    first, *keys = jax.random.split(jax.random.key(0), blocks + 1)
    embedding = 0.02 * jax.random.normal(first, (WORDS, WIDTH))
    return sk.CausalLM(embedding, sk.Sequential(map(block, keys), scan=scan))


def _texts(count: int, length: int, **shape: int) -> sk.Ragged:
    return sk.pack(list(np.random.default_rng(0).integers(WORDS, size=(count, length))), **shape)


def _decoded(model: sk.CausalLM, state: Any, steps: int, end: int | None = None) -> jax.Array:
    return sk.greedy_decode(model.step, state, 1, max_length=steps, end=end).tokens.values


def _scanned(model: sk.CausalLM, state: Any, steps: int) -> jax.Array:
    def step(carry: Any, _: None) -> tuple[Any, jax.Array]:
        state, logits = jax.vmap(model.step)(*carry)
        return (state, logits.argmax(1)), logits.argmax(1)

    return lax.scan(step, (state, jnp.ones(BATCH, int)), length=steps)[1].T


def _generating(name: str, decode: Any, model: sk.CausalLM, state: Any, steps: int) -> Side:
    program = jax.jit(functools.partial(decode, steps=steps))
    return jax_side(name, program, [(model, state)], BATCH * steps, numbers=norms)


def cache(reviews: Reviews) -> Iterator[Case]:
    """With an end token that never comes, all three sides take every step."""
    model, steps = hybrid(2, window=None), 64
    state = model.zero_state(BATCH, max_length=2048)
    unsaid = int(np.setdiff1d(np.arange(WORDS), _decoded(model, state, steps))[0])
    ways = {
        "greedy_decode": _decoded,
        "with an end token": functools.partial(_decoded, end=unsaid),
        "a bare lax.scan": _scanned,
    }
    sides = [_generating(name, way, model, state, steps) for name, way in ways.items()]
    yield Case("Decoding with 64 MiB of caches", sides)


def late_tokens(reviews: Reviews) -> Iterator[Case]:
    model, sides = hybrid(2), []
    for read in (10, 1000):
        state, _ = model(_texts(BATCH, read), initial_state=model.zero_state(BATCH))
        mebibytes = sum(leaf.nbytes for leaf in jax.tree.leaves(state)) / 2**20
        name = f"after {read:,} tokens, a state of {mebibytes:.1f} MiB"
        sides.append(_generating(name, _decoded, model, state, 16))
        sides[-1].numbers = None
    yield Case("Decoding through a window", sides)


def _training(name: str, model: sk.CausalLM, tokens: sk.Ragged) -> Side:
    jax.clear_caches()  # An earlier side would otherwise have traced the layers for this one.
    program = jax.jit(jax.value_and_grad(lambda model, tokens: model.loss(tokens).sum()))
    return jax_side(name, program, [(model, tokens)], int(tokens.mask.sum()))


def one_of_each(width: int) -> dict[str, sk.Layer]:
    key = jax.random.key(0)
    return {
        "LSTM": sk.StackedRNN.init(key, width, width),
        "Mamba2": sk.Mamba2.init(key, width),
        "GatedDeltaNet": sk.GatedDeltaNet.init(key, width),
        "Attention": sk.Attention.init(key, width, heads=4),
    }


def layer_gradient(layer: sk.Layer, values: jax.Array, x: sk.Ragged) -> Any:
    def loss(layer: sk.Layer, values: jax.Array) -> jax.Array:
        return jnp.square(layer(x.with_values(values))[1].values).sum()

    return jax.value_and_grad(loss, (0, 1))(layer, values)


def whole_layers(reviews: Reviews) -> Iterator[Case]:
    """A token counts in proportion to the weights, so a lead of 2 is half the LSTM's rate."""
    x, width, sides = packed(some(reviews, 32)), size(256, 8), []
    values = np.random.default_rng(0).normal(size=(*x.values.shape, width)).astype(np.float32)
    program = jax.jit(layer_gradient, compiler_options=sk.compiler_options())
    layers = one_of_each(width)
    weights = {name: sum(a.size for a in jax.tree.leaves(own)) for name, own in layers.items()}
    for name in size(layers, ["Attention"]):
        work = (
            program,
            [(layers[name], values, x)],
            int(x.mask.sum()) * weights[name] // weights["LSTM"],
        )
        sides.append(jax_side(name, *work))
        sides += [dataclasses.replace(s, name=f"{name}, XLA") for s in without_kernels(*work)]
    yield Case(f"A layer of {width} on 32 reviews, by weights × tokens", sides)


def stack_scaling(reviews: Reviews) -> Iterator[Case]:
    """Linear growth shows as a lead of 1, and twelve times the time as a lead of 1.2."""
    batches = {
        "16 sequences in 4 rows": _texts(16, 100, rows=4, time=400),
        "160 in 40 rows": _texts(160, 100, rows=40, time=400),
        "160 in 4 longer rows": _texts(160, 100, rows=4, time=4000),
    }
    sides = [_training(name, hybrid(1, window=None), x) for name, x in batches.items()]
    yield Case("Scaling of a hybrid", sides)


def depth(reviews: Reviews) -> Iterator[Case]:
    """The figure of interest is the time to compile."""
    tokens = _texts(8, 64, rows=2, time=256)
    for scan in (True, False):
        sides = [_training(f"{n} blocks", hybrid(n, scan=scan), tokens) for n in (4, 24)]
        yield Case(f"Depth of a hybrid, scan={scan}", sides)
