"""An output layer over many classes: a whole training step by NCE, and the exact softmax."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import seqkit as sk
from benchmarks.measure import Case, Side, jax_side, norms
from benchmarks.reviews import Reviews
from benchmarks.setting import peer

EXAMPLES, WIDTH, SAMPLES = 2048, 64, 256
TITLE = "A step of Adam by NCE"


def _step_side(name: str, classes: int, words: np.ndarray, sparse: bool) -> Side:
    """Each word's embedding predicts another word. The loss, its gradient and the update."""
    key, noise = jax.random.key(0), sk.LogUniformNoise(classes)
    params = 0.1 * jax.random.normal(key, (classes, WIDTH)), sk.OutputHead.init(key, WIDTH, classes)
    optimizer = sk.lazy(optax.adam(1e-3))

    def loss(params: Any, words: jax.Array, key: jax.Array) -> jax.Array:
        x = sk.lookup(params[0], sk.Ragged.from_padded(words[:1])).values[0]
        return params[1].nce_loss(x, words[1], key=key, noise=noise, num_samples=SAMPLES).mean()

    def step(state: Any, words: jax.Array) -> Any:
        params, opt_state, key = state
        _, grads = sk.sparse_value_and_grad(loss, sparse=sparse)(params, words, key)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return sk.apply_updates(params, updates), opt_state, jax.random.split(key)[0]

    state, batches = [(params, optimizer.init(params), key)], list(jnp.asarray(words))
    program = jax.jit(step, donate_argnums=0).lower(state[0], batches[0]).compile()

    def run() -> None:
        for batch in batches:
            state[0] = program(state[0], batch)
        jax.block_until_ready(state)

    memory = program.memory_analysis().temp_size_in_bytes
    return Side(name, run, EXAMPLES * len(batches), temp_bytes=memory)


def sparse(reviews: Reviews) -> Iterator[Case]:
    """One case, so that all sizes take turns. The first side is the largest."""
    sides = []
    for classes in (1_000_000, 100_000, 10_000):
        words = np.asarray(sk.LogUniformNoise(classes).sample(jax.random.key(1), (32, 2, EXAMPLES)))
        sides.append(_step_side(f"seqkit sparse, {classes:,}", classes, words, True))
        if module := peer("torch"):
            name = f"PyTorch sparse, {classes:,}"
            sides.append(module.sparse_nce_side(name, classes, words, WIDTH, SAMPLES))
        sides.append(_step_side(f"seqkit dense, {classes:,}", classes, words[:1], False))
    yield Case(TITLE, sides)


def softmax(reviews: Reviews) -> Iterator[Case]:
    key, classes = jax.random.key(0), 400_000
    labels = sk.LogUniformNoise(classes).sample(key, EXAMPLES)
    call = (
        sk.OutputHead.init(key, WIDTH, classes),
        jax.random.normal(key, (EXAMPLES, WIDTH)),
        labels,
    )

    def whole(head: sk.OutputHead, x: jax.Array, labels: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(head.logits(x), labels)

    def side(name: str, losses: Any) -> Side:
        gradient = jax.value_and_grad(lambda *call: losses(*call).mean(), (0, 1))
        return jax_side(name, jax.jit(gradient), [call], EXAMPLES, numbers=norms)

    sides = [side("seqkit", sk.OutputHead.softmax_loss), side("all classes at once", whole)]
    yield Case(f"The exact softmax, {classes:,} classes", sides)


def draw(records: list[dict[str, Any]], hardware: str, path: Any) -> None:
    """A step's time against the number of classes."""
    from matplotlib.figure import Figure

    lines: dict[str, list[tuple[int, float]]] = {}
    for record in records:
        if record["case"] == TITLE:
            name, _, classes = record["side"].partition(", ")
            point = int(classes.replace(",", "")), 1000 * EXAMPLES / record["tokens_per_second"]
            lines.setdefault(name, []).append(point)
    if not lines:
        return
    figure = Figure(figsize=(6.5, 3.6), layout="constrained")
    axes = figure.add_subplot()
    for name, points in lines.items():
        axes.loglog(*zip(*points, strict=True), marker="o", label=name)
    axes.set(xlabel="classes", ylabel="milliseconds, lower is better")
    axes.set_title(f"{TITLE}, {EXAMPLES:,} examples\n{hardware}", fontsize=10)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:,.0f}")
    axes.legend()
    figure.savefig(path, dpi=130)
