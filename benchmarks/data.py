"""Getting data in: streams and tables. And CTC, which speech needs."""

import collections
import importlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

import seqkit as sk
from benchmarks.cases import ROWS
from benchmarks.measure import Case, Side
from benchmarks.reviews import LONGEST, Reviews
from benchmarks.setting import attempt


def _library(name: str) -> Any:
    return attempt(name, lambda: importlib.import_module(name))


def stream(reviews: Reviews) -> Iterator[Case]:
    examples = [{"tokens": np.asarray(review, np.int32)} for review in reviews[:10_000]]
    tokens = sum(len(example["tokens"]) for example in examples)

    def side(name: str, batches: Any) -> Side:
        full = tokens / (sum(1 for _ in batches()) * ROWS * LONGEST)
        return Side(f"{name}, {full:.1%} full", lambda: collections.deque(batches(), 0), tokens)

    def ours() -> Any:
        return sk.stream(iter(examples), rows=ROWS, time=LONGEST, seed=0)

    def theirs(packer: Any, bins: int) -> Any:
        source = grain.MapDataset.source(examples).to_iter_dataset(grain.ReadOptions(0, 0))
        return packer(source, length_struct={"tokens": LONGEST}, num_packing_bins=bins).batch(ROWS)

    sides = [side("seqkit", ours)]
    if grain := _library("grain"):
        for kind, bins in itertools.product(("FirstFit", "BestFit"), (ROWS, 8 * ROWS)):
            packer = getattr(grain.experimental, f"{kind}PackIterDataset")
            sides.append(side(f"Grain {kind}, {bins} bins", lambda p=packer, n=bins: theirs(p, n)))
    yield Case("A stream of IMDB reviews", sides)


def table(reviews: Reviews) -> Iterator[Case]:
    if not (pandas := _library("pandas")):
        return
    rng, rows = np.random.default_rng(0), 10_000_000
    columns = {"key": rng.integers(100_000, size=rows), "time": rng.permutation(rows)}
    frame = pandas.DataFrame({**columns, "value": rng.random(rows, np.float32)})

    def ours() -> list[dict[str, np.ndarray]]:
        return sk.from_table(frame, by="key", order_by="time")[1]

    def loop() -> list[dict[str, np.ndarray]]:
        groups = frame.sort_values("time").groupby("key")
        return [{name: group[name].to_numpy() for name in ("time", "value")} for _, group in groups]

    sides = [
        Side(name, run, rows, np.concatenate([s["value"] for s in run()[:100]]))
        for name, run in (("seqkit", ours), ("pandas groupby", loop))
    ]
    yield Case("A table of 10 million rows in 100,000 groups", sides)
