"""A downsampling BiLSTM learns by CTC to spell out noisy signals, with no alignments given.

Run it with ``python examples/speech.py``.
"""

import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax

import seqkit as sk

LETTERS, BANDS, WIDTH = 10, 12, 32
SOUNDS = np.random.default_rng(0).normal(size=(1 + LETTERS, BANDS))  # The first is a pause.
SHAPE = {"rows": 8, "time": {"signal": 400, "text": 40}}


def utterances(seed: int) -> Iterator[dict]:
    """An endless supply. Each letter sounds for 4 to 11 frames, and a pause follows."""
    rng = np.random.default_rng(seed)
    while True:
        text = rng.integers(1, 1 + LETTERS, rng.integers(1, 20))
        frames = rng.integers([4, 3], [12, 6], (len(text), 2))
        sounds = SOUNDS[np.repeat(np.column_stack([text, 0 * text]).ravel(), frames.ravel())]
        yield {"signal": sounds + rng.normal(size=sounds.shape), "text": text}


def init(key: jax.Array) -> dict:
    keys = jax.random.split(key)
    return {
        "lower": sk.StackedRNN.init(keys[0], BANDS, WIDTH, direction="bidirectional"),
        "upper": sk.StackedRNN.init(keys[1], 2 * WIDTH, WIDTH, direction="bidirectional"),
        "output": jnp.zeros((2 * WIDTH, 1 + LETTERS)),
    }


def logits(params: dict, signal: sk.Ragged) -> sk.Ragged:
    _, y = params["lower"](signal)
    _, y = params["upper"](sk.downsample(y, 3, "mean"))
    return y.map(lambda h: h @ params["output"])


def loss(params: dict, signal: sk.Ragged, text: sk.Ragged) -> jax.Array:
    return sk.ctc_loss(logits(params, signal), text).sum() / text.lengths.sum()


@jax.jit
def mistakes(params: dict, signal: sk.Ragged, text: sk.Ragged) -> jax.Array:
    return sk.edit_distance(sk.ctc_decode(logits(params, signal)), text).sum()


def main(steps: int = 400) -> float:
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-2))

    @jax.jit
    def update(params: dict, moments: tuple, data: dict) -> tuple:
        updates, moments = optimizer.update(jax.grad(loss)(params, **data), moments)
        return optax.apply_updates(params, updates), moments

    params = init(jax.random.key(0))
    moments = optimizer.init(params)
    for batch in itertools.islice(sk.stream(utterances(1), **SHAPE), steps):
        params, moments = update(params, moments, batch.data)

    test = list(itertools.islice(utterances(2), 500))
    wrong = sum(int(mistakes(params, **batch.data)) for batch in sk.stream(test, **SHAPE))
    rate = wrong / sum(len(each["text"]) for each in test)
    print(f"Letter error rate on {len(test)} new utterances: {rate:.2%}")
    return rate


if __name__ == "__main__":
    main()
