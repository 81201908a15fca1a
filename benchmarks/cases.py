"""What is measured. Each suite yields its cases one by one, so that only one is in memory."""

import functools
import importlib
import importlib.util
import itertools
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import seqkit as sk
from benchmarks import classifier
from benchmarks.measure import Case, Side, jax_side, norms
from benchmarks.reviews import LONGEST, padded, tokens
from seqkit.recipes.training.kernels import refusal

Reviews = list[np.ndarray]
ROWS = 16  # They hold about 70 reviews.
DEVICES = 2
CELLS = {"LSTM": sk.LSTM, "GRU": sk.GRU}


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def runs_fused() -> bool:
    return refusal("fused", sk.LSTM, 64, "bfloat16") is None


@functools.cache
def torch_sides() -> Any:
    """The module of PyTorch peers, or None without a PyTorch that can use this device."""
    if importlib.util.find_spec("torch") is None:
        return None
    module = importlib.import_module("benchmarks.torch_sides")
    return module if on_cpu() or module.torch.cuda.is_available() else None


def _seqkit_sides(params: Any, batches: list[sk.Ragged], train: bool) -> list[Side]:
    sides = [classifier.seqkit_side("seqkit", params, batches, train)]
    if on_cpu():
        sides.append(classifier.seqkit_side("seqkit scan", params, batches, train, kernel="scan"))
    else:
        sides.append(
            classifier.seqkit_side("seqkit bfloat16", params, batches, train, dtype="bfloat16")
        )
        sides[-1].tolerance = 5e-2
    return sides


def _torch_sides(name: str, *arguments: Any, **options: Any) -> list[Side]:
    if torch_sides() is None:
        return []
    side = torch_sides().classifier_side
    halves = [] if on_cpu() else [side(f"{name} float16", *arguments, half=True, **options)]
    return [side(name, *arguments, **options), *halves]


class _Shuffled(NamedTuple):
    packed: list[sk.Ragged]
    groups: list[Reviews]
    """The reviews in each packed batch."""
    sorted_groups: list[Reviews]


def _shuffled(reviews: Reviews) -> _Shuffled:
    epoch = list(sk.batches(reviews, rows=ROWS, time=LONGEST, seed=0))
    groups = [[reviews[i] for i in index[index >= 0]] for _, index in epoch]
    # Sorting gets the whole epoch, and is timed on batches from evenly across its lengths.
    by_length = sorted(reviews, key=len)
    middles = np.linspace(0, len(reviews) - 64, 9).astype(int)[1::2]
    return _Shuffled([x for x, _ in epoch], groups, [by_length[i : i + 64] for i in middles])


def imdb(reviews: Reviews, cell: str = "LSTM", train: bool = True) -> Iterator[Case]:
    """Shuffled reviews. seqkit packs them, and the peers pad the same ones."""
    packed, groups, sorted_groups = _shuffled(reviews)
    params, timed = classifier.init(CELLS[cell], 128, 128), groups[:2]
    sides = _seqkit_sides(params, packed[:2], train)
    sides[0].compilations = len({jax.typeof(x.values) for x in packed})
    sides.append(classifier.flax_side(params, timed, train))
    shuffled = np.random.default_rng(0).permutation([len(review) for review in reviews])
    sides[-1].compilations = len({max(shuffled[i : i + 64]) for i in range(0, len(reviews), 64)})
    sides += _torch_sides("PyTorch padded", params, timed, groups[0], train)
    sides += _torch_sides("PyTorch sorted", params, sorted_groups, groups[0], train)
    # On a CPU, training on a PackedSequence is so slow that it would double the benchmark's time.
    if not (on_cpu() and train):
        sides += _torch_sides("PyTorch packed", params, timed, groups[0], train, pack=True)
    name = f"IMDB {cell} {'training' if train else 'inference'}"
    yield Case(name, sides, classifier.flops_per_token(params, train))


