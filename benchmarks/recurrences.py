"""A decoder that reads a context, and ``linear_recurrence``, beside what they replace."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import seqkit as sk
from benchmarks.measure import Case, Side, jax_side, norms
from benchmarks.reviews import Reviews
from benchmarks.setting import size

Weights = dict[str, jax.Array]


def _side(name: str, loss: Callable[..., jax.Array], wrt: Any, layout: Any, tokens: int) -> Side:
    jax.clear_caches()  # So that the time to compile holds all of the tracing.
    gradient = jax.jit(jax.value_and_grad(loss), compiler_options=sk.compiler_options())
    return jax_side(name, gradient, [(wrt, layout)], tokens, numbers=norms)


def decoder_weights(width: int) -> Weights:
    shapes = {"query": (1, 1), "key": (1, 1), "input": (1, 3), "read": (1, 3), "state": (1, 3)}
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(size=np.multiply(shape, width)) for name, shape in shapes.items()}
    weights["score"] = rng.normal(size=width)
    return {name: jnp.asarray(w / width**0.5, jnp.float32) for name, w in weights.items()}


def _step(
    w: Weights, h: jax.Array, projected: jax.Array, keys: jax.Array, memory: jax.Array
) -> Any:
    """A GRU that reads a memory with the additive attention of Bahdanau et al. (2015)."""
    read = jax.nn.softmax(jnp.tanh(keys + (h @ w["query"])[None]) @ w["score"]) @ memory
    r, z, n = jnp.split(projected + read @ w["read"], 3)
    from_r, from_z, from_n = jnp.split(h @ w["state"], 3)
    z = jax.nn.sigmoid(z + from_z)
    h = z * h + (1 - z) * jnp.tanh(n + jax.nn.sigmoid(r + from_r) * from_n)
    return h, h


def decoder_loss(given: Any, x: sk.Ragged, **options: Any) -> jax.Array:
    w, values, memory = given

    def cell(h: jax.Array, x: jax.Array, memory: jax.Array) -> Any:
        return _step(w, h, x @ w["input"], memory @ w["key"], memory)

    options |= {"initial_state": jnp.zeros_like(memory[:, 0]), "context": memory}
    return jnp.square(sk.dynamic_rnn(cell, x.with_values(values), **options)[1].values).sum()


def plain_decoder_loss(given: Any, mask: jax.Array, checkpoint: bool = False) -> jax.Array:
    """The keys and the inputs are projected before the loop, by hand."""
    w, values, memory = given
    step, keys = jax.vmap(functools.partial(_step, w)), memory @ w["key"]

    def body(h: jax.Array, projected: jax.Array) -> Any:
        return step(h, projected, keys, memory)

    if checkpoint:
        body = jax.checkpoint(body, prevent_cse=False, policy=jax.checkpoint_policies.dots_saveable)
    _, y = jax.lax.scan(body, jnp.zeros_like(memory[:, 0]), values.swapaxes(0, 1) @ w["input"])
    return jnp.square(jnp.where(mask.T[..., None], y, 0)).sum()


def attention_decoder(reviews: Reviews) -> Iterator[Case]:
    count, time, places, width = size((32, 50, 50, 128), (4, 6, 5, 8))
    rng, w = np.random.default_rng(0), decoder_weights(width)
    memory = rng.normal(size=(count, places, width)).astype(np.float32)
    for kind, shortest in {"equal lengths": time, "mixed lengths": time // 5}.items():
        lengths = [time, *rng.integers(shortest, time + 1, count - 1)]
        x = sk.pack([rng.normal(size=(n, width)).astype(np.float32) for n in lengths], time=time)
        padded, tokens = sk.Ragged.from_padded(*x.to_padded()), int(sum(lengths))
        ours, theirs = (
            ((w, x.values, memory), x, tokens),
            ((w, padded.values, memory), padded.mask, tokens),
        )
        sides = [
            _side("seqkit", decoder_loss, *ours),
            _side("seqkit, scan", functools.partial(decoder_loss, kernel="scan"), *ours),
            _side("lax.scan", plain_decoder_loss, *theirs),
            _side(
                "lax.scan, checkpointed",
                functools.partial(plain_decoder_loss, checkpoint=True),
                *theirs,
            ),
        ]
        yield Case(f"A GRU decoder with attention over {places} x {width}, {kind}", sides)


def linear_loss(values: Any, x: sk.Ragged, **options: Any) -> jax.Array:
    return jnp.square(sk.linear_recurrence(*map(x.with_values, values), **options)[1].values).sum()


def _as_cell_loss(values: Any, x: sk.Ragged) -> jax.Array:
    def cell(h: jax.Array, now: Any) -> Any:
        return (now[0] * h + now[1],) * 2

    initial = jnp.zeros((x.num_segments, values[1].shape[-1]), values[1].dtype)
    return jnp.square(
        sk.dynamic_rnn(cell, x.with_values(values), initial_state=initial)[1].values
    ).sum()


def linear_recurrence(reviews: Reviews) -> Iterator[Case]:
    count, time, width = size((16, 400, 64), (4, 6, 8))
    rng = np.random.default_rng(0)
    lengths = [time, *rng.integers(1, time + 1, count - 1)]
    x = sk.pack([rng.uniform(size=(n, width)).astype(np.float32) for n in lengths])
    work = (x.values, jnp.cos(x.values)), x, int(sum(lengths))
    losses = {
        "seqkit": linear_loss,
        "seqkit, scan": functools.partial(linear_loss, kernel="scan"),
        "seqkit, associative": functools.partial(linear_loss, kernel="associative"),
        "dynamic_rnn": _as_cell_loss,
    }
    _side("Imports the back ends", _as_cell_loss, *work)
    sides = [_side(name, loss, *work) for name, loss in losses.items()]
    yield Case(f"h = a * h + b on {count} sequences of up to {time} steps, width {width}", sides)
