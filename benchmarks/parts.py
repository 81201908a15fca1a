"""Single operations and layers, each beside another way to do the same."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import seqkit as sk
from benchmarks.cases import ROWS
from benchmarks.measure import Case, Side, jax_side, norms
from benchmarks.reviews import LONGEST, Reviews, some
from benchmarks.setting import peer, size


def pooling(reviews: Reviews) -> Iterator[Case]:
    steps = size(65_536, 512)
    ends = np.cumsum([len(review) for review in reviews])
    offsets = np.array([0, *ends[ends < steps], steps])
    values = np.random.default_rng(0).normal(size=(steps, 128)).astype(np.float32)
    x = sk.Ragged.from_offsets(values, offsets)

    def side(name: str, pool: Any, *arguments: Any) -> Side:
        gradient = jax.value_and_grad(lambda *arguments: jnp.square(pool(*arguments)).sum())
        return jax_side(name, jax.jit(gradient), [arguments], len(values), numbers=norms)

    def ours(mode: Any, values: jax.Array, layout: sk.Ragged) -> jax.Array:
        return sk.pool(layout.with_values(values[None]), mode)

    for mode, reduce in (("sum", jax.ops.segment_sum), ("max", jax.ops.segment_max)):
        scatter = functools.partial(reduce, num_segments=x.num_segments, indices_are_sorted=True)
        sides = [
            side("seqkit", functools.partial(ours, mode), values, x.with_values(None)),
            side("jax.ops", scatter, values, x.segment_ids[0]),
        ]
        if module := peer("torch"):
            sides.append(module.pooling_side(values, np.diff(offsets), mode))
        yield Case(f"Pooling {steps:,} × 128, {mode}", sides)


def nce(reviews: Reviews) -> Iterator[Case]:
    key, noise = jax.random.key(0), sk.LogUniformNoise(100_000)
    head = sk.OutputHead.init(key, 256, noise.num_classes)
    call = head, jax.random.normal(key, (1024, 256)), noise.sample(key, 1024), key

    def sampled(head: sk.OutputHead, x: Any, labels: Any, key: Any) -> jax.Array:
        return head.nce_loss(x, labels, key=key, noise=noise, num_samples=256).mean()

    def full(head: sk.OutputHead, x: Any, labels: Any, key: Any) -> jax.Array:
        logits = x @ head.weights[0].T + head.bias[None]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    losses = {"seqkit NCE": sampled, "full softmax": full}
    sides = [
        jax_side(n, jax.jit(jax.value_and_grad(f, (0, 1))), [call], 1024) for n, f in losses.items()
    ]
    yield Case("100,000 classes, 1024 examples", sides)


def _layer_side(name: str, x: sk.Ragged, kind: Any = sk.LSTM, **options: Any) -> Side:
    """Forward plus backward through one layer of 128."""

    def loss(cell: sk.Cell, values: jax.Array, x: sk.Ragged) -> jax.Array:
        _, y = sk.dynamic_rnn(cell, x.with_values(values), **options)
        return jnp.square(sk.pool(y, "mean")).sum()

    key = jax.random.key(0)
    call = kind.init(key, 128, 128), jax.random.normal(key, (*x.segment_ids.shape, 128)), x
    gradient = jax.jit(jax.value_and_grad(loss, (0, 1)), compiler_options=sk.compiler_options())
    return jax_side(name, gradient, [call], int(x.mask.sum()), numbers=norms)


def directions(reviews: Reviews) -> Iterator[Case]:
    """A bidirectional layer as a stack runs it, and with one direction after the other."""
    key, width = jax.random.key(0), size(128, 8)
    rnn = sk.StackedRNN.init(key, width, width, direction="bidirectional")
    x, _ = next(sk.batches(reviews, rows=ROWS, time=LONGEST, seed=0))
    x = x.with_values(jax.random.normal(key, (ROWS, LONGEST, width)))

    def in_turn(rnn: sk.StackedRNN, x: sk.Ragged) -> jax.Array:
        ys = [sk.dynamic_rnn(c, x, reverse=bool(i))[1].values for i, c in enumerate(rnn.cells)]
        return jnp.concatenate(ys, axis=-1)

    def side(name: str, layer: Any) -> Side:
        gradient = jax.value_and_grad(lambda rnn, x: jnp.square(layer(rnn, x)).sum())
        program = jax.jit(gradient, compiler_options=sk.compiler_options())
        return jax_side(name, program, [(rnn, x)], int(x.mask.sum()), numbers=norms)

    sides = [side("StackedRNN", lambda rnn, x: rnn(x)[1].values), side("in turn", in_turn)]
    yield Case("A bidirectional layer", sides)


def shrink(reviews: Reviews) -> Iterator[Case]:
    x = sk.pack(some(reviews, 64), rows=64, time=LONGEST)
    sides = [_layer_side(f"shrink={on}", x, shrink=on, kernel="scan") for on in (True, False)]
    yield Case("The scan, 64 reviews padded to 1024", sides)


def remat(reviews: Reviews) -> Iterator[Case]:
    x = sk.Ragged.from_padded(np.zeros((4, 16_384)))
    sides = [_layer_side(f"remat={size}", x, remat=size, kernel="scan") for size in (64, None)]
    yield Case("The scan, 4 rows of 16,384 steps", sides)


def parallel(reviews: Reviews) -> Iterator[Case]:
    for rows, time in ((16, LONGEST), (1, 16_384)):
        x = next(sk.batches(reviews, rows=rows, time=time, seed=0))[0]
        sides = [_layer_side(f"parallel={p}", x, sk.MinGRU, parallel=p) for p in (False, True)]
        sides.append(_layer_side("GRU", x, sk.GRU))
        sides[-1].numbers = None
        yield Case(f"MinGRU, {rows} × {time:,} slots", sides)


def scaling(reviews: Reviews) -> Iterator[Case]:
    """Linear growth shows as a lead of 1, and twelve times the time as a lead of 1.2."""

    def batch(rows: int, time: int, length: int) -> sk.Ragged:
        return sk.pack([np.zeros(length)] * (rows * time // length), rows=rows, time=time)

    sides = [_layer_side("16 rows × 400 steps, 16 sequences", batch(16, 400, 400))]
    sides.append(_layer_side("10 × the steps", batch(16, 4000, 4000)))
    sides.append(_layer_side("10 × the rows", batch(160, 400, 400)))
    sides.append(_layer_side("10 × the sequences, in longer rows", batch(16, 4000, 400)))
    for side in sides:
        side.numbers = None
    yield Case("Scaling of one layer", sides)

    def packer(name: str, count: int) -> Side:
        data = [review[: len(review) // 10] for review in reviews] * (count // len(reviews))
        steps = sum(map(len, data))
        return Side(name, lambda: list(sk.batches(data, rows=16, time=LONGEST, seed=0)), steps)

    sides = [packer("100,000 sequences", 100_000), packer("1,000,000 sequences", 1_000_000)]
    yield Case("Scaling of batches", sides)