def fused(reviews: Reviews) -> Iterator[Case]:
    """The persistent kernel beside cuDNN, Flax and the scan, with the same reviews in a step."""
    if not runs_fused():
        print("The fused kernel cannot run here, so its suite is left out.", file=sys.stderr)
        return
    packed, groups, sorted_groups = _shuffled(reviews)
    for cell, hidden in itertools.product(CELLS, (128, 256)):
        params, timed = classifier.init(CELLS[cell], hidden, hidden), groups[:2]
        ours = functools.partial(
            classifier.seqkit_side, params=params, batches=packed[:2], train=True
        )
        # Compiling the scans takes far longer than timing them, so it is done side by side.
        with ThreadPoolExecutor() as pool:
            building = [
                pool.submit(ours, "seqkit fused float16", dtype="float16", kernel="fused"),
                pool.submit(ours, "seqkit fused bfloat16", dtype="bfloat16", kernel="fused"),
                pool.submit(ours, "seqkit scan float16", dtype="float16"),
                pool.submit(classifier.flax_side, params, timed, True),
                pool.submit(classifier.flax_side, params, timed, True, half=True),
            ]
        sides = [side.result() for side in building]
        sides += _torch_sides("PyTorch packed", params, timed, groups[0], True, pack=True)
        sides += _torch_sides("PyTorch padded", params, timed, groups[0], True)
        sides += _torch_sides("PyTorch sorted", params, sorted_groups, groups[0], True)
        for side in sides:
            side.tolerance = 5e-2  # All are compared with a result in half precision.
        name = f"IMDB {cell} training, fused, hidden {hidden}"
        yield Case(name, sides, classifier.flops_per_token(params, True))


def imdb_variants(reviews: Reviews) -> Iterator[Case]:
    for cell, train in (("LSTM", False), ("GRU", True), ("GRU", False)):
        yield from imdb(reviews, cell, train)


def _equal_lengths(
    batch: int, inputs: int, hidden: int, every_side: bool = True, steps: int = 100
) -> Case:
    """Without ``every_side``, only one program is compiled: seqkit's, in float32."""
    rng = np.random.default_rng(0)
    group = [tokens(rng, steps) for _ in range(batch)]
    params = classifier.init(sk.LSTM, inputs, hidden)
    packed = [sk.Ragged.from_padded(*padded(group))]
    if every_side:
        sides = [*_seqkit_sides(params, packed, True), classifier.flax_side(params, [group], True)]
    else:
        sides = [classifier.seqkit_side("seqkit", params, packed, True)]
    if on_cpu() and every_side:
        sides.append(classifier.flax_side(params, [group], True, DEVICES))
    sides += _torch_sides("PyTorch", params, [group], group, True)
    name = f"{steps} steps, batch {batch}, inputs {inputs}, hidden {hidden}"
    return Case(name, sides, classifier.flops_per_token(params, True))


def equal(reviews: Reviews) -> Iterator[Case]:
    yield _equal_lengths(64, 256, 256)
    yield _equal_lengths(32, 64, 64, steps=200)


def wide(reviews: Reviews) -> Iterator[Case]:
    for hidden in (512, 1280):
        yield _equal_lengths(64, hidden, hidden, every_side=False)


def half(reviews: Reviews) -> Iterator[Case]:
    """bfloat16 on a CPU. On a GPU, the other suites have sides in half precision."""
    if not on_cpu():
        return
    packed, groups, sorted_groups = _shuffled(reviews)
    params = classifier.init(sk.LSTM, 128, 128)
    sides = [
        classifier.seqkit_side(f"seqkit {dtype}", params, packed[:2], True, dtype=dtype)
        for dtype in ("bfloat16", "float32")
    ]
    sides += _torch_sides(
        "PyTorch sorted bfloat16", params, sorted_groups, groups[0], True, half=True
    )
    for side in sides:
        side.tolerance = 5e-2  # All are compared with a result in half precision.
    yield Case("bfloat16, IMDB LSTM training", sides, classifier.flops_per_token(params, True))


