"""A training step of a Transformer encoder-decoder, with Adam, beside ``torch.nn.Transformer``."""

import functools
import importlib
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import seqkit as sk
from benchmarks.measure import Case, Side, norms
from benchmarks.reviews import WORDS, Reviews, tokens
from benchmarks.setting import peer, size

Pairs = list[tuple[np.ndarray, np.ndarray]]
START, LONGEST, SMOOTHING, RATE = 0, size(128, 16), 0.1, 1e-4
OPTIMIZER = optax.adam(RATE)


class Translator(NamedTuple):
    encoder: sk.Sequential
    decoder: sk.CausalLM

    def loss(self, source: sk.Ragged, target: sk.Ragged) -> jax.Array:
        """The mean over the target tokens."""
        memory = self.encoder(source)[1]
        losses = self.decoder.loss(target, start=START, context=memory, label_smoothing=SMOOTHING)
        return losses.sum() / target.lengths.sum(dtype=losses.dtype)


def translator(words: int, width: int, heads: int, layers: int, longest: int) -> Translator:
    """``nn.Transformer(norm_first=True)``, with learned positions and a tied output layer."""
    keys = (jax.random.fold_in(jax.random.key(0), i) for i in itertools.count())
    options, scale = {"heads": heads, "bias": True}, width**-0.5

    def block(causal: bool) -> sk.Sequential:
        parts = [sk.Attention.init(next(keys), width, causal=causal, rope=None, **options)]
        parts += [sk.CrossAttention.init(next(keys), width, **options)] if causal else []
        mlp = sk.MLP.init(next(keys), width, 4 * width, gated=False, activation="relu", bias=True)
        return sk.Sequential(sk.Residual([sk.LayerNorm.init(width), p]) for p in [*parts, mlp])

    def stack(first: sk.Layer, causal: bool) -> sk.Sequential:
        blocks = [block(causal) for _ in range(layers)]
        return sk.Sequential([first, *blocks, sk.LayerNorm.init(width)])

    embedding = sk.Embedding.init(next(keys), words, width, max_positions=longest, scale=scale)
    body = stack(sk.Positions.init(next(keys), longest, width, scale=scale), causal=True)
    table = scale * jax.random.normal(next(keys), (words, width))
    return Translator(stack(embedding, causal=False), sk.CausalLM(table, body))


def sentence_pairs(count: int) -> Pairs:
    """Log-normal lengths with a mean of 26 tokens. A target is about as long as its source."""
    rng = np.random.default_rng(0)
    sources = rng.lognormal(size(3.1, 1.5), 0.6, count)
    lengths = np.stack([sources, sources * rng.lognormal(0, 0.15, count)], axis=1)
    return [(tokens(rng, m), tokens(rng, n)) for m, n in lengths.astype(int).clip(1, LONGEST)]


@functools.partial(jax.jit, donate_argnums=(0, 1))
def step(model: Translator, opt_state: optax.OptState, source: sk.Ragged, target: sk.Ragged) -> Any:
    loss, grads = jax.value_and_grad(Translator.loss)(model, source, target)
    updates, opt_state = OPTIMIZER.update(grads, opt_state)
    return optax.apply_updates(model, updates), opt_state, (loss, grads.encoder.layers[0].positions)


def _seqkit_side(model: Translator, batches: list[Any], count: int) -> Side:
    model, batches = jax.tree.map(jnp.copy, (model, batches))
    state = [model, OPTIMIZER.init(model)]
    program = step.lower(*state, *batches[0]).compile()

    def run() -> Any:
        results = []
        for batch in batches:
            *state[:], result = program(*state, *batch)
            results.append(result)
        return jax.block_until_ready((results, state))[0][0]

    temporary = program.memory_analysis().temp_size_in_bytes
    return Side("seqkit", run, count, norms(run()), compilations=1, temp_bytes=temporary)


def translation(reviews: Reviews) -> Iterator[Case]:
    """Every side trains on the same pairs. A side's speed is in source and target tokens."""
    model = translator(WORDS, size(256, 8), heads=4, layers=size(3, 1), longest=LONGEST)
    pairs, shape = sentence_pairs(2000), {"rows": size(12, 2), "time": LONGEST}
    packed = list(itertools.islice(sk.batches(pairs, **shape, seed=0), size(6, 2)))
    shuffled = [[pairs[i] for i in index if i >= 0] for _, index in packed]
    count = sum(len(side) for batch in shuffled for pair in batch for side in pair)
    sides = [_seqkit_side(model, [batch for batch, _ in packed], count)]
    if peer("torch"):
        side = importlib.import_module("benchmarks.torch_transformer").side
        in_order = iter(sorted(itertools.chain(*shuffled), key=lambda pair: len(pair[0])))
        by_length = [list(itertools.islice(in_order, len(batch))) for batch in shuffled]
        sides += [side("PyTorch, padded", model, shuffled, count)]
        sides += [side("PyTorch, sorted by length", model, by_length, count)]
        sides[-1].numbers = None
    yield Case("An encoder-decoder's training step on shuffled pairs", sides)
