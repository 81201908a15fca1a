"""Cells that have no kernel of their own, beside the built-in LSTM and beside their own scans."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import seqkit as sk
from benchmarks.measure import Case, Side, jax_side, norms
from benchmarks.reviews import Reviews, packed, some
from benchmarks.setting import size

Run = Callable[..., tuple[Any, sk.Ragged]]
"""``(weights, x, **options)`` to what ``dynamic_rnn`` returns."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SLSTM(sk.Cell):
    """The sLSTM of Beck et al. (2024), with one head."""

    input_kernel: jax.Array
    recurrent_kernel: jax.Array
    bias: jax.Array

    def zero_state(self, *batch: int, dtype: Any = None) -> Any:
        return (super().zero_state(*batch, dtype=dtype),) * 4

    def step(self, state: Any, projected: jax.Array, *products: Any) -> tuple[Any, jax.Array]:
        h, c, n, m = state
        i, f, z, o = jnp.split(products[0](h, plus=projected), 4)
        f = jax.nn.log_sigmoid(f) + m
        m = jnp.maximum(f, i)
        i, f = jnp.exp(i - m), jnp.exp(f - m)
        c, n = f * c + i * jnp.tanh(z), f * n + i
        h = jax.nn.sigmoid(o) * c / jnp.maximum(n, 1e-6)
        return (h, c, n, m), h


def _as_function(weights: sk.LSTM, x: sk.Ragged, **options: Any) -> tuple[Any, sk.Ragged]:
    def step(state: Any, x: jax.Array) -> tuple[Any, jax.Array]:
        h, c = state
        z = x @ weights.input_kernel + h @ weights.recurrent_kernel + weights.bias
        i, f, g, o = jnp.split(z, 4)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    return _from_zeros(step, x, **options)


def _from_zeros(step: Any, x: sk.Ragged, **options: Any) -> tuple[Any, sk.Ragged]:
    zeros = jnp.zeros((x.num_segments, x.values.shape[-1]))
    return sk.dynamic_rnn(step, x, initial_state=(zeros, zeros), **options)


def _foreign(width: int) -> dict[str, tuple[Run, Any]]:
    import equinox
    from flax import linen

    def with_flax(weights: Any, x: sk.Ragged, **options: Any) -> tuple[Any, sk.Ragged]:
        return _from_zeros(module.bind(weights), x, **options)

    def with_equinox(cell: Any, x: sk.Ragged, **options: Any) -> tuple[Any, sk.Ragged]:
        return _from_zeros(lambda state, x: (new := cell(x, state), new[0]), x, **options)

    key, module, zeros = jax.random.key(0), linen.OptimizedLSTMCell(width), jnp.zeros(width)
    return {
        "Flax's LSTM": (with_flax, module.init(key, (zeros, zeros), zeros)),
        "Equinox's LSTM": (with_equinox, equinox.nn.LSTMCell(width, width, key=key)),
    }


def kinds(width: int) -> dict[str, tuple[Run, Any]]:
    key = jax.random.key(0)
    lstm = functools.partial(sk.LSTM.init, key, width, width)
    # With gains of 1 this cell is chaotic, so that no two ways of rounding could agree.
    normalised = jax.tree.map(lambda leaf: leaf / 2, lstm(layer_norm=True))
    return {
        "LSTM": (sk.dynamic_rnn, lstm()),
        "layer norm": (sk.dynamic_rnn, normalised),
        "peepholes": (sk.dynamic_rnn, lstm(peepholes=True)),
        "dropout": (functools.partial(sk.dynamic_rnn, recurrent_dropout=0.2, key=key), lstm()),
        "sLSTM": (sk.dynamic_rnn, SLSTM(*jax.tree.leaves(lstm()))),
        "a function": (_as_function, lstm()),
        **_foreign(width),
    }


def _side(name: str, run: Run, weights: Any, x: sk.Ragged, kernel: str) -> Side:
    def loss(weights: Any, values: jax.Array, x: sk.Ragged) -> jax.Array:
        return jnp.square(run(weights, x.with_values(values), kernel=kernel)[1].values).sum()

    jax.clear_caches()  # So that the time to compile holds all of the tracing.
    gradient = jax.jit(jax.value_and_grad(loss, (0, 1)), compiler_options=sk.compiler_options())
    return jax_side(name, gradient, [(weights, x.values, x)], int(x.mask.sum()), numbers=norms)


def _batch(reviews: Reviews, count: int, width: int) -> sk.Ragged:
    x = packed(some(reviews, count))
    return x.with_values(jax.random.normal(jax.random.key(1), (*x.segment_ids.shape, width)))


def own_cells(reviews: Reviews) -> Iterator[Case]:
    """A lead of 1.25 is 0.8 of the built-in LSTM's speed."""
    x, cells = _batch(reviews, 64, width := size(128, 8)), kinds(size(128, 8))
    sides = [_side(name, *cells[name], x, "auto") for name in size(cells, ["LSTM", "sLSTM"])]
    unchecked = [dataclasses.replace(side, numbers=None) for side in sides]
    yield Case(f"One layer of {width} on 64 reviews", unchecked)


def own_cells_scan(reviews: Reviews) -> Iterator[Case]:
    for width in size((32, 128, 512), (8,)):
        x, cells = _batch(reviews, 64, width), kinds(width)
        for name in size(list(cells)[1:], ["a function"]):
            sides = [_side(kernel, *cells[name], x, kernel) for kernel in ("auto", "scan")]
            yield Case(f"One layer of {width}, {name}", sides)