def alone(reviews: Reviews) -> Iterator[Case]:
    """Inference on one sequence, from a given state: only the two recurrent layers."""
    rnn = classifier.init(sk.LSTM, 128, 128)["rnn"]

    def run(kernel: str, rnn: sk.StackedRNN, x: sk.Ragged, state: Any) -> Any:
        return rnn(x, initial_state=state, kernel=kernel)

    for steps in (1, 500):
        values = np.random.default_rng(0).normal(size=(1, steps, 128)).astype(np.float32)
        call = rnn, sk.Ragged.from_padded(values), rnn.zero_state(1)
        sides = [
            jax_side(
                name,
                jax.jit(functools.partial(run, kernel)),
                [call],
                steps,
                numbers=lambda result: norms(result[1].values),
            )
            for name, kernel in (("seqkit", "auto"), ("seqkit scan", "scan"))
        ]
        sides += torch_sides().one_sequence_sides(rnn, values[0]) if torch_sides() else []
        yield Case(f"One sequence of {steps}, inference", sides)


def paddle(reviews: Reviews) -> Iterator[Case]:
    """The sizes of Paddle's published LSTM table. The large ones run on a GPU only."""
    for batch in (64,) if on_cpu() else (64, 128, 256):
        for hidden in (256,) if on_cpu() else (256, 512, 1280):
            yield _equal_lengths(batch, 128, hidden, every_side=on_cpu())


def pooling(reviews: Reviews) -> Iterator[Case]:
    ends = np.cumsum([len(review) for review in reviews])
    offsets = np.array([0, *ends[ends < 65_536], 65_536])
    values = np.random.default_rng(0).normal(size=(65_536, 128)).astype(np.float32)
    x = sk.Ragged.from_offsets(values, offsets)

    def side(name: str, pool: Any, *arguments: Any) -> Side:
        gradient = jax.value_and_grad(lambda *arguments: jnp.square(pool(*arguments)).sum())
        return jax_side(name, jax.jit(gradient), [arguments], len(values), numbers=norms)

    def ours(mode: Any, values: jax.Array, layout: sk.Ragged) -> jax.Array:
        return sk.pool(layout.with_values(values[None]), mode)

    for mode, reduce in (("sum", jax.ops.segment_sum), ("max", jax.ops.segment_max)):
        peer = functools.partial(reduce, num_segments=x.num_segments, indices_are_sorted=True)
        sides = [
            side("seqkit", functools.partial(ours, mode), values, x.with_values(None)),
            side("jax.ops", peer, values, x.segment_ids[0]),
        ]
        if torch_sides():
            sides.append(torch_sides().pooling_side(values, np.diff(offsets), mode))
        yield Case(f"Pooling 65,536 × 128, {mode}", sides)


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


def _64_of(reviews: Reviews) -> Reviews:
    return [reviews[i] for i in np.random.default_rng(0).permutation(len(reviews))[:64]]


def layouts(reviews: Reviews) -> Iterator[Case]:
    """The whole classifier on the same reviews. A lead is how much longer a layout takes."""
    chosen, params = _64_of(reviews), classifier.init(sk.LSTM, 128, 128)
    longest, total = max(map(len, chosen)), sum(map(len, chosen))
    batches = {
        "packed": sk.pack(chosen, rows=-(-total * 102 // (100 * longest)), time=longest),
        "padded to the longest": sk.pack(chosen, rows=len(chosen)),
        "in one row": sk.pack(chosen, rows=1),
    }
    sides = [classifier.seqkit_side(name, params, [x], True) for name, x in batches.items()]
    yield Case("Layouts of 64 reviews", sides, classifier.flops_per_token(params, True))


def shrink(reviews: Reviews) -> Iterator[Case]:
    x = sk.pack(_64_of(reviews), rows=64, time=LONGEST)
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


SUITES = {
    suite.__name__: suite
    for suite in (
        fused,
        imdb,
        imdb_variants,
        equal,
        wide,
        alone,
        layouts,
        half,
        paddle,
        pooling,
        nce,
        shrink,
        remat,
        parallel,
        scaling,
    )
}
