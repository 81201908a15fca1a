"""An encoder and a decoder with attention learn to reverse sequences that they have not seen.

Sources and targets are packed independently. Run it with ``python examples/reverse.py``.
"""

import argparse

import jax
import jax.numpy as jnp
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


def init(key: jax.Array) -> dict:
    keys = jax.random.split(key, 4)
    return {
        "embedding": jax.random.normal(keys[0], (SYMBOLS, WIDTH)),
        "encoder": sk.StackedRNN.init(
            keys[1], WIDTH, WIDTH // 2, cell=sk.GRU, direction="bidirectional"
        ),
        "decoder": sk.GRU.init(keys[2], WIDTH, WIDTH),
        "head": sk.OutputHead.init(keys[3], (WIDTH, WIDTH), SYMBOLS),
    }


def encode(params: dict, source: sk.Ragged) -> tuple[jax.Array, sk.Ragged]:
    """Returns the decoder's initial state, and the memory that it attends to."""
    states, memory = params["encoder"](sk.lookup(params["embedding"], source))
    return jnp.concatenate(states, axis=-1), memory


def loss(params: dict, source: sk.Ragged, target: sk.Ragged) -> jax.Array:
    state, memory = encode(params, source)
    previous = sk.lookup(params["embedding"], sk.shift(target, fill=START))
    _, y = sk.dynamic_rnn(params["decoder"], previous, initial_state=state)
    features = y.values, sk.attend(y, memory, scale=1.0).values
    losses = params["head"].softmax_loss(features, target.values, where=target.mask)
    return losses.mean(where=target.mask)


@jax.jit
def predict(params: dict, source: sk.Ragged) -> sk.Ragged:
    def step(state: tuple, token: jax.Array) -> tuple[tuple, jax.Array]:
        h, memory, length = state
        h, y = params["decoder"](h, params["embedding"][token])
        weights = jax.nn.softmax(memory @ y, where=jnp.arange(LONGEST) < length)
        return (h, memory, length), params["head"].logits((y, weights @ memory))

    h, memory = encode(params, source)
    state = h, *memory.to_padded(LONGEST)
    return sk.beam_search(step, state, START, beam_size=3, max_length=LONGEST + 1, end=END).tokens


def main(train: int, test: int, epochs: int) -> float:
    data = sequences(train + test)
    pairs = [(source, [*source[::-1], END]) for source in data[:train]]
    shape = {"rows": (32, 32), "time": (LONGEST, LONGEST + 2)}
    steps = epochs * len(sk.batches(pairs, **shape))
    optimizer = optax.chain(
        optax.clip_by_global_norm(1.0), optax.adam(optax.linear_schedule(8e-3, 0, steps))
    )

    @jax.jit
    def update(params: dict, opt_state: tuple, source: sk.Ragged, target: sk.Ragged) -> tuple:
        value, grads = jax.value_and_grad(loss)(params, source, target)
        updates, opt_state = optimizer.update(grads, opt_state)
        return optax.apply_updates(params, updates), opt_state, value

    params = init(jax.random.key(0))
    opt_state = optimizer.init(params)
    for epoch in range(epochs):
        for (source, target), _ in sk.batches(pairs, **shape, seed=epoch):
            params, opt_state, value = update(params, opt_state, source, target)
        print(f"epoch {epoch + 1}: loss {value:.4f}")

    guesses = sk.unpack(predict(params, sk.pack(data[train:])))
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
