"""A Transformer encoder-decoder learns to reverse sequences that it has not seen.

Sources and targets are packed independently. Run it with ``python examples/reverse.py``.
"""

import argparse

import jax
import numpy as np
import optax

import seqkit as sk

START, END, SYMBOLS, LONGEST, WIDTH = 0, 1, 22, 16, 64


def sequences(count: int) -> list[list[int]]:
    """Returns distinct random sequences, so that no test sequence is in the training set."""
    rng, found = np.random.default_rng(0), {}
    while len(found) < count:
        found[tuple(rng.integers(2, SYMBOLS, rng.integers(1, LONGEST + 1)).tolist())] = None
    distinct = list(found)
    return [list(distinct[i]) for i in rng.permutation(count)]


def stack(*layers: sk.Layer) -> sk.Sequential:
    blocks = [sk.Residual([sk.LayerNorm.init(WIDTH), layer]) for layer in layers]
    return sk.Sequential([*blocks, sk.LayerNorm.init(WIDTH)])


def init(key: jax.Array) -> tuple[sk.Sequential, sk.CausalLM]:
    keys = jax.random.split(key, 8)
    embedding = sk.Embedding.init(keys[0], SYMBOLS, WIDTH, max_positions=LONGEST, scale=0.1)
    encoder = stack(
        sk.Attention.init(keys[1], WIDTH, heads=4, causal=False),
        sk.MLP.init(keys[2], WIDTH, WIDTH),
    )
    decoder = stack(
        sk.Attention.init(keys[3], WIDTH, heads=4),
        sk.CrossAttention.init(keys[4], WIDTH, heads=4),
        sk.MLP.init(keys[5], WIDTH, WIDTH),
    )
    body = sk.Sequential([sk.Positions.init(keys[6], LONGEST + 1, WIDTH, scale=0.1), decoder])
    table = 0.1 * jax.random.normal(keys[7], (SYMBOLS, WIDTH))
    return sk.Sequential([embedding, encoder]), sk.CausalLM(table, body)


def loss(model: tuple, source: sk.Ragged, target: sk.Ragged) -> jax.Array:
    encoder, decoder = model
    losses = decoder.loss(target, start=START, context=encoder(source)[1])
    return losses.sum() / target.lengths.sum(dtype=losses.dtype)


def main(train: int, test: int, epochs: int) -> float:
    data = sequences(train + test)
    pairs = [(source, [*source[::-1], END]) for source in data[:train]]
    shape = {"rows": (32, 32), "time": (LONGEST, LONGEST + 2)}
    steps = epochs * len(sk.batches(pairs, **shape))
    optimizer = optax.chain(
        optax.clip_by_global_norm(1.0), optax.adam(optax.linear_schedule(5e-3, 0, steps))
    )

    @jax.jit
    def update(model: tuple, opt_state: tuple, source: sk.Ragged, target: sk.Ragged) -> tuple:
        value, grads = jax.value_and_grad(loss)(model, source, target)
        updates, opt_state = optimizer.update(grads, opt_state)
        return optax.apply_updates(model, updates), opt_state, value

    model = init(jax.random.key(0))
    opt_state = optimizer.init(model)
    for epoch in range(epochs):
        for (source, target), _ in sk.batches(pairs, **shape, seed=epoch):
            model, opt_state, value = update(model, opt_state, source, target)
        print(f"epoch {epoch + 1}: loss {value:.4f}")

    encoder, decoder = model
    _, memory = encoder(sk.pack(data[train:]))
    search = {"beam_size": 3, "max_length": LONGEST + 1, "end": END}
    guesses = sk.unpack(sk.generate(decoder, [[START]] * test, context=memory, **search).tokens)
    exact = np.mean([g.tolist() == s[::-1] for g, s in zip(guesses, data[train:], strict=True)])
    print(f"{data[train]} -> {guesses[0].tolist()}")
    print(f"exact matches on {test} unseen sequences: {exact:.2%}")
    return float(exact)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", type=int, default=50_000)
    parser.add_argument("--test", type=int, default=2_000)
    parser.add_argument("--epochs", type=int, default=3)
    main(**vars(parser.parse_args()))
