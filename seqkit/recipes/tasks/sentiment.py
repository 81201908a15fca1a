"""Classify texts with a stacked LSTM or GRU over packed rows."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NotRequired, TypedDict, get_args

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import seqkit as sk
from seqkit.recipes import phrases, training
from seqkit.recipes.options import (
    CELLS,
    FRACTION,
    NOT_NEGATIVE,
    POSITIVE,
    WIDTH,
    Limit,
    RunOptions,
    data_option,
    option,
)
from seqkit.recipes.phrases import Example
from seqkit.recipes.predictions import Labelled, Labels, bucket_size, checked_list
from seqkit.recipes.reading.columns import Columns
from seqkit.recipes.reading.downloads import data_files
from seqkit.recipes.reading.splits import read_splits
from seqkit.recipes.text import TOKENIZERS, Vocabulary, require_spaced
from seqkit.recipes.training import PyTree, loop, report, runs

Direction = Literal["forward", "bidirectional", "alternating"]
Pooling = Literal["sum", "mean", "sqrt", "max", "min", "first", "last"]
_NGRAMS = Limit(lambda longest: 0 <= longest <= 8, "a whole number from 0 to 8")
_QUOTE = Limit(
    lambda mark: mark == "none" or (len(mark) == 1 and mark not in "\0\t\r\n ,;|"),
    "one character that is not a separator, or none",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(RunOptions):
    data: str | None = data_option("a public data set to download", choices=("imdb",))
    train: Path | None = data_option(
        "CSV, TSV or JSON, or an aclImdb folder or archive (default: bundled reviews)"
    )
    test: Path | None = data_option("evaluated once, with the best epoch's weights")
    dev: Path | None = data_option("selects the best epoch (default: a tenth of --train, held out)")
    text_column: str | None = data_option("a name, or a position from 1; 2,3 joins two")
    label_column: str | None = data_option("a name, or a position from 1")
    header: str | None = data_option("whether a table has a header row", choices=("yes", "no"))
    quote: str | None = data_option('the quote character, or none (default: ")', _QUOTE)
    tokenizer: str = option(
        "words", "how to split texts into tokens", choices=("words", "characters")
    )
    cell: str = option("lstm", "the recurrent cell", choices=CELLS)
    stacked_num: int = option(2, "the number of layers", POSITIVE)
    emb_dim: int = option(64, "the width of a word's embedding", WIDTH)
    hidden_dim: int = option(64, "the width of a layer, in each direction", WIDTH)
    direction: Direction = option(
        "alternating", "the direction of the layers", choices=get_args(Direction)
    )
    pooling: Pooling = option(
        "max", "how a text's outputs become one vector", choices=get_args(Pooling)
    )
    seq_len: int = option(1024, "longer texts are truncated to this many tokens", POSITIVE)
    vocab_size: int = option(30_000, "the maximum vocabulary size", POSITIVE)
    batch_size: int = option(32, "about how many texts are packed into a step", POSITIVE)
    epochs: int | None = option(None, "default: 4, and up to 20 for a small data set", POSITIVE)
    learning_rate: float = option(4e-3, "AdamW's peak learning rate", POSITIVE)
    weight_decay: float = option(0.1, "AdamW's weight decay", NOT_NEGATIVE)
    dropout: float = option(0.5, "the dropout rate for embedding units", FRACTION)
    word_dropout: float = option(0.3, "the dropout rate for whole words", FRACTION)
    ngrams: int = option(0, "add naive Bayes features for n-grams up to this length", _NGRAMS)

    def __post_init__(self) -> None:
        for name in ("text_column", "label_column"):  # From Python, positions may be numbers.
            if isinstance(given := getattr(self, name), int | list | tuple):
                object.__setattr__(self, name, ",".join(map(str, np.ravel(given))))
        super().__post_init__()


GPU_DEFAULTS = {"batch_size": 128, "learning_rate": 1e-2}
"""Defaults for a new run on a GPU, where larger batches are cheap. Unused if either is given."""


class Params(TypedDict):
    embedding: Array
    rnn: sk.StackedRNN
    kernel: Array
    bias: Array
    # Projects the n-gram features. Checkpoints store it under this name.
    leaning: NotRequired[Array]


def init(key: Array, words: int, classes: int, options: Options) -> Params:
    """Initialises the classifier's parameters."""
    first, second = jax.random.split(key)
    rnn = sk.StackedRNN.init(
        first,
        options.emb_dim,
        options.hidden_dim,
        num_layers=options.stacked_num,
        cell=CELLS[options.cell],
        direction=options.direction,
    )
    params: Params = {
        "embedding": 0.05 * jax.random.normal(second, (words, options.emb_dim), jnp.float32),
        "rnn": rnn,
        "kernel": jnp.zeros((rnn.output_size, classes), jnp.float32),
        "bias": jnp.zeros(classes, jnp.float32),
    }
    if options.ngrams:
        shape = (options.ngrams * classes, options.emb_dim)
        params["leaning"] = 0.1 * jax.random.normal(jax.random.fold_in(key, 2), shape, jnp.float32)
    return params


