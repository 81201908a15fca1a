"""The whole classifier beside its peers. A suite yields its cases one by one, to spare memory."""

import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

import seqkit as sk
from benchmarks import classifier
from benchmarks.measure import Case, Side, jax_side, norms
from benchmarks.reviews import LONGEST, Reviews, padded, some, tokens
from benchmarks.setting import REHEARSING, attempt, on_cpu, peer, size
from seqkit.recipes.training.kernels import refusal

ROWS = 16  # They hold about 70 reviews.
DEVICES = 2
CELLS = {"LSTM": sk.LSTM, "GRU": sk.GRU}
GPU_HIDDEN_SIZES = size((128, 256), (8,))

Maker = tuple[str, Callable[[], Side | None]]


def _made(makers: list[Maker], together: bool = True) -> list[Side]:
    """Compiling for a GPU takes far longer than timing on it, so there it is done ``together``."""
    with ThreadPoolExecutor(None if together and not on_cpu() else 1) as pool:
        return [side for side in pool.map(lambda maker: attempt(*maker), makers) if side]


def _ours(
    name: str, params: Any, batches: list[sk.Ragged], train: bool = True, **options: Any
) -> Maker:
    def make() -> Side:
        side = classifier.seqkit_side(name, params, batches, train, **options)
        if options.get("dtype", "float32") != "float32":
            side.tolerance = 5e-2
        return side

    return name, make


def _flax(name: str, *arguments: Any, checked: bool = True, **options: Any) -> Maker:
    """A side that runs other batches than the first side's cannot be ``checked`` against it."""
    module = peer("flax")

    def make() -> Side | None:
        if side := module and module.classifier_side(name, *arguments, **options):
            side.numbers = side.numbers if checked else None
        return side

    return name, make


def _seqkit(params: Any, batches: list[sk.Ragged], train: bool) -> list[Maker]:
    """As it comes, and then the other ways that matter on this device."""
    ways: dict[str, dict[str, Any]] = {"seqkit": {}, "seqkit scan": {"kernel": "scan"}}
    if not on_cpu():
        ways = {
            "seqkit": {},
            "seqkit, no compiler options": {"tuned": False},
            "seqkit bfloat16": {"dtype": "bfloat16"},
        }
    return [_ours(name, params, batches, train, **options) for name, options in ways.items()]


def _torch_sides(name: str, *arguments: Any, **options: Any) -> list[Side]:
    if (module := peer("torch")) is None:
        return []
    side = functools.partial(module.classifier_side, **options)
    makers = [(name, lambda: side(name, *arguments))]
    if not on_cpu():
        makers.append((f"{name} float16", lambda: side(f"{name} float16", *arguments, half=True)))
    return _made(makers, together=False)


class _Shuffled(NamedTuple):
    packed: list[sk.Ragged]
    groups: list[Reviews]
    """The reviews in each packed batch."""
    sorted_groups: list[Reviews]


def _shuffled(reviews: Reviews) -> _Shuffled:
    epoch = list(itertools.islice(sk.batches(reviews, rows=ROWS, time=LONGEST, seed=0), size(2, 1)))
    groups = [[reviews[i] for i in index[index >= 0]] for _, index in epoch]
    # Sorting gets the whole epoch, and is timed on batches from evenly across its lengths.
    by_length = sorted(reviews, key=len)
    middles = np.linspace(0, len(reviews) - 64, size(9, 3)).astype(int)[1::2]
    return _Shuffled([x for x, _ in epoch], groups, [by_length[i : i + 64] for i in middles])


def _torch_on(data: _Shuffled, params: Any, train: bool) -> list[Side]:
    checked = data.groups[0]
    sides = _torch_sides("PyTorch padded", params, data.groups, checked, train)
    sides += _torch_sides("PyTorch sorted", params, data.sorted_groups, checked, train)
    # On a CPU, one training step on a PackedSequence takes many seconds.
    if not on_cpu():
        sides += _torch_sides("PyTorch packed", params, data.groups, checked, train, pack=True)
    return sides


def _imdb(reviews: Reviews, cell: str, hidden: int, train: bool) -> Case:
    data, params = _shuffled(reviews), classifier.init(CELLS[cell], hidden, hidden)
    makers = [*_seqkit(params, data.packed, train), _flax("Flax", params, data.groups, train)]
    if not on_cpu():
        makers.append(_flax("Flax sorted", params, data.sorted_groups, train, checked=False))
    sides = _made(makers) + _torch_on(data, params, train)
    shuffled = np.random.default_rng(0).permutation([len(review) for review in reviews])
    longest = {max(shuffled[i : i + 64]) for i in range(0, len(reviews), 64)}
    epoch = sk.batches(reviews, rows=ROWS, time=LONGEST, seed=0)
    shapes = {"seqkit": len({x.values.shape for x, _ in epoch}), "Flax": len(longest)}
    for side in sides:
        side.compilations = shapes.get(side.name)
    name = f"IMDB {cell} {'training' if train else 'inference'}"
    name += "" if on_cpu() else f", hidden {hidden}"
    return Case(name, sides, classifier.flops_per_token(params, train))


