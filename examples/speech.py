"""Trains a streaming LSTM with CTC to transcribe noisy signals, without given alignments.

It then decodes in three ways, transcribes an utterance chunk by chunk, and draws an alignment. Run
it with ``python examples/speech.py``.
"""

import importlib.util
import itertools
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import seqkit as sk

ALPHABET, BANDS, WIDTH, STRIDE = "- aehinorst", 12, 48, 3  # ALPHABET[0] is CTC's blank.
WORDS = ["the", "rain", "is", "on", "its", "shore", "three", "stars", "rise", "in", "north", "east"]
SOUNDS = 0.6 * np.random.default_rng(0).normal(size=(len(ALPHABET), BANDS))  # The blank is a pause.
SHAPE = {"rows": 8, "time": {"signal": 400, "text": 60}}
MAX_LABELS = 23


def utterances(seed: int) -> Iterator[dict]:
    """Yields utterances forever. Each letter lasts 4 to 11 frames, and is followed by a pause."""
    rng = np.random.default_rng(seed)
    while True:
        text = np.array([*map(ALPHABET.index, " ".join(rng.choice(WORDS, rng.integers(1, 5))))])
        frames = rng.integers([4, 3], [12, 6], (len(text), 2))
        sounds = SOUNDS[np.repeat(np.column_stack([text, 0 * text]).ravel(), frames.ravel())]
        yield {"signal": sounds + rng.normal(size=sounds.shape), "text": text}


def spelled(text: np.ndarray) -> str:
    return "".join(ALPHABET[letter] for letter in text)


def logits(params: dict, signal: sk.Ragged, state: tuple | None = None) -> tuple:
    """Windows do not overlap, so streaming in chunks of whole strides gives the same logits."""
    frames = sk.context_conv(signal, params["kernel"], start=0, stride=STRIDE).map(jnp.tanh)
    state, y = params["rnn"](frames, initial_state=state)
    return state, y @ params["output"]


def train(steps: int) -> dict:
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-2))

    def loss(params: dict, signal: sk.Ragged, text: sk.Ragged) -> jax.Array:
        losses = sk.ctc_loss(logits(params, signal)[1], text, max_labels=MAX_LABELS)
        return losses.sum() / text.lengths.sum()

    @jax.jit
    def update(params: dict, opt_state: tuple, data: dict) -> tuple:
        updates, opt_state = optimizer.update(jax.grad(loss)(params, **data), opt_state)
        return optax.apply_updates(params, updates), opt_state

    keys = jax.random.split(jax.random.key(0))
    params = {
        "kernel": 0.1 * jax.random.normal(keys[0], (STRIDE, BANDS, WIDTH)),
        "rnn": sk.StackedRNN.init(keys[1], WIDTH, WIDTH),
        "output": jnp.zeros((WIDTH, len(ALPHABET))),
    }
    opt_state = optimizer.init(params)
    for batch in itertools.islice(sk.stream(utterances(1), **SHAPE), steps):
        params, opt_state = update(params, opt_state, batch.data)
    return params


def letter_model() -> jax.Array:
    """Returns a 4-gram model of letters, as logits. The blank marks a text's start and end."""
    counts = np.full((len(ALPHABET),) * 4, 0.01, np.float32)
    for each in itertools.islice(utterances(3), 2000):
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(each["text"], (3, 1)), 4)
        np.add.at(counts, tuple(windows.T), 1)
    return jnp.log(counts)


def error_rates(params: dict, test: list[dict]) -> dict[str, float]:
    table = letter_model()

    def step(before: jax.Array, letter: jax.Array) -> tuple:
        return jnp.stack([before[1], letter]), table[before[0], before[1], letter]

    @jax.jit
    def edit_distances(signal: sk.Ragged, text: sk.Ragged) -> dict:
        _, y = logits(params, signal)
        model = {"step": step, "state": jnp.zeros((y.num_segments, 2), jnp.int32), "end": 0}
        found = {
            "greedy": sk.ctc_decode(y),
            "with a beam": sk.ctc_beam_search(y, beam_size=8).tokens,
            "with a beam and a language model": sk.ctc_beam_search(y, beam_size=8, **model).tokens,
        }
        return {name: sk.edit_distance(tokens, text).sum() for name, tokens in found.items()}

    counts = [edit_distances(**batch.data) for batch in sk.stream(test, **SHAPE)]
    letters = sum(len(each["text"]) for each in test)
    return {name: sum(int(each[name]) for each in counts) / letters for name in counts[0]}


def in_chunks(params: dict, signal: np.ndarray, size: int = 20 * STRIDE) -> Iterator[str]:
    @jax.jit
    def transcribe(state: tuple, previous: jax.Array, chunk: sk.Ragged) -> tuple:
        state, y = logits(params, chunk, state)
        return state, sk.pool(y, "last").argmax(axis=1), sk.ctc_decode(y, previous=previous)

    state, previous = params["rnn"].zero_state(1), jnp.zeros(1, int)
    for chunk in sk.chunks(signal, rows=1, time=size):
        state, previous, text = transcribe(state, previous, chunk)
        yield spelled(sk.unpack(text)[0])


def draw(params: dict, signal: np.ndarray, text: np.ndarray, path: Path) -> None:
    from matplotlib.figure import Figure

    _, y = logits(params, sk.pack([signal]))
    (positions,) = sk.unpack(sk.ctc_align(y, sk.pack([text]))[1])
    figure = Figure(figsize=(10, 2.4), layout="constrained")
    axes = figure.subplots()
    axes.imshow(signal.T, aspect="auto", cmap="gray")
    frames = np.flatnonzero(positions >= 0)
    axes.bar(STRIDE * frames + 1, BANDS, STRIDE, -0.5, color="C1", alpha=0.45)
    middles = [STRIDE * np.flatnonzero(positions == i).mean() + 1 for i in range(len(text))]
    axes.secondary_xaxis("top").set_xticks(middles, spelled(text).replace(" ", "_"))
    axes.set(xlabel="frame", ylabel="band", yticks=[])
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    print(f"Drew its alignment in {path}.")


def main(steps: int = 400, picture: Path = Path("runs/alignment.png")) -> float:
    """Returns the greedy decoder's letter error rate."""
    params, test = train(steps), list(itertools.islice(utterances(2), 500))
    rates = error_rates(params, test)
    for name, rate in rates.items():
        print(f"Letter error on {len(test)} new utterances, {name}: {rate:.2%}")
    longest = max(test, key=lambda each: len(each["text"]))
    print(
        f"{spelled(longest['text'])!r} is transcribed as {[*in_chunks(params, longest['signal'])]}"
    )
    if importlib.util.find_spec("matplotlib"):
        draw(params, **longest, path=picture)
    return rates["greedy"]


if __name__ == "__main__":
    main()