def logits(
    params: Params,
    tokens: sk.Ragged,
    options: Options,
    key: Array | None = None,
    ratios: sk.Ragged | None = None,
) -> Array:
    """Returns class scores ``[num_segments, classes]``. A key turns dropout on."""
    x = sk.lookup(params["embedding"], tokens)
    if ratios is not None:  # Fields with equal lengths and sizes share a layout.
        x = x.with_values(x.values + ratios.values.astype(jnp.float32) @ params["leaning"])
    if key is not None:
        words, units = jax.random.split(key)
        kept = sk.dropout(
            x.with_values(jnp.ones_like(x.values[..., :1])), options.word_dropout, key=words
        )
        x = sk.dropout(x.with_values(x.values * kept.values), options.dropout, key=units)
    _, y = params["rnn"](x.with_values(x.values.astype(options.dtype)), kernel=options.kernel)
    pooled = sk.pool(y, options.pooling).astype(jnp.float32)
    return pooled @ params["kernel"] + params["bias"][None]


@dataclasses.dataclass(frozen=True)
class Classifier:
    """The model that the sentiment recipe trains.

    Attributes:
        params: The weights.
        vocabulary: The vocabulary. Its ``tokens`` attribute lists the words by id.
        classes: The labels by id.
        options: The options it was trained with.
        phrase_counts: With ``ngrams``, how many training texts of each class contain each hashed
            n-gram. Otherwise None.
    """

    params: Params = dataclasses.field(repr=False)
    vocabulary: Vocabulary
    classes: list[str]
    options: Options = dataclasses.field(repr=False)
    phrase_counts: np.ndarray | None = dataclasses.field(default=None, repr=False)

    def predict(self, texts: Iterable[str]) -> Labels:
        """Classifies texts. As in training, each is truncated to ``seq_len`` tokens.

        Returns:
            A list with each text's ``text``, likeliest ``label``, and ``probabilities`` by class.
                It displays as a table in a notebook, and has a ``to_csv(file)`` method.
        """
        texts, limit = checked_list("texts", texts, str), self.options.seq_len
        ids = [self.vocabulary.encode(TOKENIZERS[self.options.tokenizer](text)) for text in texts]
        _report_truncation(ids, self.options)
        found = np.zeros((len(texts), len(self.classes)))
        time = min(limit, bucket_size(max(map(len, ids), default=0)))
        shape = {"rows": min(bucket_size(len(ids), 1), 16), "time": time, "num_segments": 128}
        inputs = [(text, *_log_ratios(text, self.phrase_counts, self.options)) for text in ids]
        for x, index in sk.batches(inputs, **shape, too_long="truncate") if ids else ():
            probabilities = np.asarray(_probabilities(self.params, x, self.options))
            found[index[index >= 0]] = probabilities[index >= 0]
        return Labels(
            Labelled(
                text, self.classes[p.argmax()], dict(zip(self.classes, p.tolist(), strict=True))
            )
            for text, p in zip(texts, found, strict=True)
        )


@functools.partial(jax.jit, static_argnames="options")
def _probabilities(params: Params, x: tuple[sk.Ragged, ...], options: Options) -> Array:
    return jax.nn.softmax(logits(params, x[0], options, None, *x[1:]))


def _log_ratios(ids: np.ndarray, counts: np.ndarray | None, options: Options) -> list[np.ndarray]:
    """Returns the extra batch field for ``ngrams``, if any, for a text outside training."""
    return [] if counts is None else [phrases.log_ratios(ids, counts, options.ngrams)]


def restore(saved: sk.Checkpoint, options: Options) -> Classifier:
    words, classes = (saved.metadata["model"][name] for name in ("vocabulary", "classes"))
    like = jax.eval_shape(lambda: init(jax.random.key(0), len(words), len(classes), options))
    params = saved.restore(like, item="best")
    counts = saved.restore(phrases.empty(len(classes)), item="counts") if options.ngrams else None
    return Classifier(params, Vocabulary(words), classes, options, counts)