def imdb(reviews: Reviews) -> Iterator[Case]:
    """Shuffled reviews. seqkit packs them, and the peers pad the same ones."""
    for hidden in (128,) if on_cpu() else GPU_HIDDEN_SIZES:
        yield _imdb(reviews, "LSTM", hidden, True)


def _fused() -> str | None:
    """The kernel's name, if it can run here. In a rehearsal the scan plays its part."""
    if refused := refusal("fused", sk.LSTM, 64, "bfloat16"):
        print(f"The fused kernel is left out: {refused}", file=sys.stderr)
    return "scan" if REHEARSING else None if refused else "fused"


def fused(reviews: Reviews) -> Iterator[Case]:
    """The persistent kernel beside cuDNN and the scan, and on more rows."""
    if (kernel := _fused()) is None:
        return
    data = _shuffled(reviews)
    for cell, hidden in itertools.product(size([*CELLS], ["LSTM"]), GPU_HIDDEN_SIZES):
        params = classifier.init(CELLS[cell], hidden, hidden)
        makers = [
            _ours("seqkit fused float16", params, data.packed, dtype="float16", kernel=kernel),
            _ours("seqkit scan float16", params, data.packed, dtype="float16", kernel="scan"),
        ]
        sides = _made(makers) + _torch_on(data, params, True)
        for side in sides:
            side.tolerance = 5e-2  # All are compared with a result in half precision.
        name = f"IMDB {cell} training, fused, hidden {hidden}"
        yield Case(name, sides, classifier.flops_per_token(params, True))
    yield from rows(reviews, dtype="float16", kernel=kernel)


def rows(reviews: Reviews, dtype: str = "float32", kernel: str = "auto") -> Iterator[Case]:
    """While a step waits on latency, more rows cost nothing."""
    params = classifier.init(sk.LSTM, size(128, 8), size(128, 8))
    makers = []
    for count in (8, 16, 64) if on_cpu() else size((16, 64, 256, 1024), (16, 32)):
        x, _ = next(sk.batches(reviews, rows=count, time=LONGEST, seed=0))
        makers.append(_ours(f"{count} rows", params, [x], dtype=dtype, kernel=kernel))
    sides = _made(makers)
    for side in sides:
        side.numbers = None
    yield Case(
        f"Rows of {LONGEST}, {dtype}, {kernel}", sides, classifier.flops_per_token(params, True)
    )


def imdb_variants(reviews: Reviews) -> Iterator[Case]:
    for cell, train in (("LSTM", False), ("GRU", True), ("GRU", False)):
        yield _imdb(reviews, cell, 128, train)


def _equal_lengths(
    batch: int, inputs: int, hidden: int, every_side: bool = True, steps: int = 100
) -> Case:
    """Without ``every_side``, only one program is compiled: seqkit's, in float32."""
    rng = np.random.default_rng(0)
    group = [tokens(rng, steps) for _ in range(batch)]
    params = classifier.init(sk.LSTM, inputs, hidden)
    packed = [sk.Ragged.from_padded(*padded(group))]
    makers = [_ours("seqkit", params, packed)]
    if every_side:
        makers = [*_seqkit(params, packed, True), _flax("Flax", params, [group], True)]
    if every_side and on_cpu():
        makers.append(_flax(f"Flax, {DEVICES} devices", params, [group], True, devices=DEVICES))
    sides = _made(makers)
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
        classifier.seqkit_side(f"seqkit {dtype}", params, packed, True, dtype=dtype)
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
        sides += module.one_sequence_sides(rnn, values[0]) if (module := peer("torch")) else []
        yield Case(f"One sequence of {steps}, inference", sides)


def paddle(reviews: Reviews) -> Iterator[Case]:
    """The sizes of Paddle's published LSTM table. The large ones run on a GPU only."""
    for batch in (64,) if on_cpu() else (64, 128, 256):
        for hidden in (256,) if on_cpu() else (256, 512, 1280):
            yield _equal_lengths(batch, 128, hidden, every_side=on_cpu())


def layouts(reviews: Reviews) -> Iterator[Case]:
    """The whole classifier on the same reviews. A lead is how much longer a layout takes."""
    chosen, params = some(reviews, 64), classifier.init(sk.LSTM, 128, 128)
    longest, total = max(map(len, chosen)), sum(map(len, chosen))
    batches = {
        "packed": sk.pack(chosen, rows=-(-total * 102 // (100 * longest)), time=longest),
        "padded to the longest": sk.pack(chosen, rows=len(chosen)),
        "in one row": sk.pack(chosen, rows=1),
    }
    sides = [classifier.seqkit_side(name, params, [x], True) for name, x in batches.items()]
    yield Case("Layouts of 64 reviews", sides, classifier.flops_per_token(params, True))
