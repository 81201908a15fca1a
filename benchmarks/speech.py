"""CTC and strided convolutions, on utterances of 50 to 800 frames and 32 classes."""

import functools
import importlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import seqkit as sk
from benchmarks.measure import Case, Side, jax_side, norms
from benchmarks.reviews import Reviews
from benchmarks.setting import attempt

CLASSES, LONGEST, BEAM = 32, 800, 16
# Tighter than pyctcdecode's defaults, which are far slower here for texts that are hardly better.
PRUNING = {"token_min_logp": -3.0, "beam_prune_logp": -5.0}


def _utterances() -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Random logits, and a label for every fifth frame."""
    rng = np.random.default_rng(0)
    frames = rng.integers(50, LONGEST + 1, 32)
    logits = [rng.normal(size=(n, CLASSES)).astype(np.float32) for n in frames]
    return logits, [rng.integers(1, CLASSES, n // 5) for n in frames]


def _loss(values: jax.Array, logits: sk.Ragged, labels: sk.Ragged) -> jax.Array:
    return sk.ctc_loss(logits.with_values(values), labels, max_labels=LONGEST // 5).sum()


def ctc(reviews: Reviews) -> Iterator[Case]:
    logits, labels = map(sk.pack, _utterances())

    def padded(x: sk.Ragged) -> tuple[jax.Array, np.ndarray]:
        values, lengths = x.to_padded()
        return values, np.float32(np.arange(values.shape[1]) >= lengths[:, None])

    def side(name: str, loss: Any, *call: Any) -> Side:
        gradient = jax.jit(jax.value_and_grad(loss))
        return jax_side(name, gradient, [call], int(logits.mask.sum()), numbers=norms)

    sides = [
        side("seqkit", _loss, logits.values, logits.with_values(None), labels),
        side("Optax", lambda *a: optax.ctc_loss(*a).sum(), *padded(logits), *padded(labels)),
    ]
    yield Case("CTC, 32 utterances", sides)


def ctc_scaling(reviews: Reviews) -> Iterator[Case]:
    """Linear growth shows as a lead of 1, and twelve times the time as a lead of 1.2."""

    def aligned(values: jax.Array, logits: sk.Ragged, labels: sk.Ragged) -> Any:
        return sk.ctc_align(logits.with_values(values), labels, max_labels=LONGEST // 5)

    for title, function in {"loss": jax.value_and_grad(_loss), "alignment": aligned}.items():
        sides = []
        for copies in (1, 10):
            logits, labels = (sk.pack(each * copies, rows=8) for each in _utterances())
            call, name = (
                (logits.values, logits.with_values(None), labels),
                f"{32 * copies} in 8 rows",
            )
            sides.append(jax_side(name, jax.jit(function), [call], int(logits.mask.sum())))
        yield Case(f"Scaling of CTC's {title}", sides)


def ctc_search(reviews: Reviews) -> Iterator[Case]:
    """A noisy model's logits: the true class, most often the blank, has about 0.8 of each frame."""
    (logits, _), rng = _utterances(), np.random.default_rng(1)
    for each in logits:
        each[
            np.arange(len(each)),
            rng.integers(1, CLASSES, len(each)) * (rng.random(len(each)) < 0.2),
        ] += 5.5
    x, frames = sk.pack(logits), sum(map(len, logits))
    search = jax.jit(functools.partial(sk.ctc_beam_search, beam_size=BEAM))

    def named(name: str, texts: sk.Ragged) -> str:
        return f"{name}, whose texts have a loss of {sk.ctc_loss(x, texts).sum():.1f}"

    def peer() -> Side:
        letters = ["", *(chr(0x3B1 + i) for i in range(1, CLASSES))]
        decoder = importlib.import_module("pyctcdecode").build_ctcdecoder(letters)
        given = [np.asarray(jax.nn.log_softmax(each)) for each in logits]

        def run() -> list[str]:
            return [decoder.decode(each, beam_width=BEAM, **PRUNING) for each in given]

        texts = sk.pack([np.int32([*map(letters.index, text)]) for text in run()])
        return Side(named("pyctcdecode", texts), run, frames)

    ours = jax_side(named("seqkit", search(x).tokens), search, [(x,)], frames)
    yield Case(
        f"A beam of {BEAM}, 32 utterances", [ours, *filter(None, [attempt("pyctcdecode", peer)])]
    )


def strides(reviews: Reviews) -> Iterator[Case]:
    """Training a window of 5, from 256 channels to 256."""
    x, key = sk.pack(_utterances()[0]), jax.random.key(0)
    values, kernel = (
        jax.random.normal(key, (*x.mask.shape, 256)),
        jax.random.normal(key, (5, 256, 256)),
    )

    def side(stride: int) -> Side:
        def loss(kernel: jax.Array, values: jax.Array, x: sk.Ragged) -> jax.Array:
            return jnp.square(
                sk.context_conv(x.with_values(values), kernel, stride=stride).values
            ).sum()

        gradient = jax.jit(jax.value_and_grad(loss, (0, 1)))
        return jax_side(f"stride {stride}", gradient, [(kernel, values, x)], int(x.mask.sum()))

    yield Case("A convolution, 32 utterances", [side(4), side(1)])