def run(options: Options) -> training.Result:
    """Trains a classifier, and evaluates the epoch with the best dev result on the test set."""
    columns = Columns(options.text_column, options.label_column, options.quote, options.header)
    files = data_files(options.data, options.train, options.dev, options.test, quiet=options.quiet)
    splits, classes = read_splits(files, columns, options.encoding, options.seed)
    split = TOKENIZERS[options.tokenizer]
    texts = {name: [split(item.text) for item in items] for name, items in splits.items()}
    if not runs.is_resuming(options):
        require_spaced(word for text in texts["train"] for word in text)
    vocabulary = Vocabulary.count(texts["train"], size=options.vocab_size)
    data = {
        name: [
            (vocabulary.encode(words), classes.index(item.label))
            for words, item in zip(texts[name], items, strict=True)
        ]
        for name, items in splits.items()
    }
    shape = _batch_shape(data, options)
    _describe(data, classes, vocabulary, shape, options)

    examples, counts = (
        _with_phrases(data, len(classes), options) if options.ngrams else (data, None)
    )

    def batches(split: str, seed: int | None, **sharding: int) -> sk.Epoch[PyTree]:
        return sk.batches(examples[split], **shape, seed=seed, too_long="truncate", **sharding)

    task = training.Task(
        functools.partial(loss, options), functools.partial(_accuracy, options), batches, "accuracy"
    )
    steps = len(batches("train", options.seed))
    epochs = options.epochs or min(max(math.ceil(800 / steps), 4), 20)
    params = init(jax.random.key(options.seed), len(vocabulary), len(classes), options)
    optimizer = training.adam(
        options.learning_rate, steps * epochs, weight_decay=options.weight_decay
    )
    known = {"vocabulary": vocabulary.tokens, "classes": classes}
    saving = runs.Run(
        "sentiment", options, known, data, {} if counts is None else {"counts": counts}
    )
    params, metrics = loop.fit(task, params, optimizer, epochs, saving)
    metrics["classes"] = classes
    saving.finish(metrics)
    return training.Result(Classifier(params, vocabulary, classes, options, counts), metrics)


def _with_phrases(
    data: dict[str, list[Example]], classes: int, options: Options
) -> tuple[dict[str, list[PyTree]], np.ndarray]:
    """Adds each example's log-count ratios as a third field. Also returns the n-gram counts."""
    words = sum(len(ids) for examples in data.values() for ids, _ in examples)
    phrases.require_memory(words, classes, options.ngrams)
    counts = phrases.count(data["train"], classes, options.ngrams)
    ratios = {
        name: phrases.held_out(examples, counts, options.ngrams)
        if name == "train"
        else [phrases.log_ratios(ids, counts, options.ngrams) for ids, _ in examples]
        for name, examples in data.items()
    }
    return {
        name: [(*example, more) for example, more in zip(data[name], ratios[name], strict=True)]
        for name in data
    }, counts


def loss(
    options: Options, params: Params, carry: None, batch: PyTree, key: Array
) -> tuple[training.Tally, None]:
    (tokens, labels, *ratios), _ = batch
    scores = logits(params, tokens, options, key, *ratios)
    return _tally(optax.softmax_cross_entropy_with_integer_labels(scores, labels), tokens), carry


def _accuracy(
    options: Options, params: Params, carry: None, batch: PyTree
) -> tuple[training.Tally, None]:
    (tokens, labels, *ratios), _ = batch
    scores = logits(params, tokens, options, None, *ratios)
    right = scores.argmax(axis=-1).astype(labels.dtype) == labels
    return _tally(jnp.where(jnp.isfinite(scores).all(axis=-1), right, jnp.nan), tokens), carry


def _tally(values: Array, tokens: sk.Ragged) -> training.Tally:
    used = tokens.segment_mask
    return training.Tally(values.sum(where=used), used.sum(), tokens.mask.sum())


def _batch_shape(data: dict[str, list[Example]], options: Options) -> dict[str, int]:
    """Returns one shape for all splits, which fits the longest text and about one batch."""
    longest = max(len(tokens) for examples in data.values() for tokens, _ in examples)
    time = max(1, min(longest, options.seq_len))
    mean = np.mean([min(len(tokens), time) for tokens, _ in data["train"]])
    size = min(options.batch_size, 2 * len(data["train"]))
    rows = max(1, round(size * mean / time))
    return {"rows": rows, "time": time, "num_segments": 2 * size + rows}


def _describe(
    data: dict[str, list[Example]],
    classes: list[str],
    vocabulary: Vocabulary,
    shape: dict[str, int],
    options: Options,
) -> None:
    sizes = ", ".join(f"{len(examples):,} {name}" for name, examples in data.items())
    counts = np.bincount([label for _, label in data["train"]], minlength=len(classes))
    shares = ", ".join(f"{name!r} ({n:,})" for name, n in zip(classes, counts, strict=True))
    report.log(options, f"Texts: {sizes}. Words: {len(vocabulary):,}. Classes: {shares}.")
    report.log(options, f"Each step packs {shape['rows']} rows of {shape['time']} tokens.")
    _report_truncation([ids for examples in data.values() for ids, _ in examples], options)


def _report_truncation(texts: list[np.ndarray], options: Options) -> None:
    if truncated := sum(len(ids) > options.seq_len for ids in texts):
        report.log(options, f"{truncated:,} texts are truncated to --seq-len {options.seq_len}.")
