"""Linear and softmax attention on packed rows, forward plus backward."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import seqkit as sk
from benchmarks.cases import ROWS
from benchmarks.measure import Case, Side, jax_side, norms, without_kernels
from benchmarks.reviews import LONGEST, Reviews, packed, some
from benchmarks.setting import attempt, on_cpu, peer, size

HEADS, WIDTH = 4, size(64, 4)
# Whether each channel has a decay of its own, and whether the delta rule is on.
FORMS = {
    "decay by head": (False, False),
    "by head, delta rule": (False, True),
    "decay by channel": (True, False),
    "by channel, delta rule": (True, True),
}
Steps = dict[str, Any]


def steps_for(x: sk.Ragged, by_channel: bool, delta: bool) -> Steps:
    rng, shape = np.random.default_rng(0), (*x.segment_ids.shape, HEADS, WIDTH)
    steps = {n: rng.normal(size=shape) / WIDTH**0.5 for n in ("queries", "keys", "values")}
    steps["log_decay"] = -0.2 * rng.random(shape if by_channel else shape[:-1])
    steps |= {"beta": rng.random(shape[:-1])} if delta else {}
    return {name: array.astype(np.float32) for name, array in steps.items()}


def chunked(steps: Steps, x: sk.Ragged) -> jax.Array:
    return sk.linear_attention(**{n: x.with_values(a) for n, a in steps.items()})[1].values


def stepwise(steps: Steps, x: sk.Ragged, remat: int | None = None) -> jax.Array:
    def cell(state: jax.Array, now: Steps) -> tuple[jax.Array, jax.Array]:
        state *= jnp.exp(now["log_decay"])[:, None, None]
        state += now["keys"][:, :, None] * now["values"][:, None]
        return state, jnp.einsum("hkv,hk->hv", state, now["queries"]) / WIDTH**0.5

    start = jnp.zeros((x.num_segments, HEADS, WIDTH, WIDTH))
    return sk.dynamic_rnn(cell, x.with_values(steps), initial_state=start, remat=remat)[1].values


def gradient_of(layer: Any) -> Any:
    return jax.value_and_grad(lambda steps, x: jnp.square(layer(steps, x)).sum())


def _side(name: str, layer: Any, steps: Any, x: sk.Ragged) -> Side:
    program = jax.jit(gradient_of(layer), compiler_options=sk.compiler_options())
    return jax_side(name, program, [(steps, x)], int(x.mask.sum()), numbers=norms)


def _both_paths(function: Any, steps: Any, x: sk.Ragged) -> list[Side]:
    program = jax.jit(function, compiler_options=sk.compiler_options())
    work = program, [(steps, x)], int(x.mask.sum())
    return [jax_side("seqkit", *work, numbers=norms), *without_kernels(*work, numbers=norms)]


def _beside_transformers(title: str, x: sk.Ragged) -> Iterator[Case]:
    # A GPU's time is short, and a rehearsal's too.
    for form in FORMS if on_cpu() else list(FORMS)[: size(2, 1)]:
        steps = steps_for(x, *FORMS[form])
        sides = _both_paths(gradient_of(chunked), steps, x)
        if form != "decay by channel" and (module := peer("transformers")):
            padded, lengths = jax.device_get(x.with_values(steps).to_padded())
            used = np.asarray(x.segment_mask)
            make = functools.partial(
                module.side, {n: a[used] for n, a in padded.items()}, lengths[used]
            )
            sides += filter(None, [attempt(f"{title}, {form}: transformers", make)])
        if form == "decay by head" and x.num_segments == len(x.segment_ids):
            sides.append(_side("dynamic_rnn", stepwise, steps, x))
            sides.append(
                _side("dynamic_rnn, remat=8", functools.partial(stepwise, remat=8), steps, x)
            )
        yield Case(f"{title}, {form}", sides)


def _equal(time: int) -> sk.Ragged:
    return sk.Ragged.from_padded(np.zeros((4, time), np.float32))


def linear(reviews: Reviews) -> Iterator[Case]:
    yield from _beside_transformers(f"Linear attention, 4 × {LONGEST:,}", _equal(LONGEST))


def linear_imdb(reviews: Reviews) -> Iterator[Case]:
    x, _ = next(sk.batches(reviews, rows=ROWS, time=LONGEST, seed=0))
    yield from _beside_transformers("Linear attention, IMDB", x)


def linear_scaling(reviews: Reviews) -> Iterator[Case]:
    """Linear growth shows as a lead of 1, and twelve times the time as a lead of 1.2."""
    for form in FORMS:
        batches = {f"4 × {time:,}": _equal(time) for time in (LONGEST, 10 * LONGEST)}
        sides = [_side(name, chunked, steps_for(x, *FORMS[form]), x) for name, x in batches.items()]
        sides[1].numbers = None
        yield Case(f"Scaling, {form}", sides)


def self_attention(steps: Any, x: sk.Ragged) -> jax.Array:
    return sk.attend(*map(x.with_values, steps), causal=True).values


def attention_steps(x: sk.Ragged) -> list[np.ndarray]:
    shape = 3, *x.segment_ids.shape, 2 * HEADS, WIDTH
    return list(np.random.default_rng(0).normal(size=shape).astype(np.float32))


def attention(reviews: Reviews) -> Iterator[Case]:
    """PyTorch is called on each sequence alone, which is faster than padding or a mask."""
    imdb, long = packed(some(reviews, 32)), sk.pack([np.zeros(4 * LONGEST, np.int32)])
    cases = [("32 reviews", imdb, True), ("32 reviews", imdb, False)]
    cases += [(f"one sequence of {4 * LONGEST:,}", long, True)]
    for title, x, train in cases[: size(3, 1)]:
        steps = attention_steps(x)
        sides = _both_paths(gradient_of(self_attention) if train else self_attention, steps, x)
        if module := peer("torch"):
            sides.append(module.attention_side([sk.unpack(x.with_values(a)) for a in steps], train))
        yield Case(f"Causal attention, {title}, {'training' if train else 'forward'}", sides)


def decoding(reviews: Reviews) -> Iterator[Case]:
    """An LSTM of 256 over 1,000 words, whose 64 sequences all end after 7 steps."""
    key = jax.random.key(0)
    rnn, table = sk.StackedRNN.init(key, 256, 256), 0.01 * jax.random.normal(key, (1000, 256))

    def decode(max_length: int, rnn: sk.StackedRNN, table: jax.Array) -> jax.Array:
        def step(state: Any, token: jax.Array) -> tuple[Any, jax.Array]:
            state, y = rnn.step(state, table[token])
            return state, table @ y + 9 * jax.nn.one_hot(token - 1, len(table))

        return sk.greedy_decode(step, rnn.zero_state(64), 7, max_length=max_length, end=0).scores

    programs = {f"max_length={n}": jax.jit(functools.partial(decode, n)) for n in (1000, 7)}
    sides = [jax_side(n, f, [(rnn, table)], 64 * 7, numbers=norms) for n, f in programs.items()]
    yield Case("Decoding 64 × 7 tokens", sides)
