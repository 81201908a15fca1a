"""The modules of earlier releases that now live elsewhere. Imports and pickles still find them."""

import importlib
import sys

MOVED = {
    "seqkit": {
        "_platform": "_base.hardware",
        "_storage": "checkpoint.storage",
        "batching": "packing.batching",
        "nesting": "packing.nesting",
        "streams": "packing.streams",
        "ops.crf": "ops.losses.crf",
        "ops.head": "ops.losses.head",
        "ops.noise": "ops.losses.noise",
        "ops.sampled": "ops.losses.sampled",
        "rnn.cell": "rnn.cells.base",
        "rnn.decoding": "decoding.decoders",
        "rnn.gru": "rnn.cells.gru",
        "rnn.lstm": "rnn.cells.lstm",
        "rnn.matrix.deltanet": "layers.deltanet",
        "rnn.matrix.layer": "layers.matrix",
        "rnn.matrix.mamba2": "layers.mamba2",
        "rnn.mingru": "rnn.cells.mingru",
        "rnn.regularise": "rnn.cells.regularise",
        "rnn.stacked": "layers.stacked",
    },
    "seqkit.recipes": {
        "heap": "training.heap",
        "lm": "tasks.lm",
        "sentiment": "tasks.sentiment",
        "tag": "tasks.tag",
    },
}


def serve(package: str) -> None:
    """Makes each old name within a package stand for the module that took its place."""
    for old, new in MOVED[package].items():
        module = sys.modules[f"{package}.{old}"] = importlib.import_module(f"{package}.{new}")
        parent, _, name = f"{package}.{old}".rpartition(".")
        setattr(sys.modules[parent], name, module)
