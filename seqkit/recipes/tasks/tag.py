"""Tag words with a character and word BiLSTM-CRF, trained on CoNLL-U files."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import seqkit as sk
from seqkit.recipes import training
from seqkit.recipes.errors import InputError
from seqkit.recipes.options import (
    CELLS,
    NOT_NEGATIVE,
    POSITIVE,
    SHARE,
    RunOptions,
    data_option,
    option,
)
from seqkit.recipes.predictions import Tagged, Tags, bucket_size, many
from seqkit.recipes.reading.conllu import COLUMNS, Sentence, read_conllu
from seqkit.recipes.text import Vocabulary, split_words
from seqkit.recipes.training import PyTree, loop, report, runs


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(RunOptions):
    train: Path | None = data_option("a CoNLL-U file (required)")
    test: Path | None = data_option("scored once, with the best epoch's weights (required)")
    dev: Path | None = data_option("picks the epoch (default: a tenth of --train, held out)")
    column: str = option("upos", "the tags to learn", choices=COLUMNS)
    cell: str = option("lstm", "the recurrent cell", choices=CELLS)
    stacked_num: int = option(1, "layers over the words", POSITIVE)
    emb_dim: int = option(64, "the width of a word's embedding", POSITIVE)
    char_dim: int = option(64, "the width of the character layer, in each direction", POSITIVE)
    hidden_dim: int = option(96, "the width of a word layer, in each direction", POSITIVE)
    word_len: int = option(20, "a longer word is spelled by its two ends alone", POSITIVE)
    batch_size: int = option(32, "about how many sentences are packed into a step", POSITIVE)
    epochs: int = option(6, "passes over the data", POSITIVE)
    learning_rate: float = option(8e-3, "the peak, for AdamW", POSITIVE)
    weight_decay: float = option(0.05, "for AdamW", NOT_NEGATIVE)
    dropout: float = option(0.3, "on the word layers' inputs and outputs", SHARE)
    word_dropout: float = option(0.2, "the share of word embeddings to hide in training", SHARE)


class Params(TypedDict):
    words: Array
    characters: Array
    spelling: sk.StackedRNN
    context: sk.StackedRNN
    kernel: Array
    crf: dict[str, Array]


def init(key: Array, words: int, characters: int, tags: int, options: Options) -> Params:
    """The tagger's parameters."""
    keys = jax.random.split(key, 4)
    layers = functools.partial(
        sk.StackedRNN.init, cell=CELLS[options.cell], direction="bidirectional"
    )
    spelling = layers(keys[0], options.char_dim // 2 + 1, options.char_dim)
    width = options.emb_dim + spelling.output_size
    context = layers(
        keys[1], width, options.hidden_dim, num_layers=options.stacked_num, dropout=options.dropout
    )
    zeros = functools.partial(jnp.zeros, dtype=jnp.float32)
    return {
        # <unk> is never seen in training, so it stays zero, which is what word dropout leaves.
        "words": (0.1 * jax.random.normal(keys[2], (words, options.emb_dim), jnp.float32))
        .at[0]
        .set(0),
        "characters": jax.random.normal(
            keys[3], (characters, spelling.cells[0].input_size), jnp.float32
        ),
        "spelling": spelling,
        "context": context,
        "kernel": zeros((context.output_size, tags)),
        "crf": {"transitions": zeros((tags, tags)), "start": zeros(tags), "end": zeros(tags)},
    }


def emissions(
    params: Params, batch: PyTree, options: Options, key: Array | None = None
) -> sk.Ragged:
    """Each word's tag scores. A key turns dropout on."""
    keys = [None] * 4 if key is None else list(jax.random.split(key, 4))

    def drop(x: sk.Ragged, rate: float, key: Array | None) -> sk.Ragged:
        return x if key is None else sk.dropout(x, rate, key=key)

    def cast(x: sk.Ragged) -> sk.Ragged:
        return x.with_values(x.values.astype(options.dtype))

    sentences, words = batch["characters"]
    _, spelled = params["spelling"](
        cast(sk.lookup(params["characters"], words)), kernel=options.kernel
    )
    spelled = sk.lookup(sk.pool(spelled, "max"), sentences)
    # Fields with equal lengths and sizes share a layout, so their values line up.
    known = sk.lookup(params["words"], batch["words"])
    kept = drop(
        known.with_values(jnp.ones_like(known.values[..., :1])), options.word_dropout, keys[0]
    )
    known = cast(known.with_values(known.values * kept.values))
    x = sentences.with_values(jnp.concatenate([known.values, spelled.values], axis=-1))
    _, y = params["context"](drop(x, options.dropout, keys[1]), key=keys[2], kernel=options.kernel)
    return y.with_values(
        drop(y, options.dropout, keys[3]).values.astype(jnp.float32) @ params["kernel"]
    )


@dataclasses.dataclass(frozen=True)
class Tagger:
    """What the tag recipe trains.

    Attributes:
        params: The weights.
        words: Its ``tokens`` lists the lower-cased words by id.
        characters: Likewise, for their spelling.
        tags: The tags by id.
        options: Those it was trained with.
    """

    params: Params = dataclasses.field(repr=False)
    words: Vocabulary
    characters: Vocabulary
    tags: list[str]
    options: Options = dataclasses.field(repr=False)

    def predict(self, sentences: Iterable[str | Sequence[str]]) -> Tags:
        """For each sentence, a string or a list of words: its ``words`` and their ``tags``.

        The list shows as a table in a notebook, and has a ``to_csv(file)``.
        """
        given = many("sentences", sentences, str | list | tuple)
        split = [split_words(s) if isinstance(s, str) else many("words", s, str) for s in given]
        found = Tags(Tagged(words, []) for words in split)
        filled = [sentence for sentence in found if sentence.words]
        data = [_encode(s.words, self.words, self.characters, self.options) for s in filled]
        time = bucket_size(max(map(len, split), default=0))
        rows = min(bucket_size(len(data), 1), max(1, 512 // time))
        # A row of letters holds two words or more.
        shape: dict[str, PyTree] = {
            "rows": {"characters": [rows, max(time, rows * time // 4)], "words": rows},
            "time": {"characters": [time, 2 * self.options.word_len], "words": time},
        }
        for batch, index in sk.batches(data, **shape, num_segments=64) if data else ():
            paths = sk.unpack(_best_paths(self.params, batch, self.options))
            for i, path in zip(index[index >= 0], paths, strict=True):
                filled[i].tags.extend(self.tags[tag] for tag in path)
        return found


@functools.partial(jax.jit, static_argnames="options")
def _best_paths(params: Params, batch: PyTree, options: Options) -> sk.Ragged:
    return sk.crf_decode(emissions(params, batch, options), **params["crf"])


def restore(saved: sk.Checkpoint, options: Options) -> Tagger:
    words, letters, tags = (saved.metadata["model"][k] for k in ("words", "characters", "tags"))
    sizes = len(words), len(letters), len(tags)
    like = jax.eval_shape(lambda: init(jax.random.key(0), *sizes, options))
    params = saved.restore(like, item="best")
    return Tagger(params, Vocabulary(words), Vocabulary(letters), tags, options)


def run(options: Options) -> training.Result:
    """Trains a tagger, and scores the epoch that did best on dev data on the test set."""
    splits = _splits(options)
    train = splits["train"]
    words = Vocabulary.count(([word.lower() for word in s.words] for s in train), size=100_000)
    characters = Vocabulary.count((word for s in train for word in s.words), size=10_000)
    tags = sorted({tag for sentence in train for tag in sentence.tags})
    data = {
        name: [
            {**_encode(s.words, words, characters, options), "tags": _tag_ids(s.tags, tags)}
            for s in sentences
        ]
        for name, sentences in splits.items()
    }
    shape = _batch_shape(data, options)
    sizes = ", ".join(f"{len(examples):,} {name}" for name, examples in data.items())
    report.log(options, f"Sentences: {sizes}. Words: {len(words):,}. Tags: {len(tags)}.")

    def batches(split: str, seed: int | None, **shares: PyTree) -> sk.Epoch[PyTree]:
        return sk.batches(data[split], **shape, seed=seed, **shares)

    task = training.Task(
        functools.partial(_loss, options), functools.partial(_hits, options), batches, "accuracy"
    )
    steps = len(batches("train", options.seed)) * options.epochs
    params = init(jax.random.key(options.seed), len(words), len(characters), len(tags), options)
    optimizer = training.adam(options.learning_rate, steps, weight_decay=options.weight_decay)
    known = {"words": words.tokens, "characters": characters.tokens, "tags": tags}
    saving = runs.Run("tag", options, known, data)
    params, metrics = loop.fit(task, params, optimizer, options.epochs, saving)
    metrics["tags"] = tags
    saving.finish(metrics)
    return training.Result(Tagger(params, words, characters, tags, options), metrics)


def _loss(options: Options, params: Params, carry: None, batch: PyTree, key: Array) -> PyTree:
    fields, _ = batch
    losses = sk.crf_loss(emissions(params, fields, options, key), fields["tags"], **params["crf"])
    count = fields["tags"].mask.sum()
    return training.Tally(losses.sum(), count, count), carry


def _hits(options: Options, params: Params, carry: None, batch: PyTree) -> PyTree:
    fields, _ = batch
    path, tags = _best_paths(params, fields, options), fields["tags"]
    count = tags.mask.sum()
    return training.Tally((path.values == tags.values).sum(where=tags.mask), count, count), carry


def _splits(options: Options) -> dict[str, list[Sentence]]:
    if options.train is None or options.test is None:
        raise InputError("tag needs --train and --test. Pass a CoNLL-U file as each.")
    read = functools.partial(read_conllu, column=options.column, encoding=options.encoding)
    train = read(options.train)
    if options.dev is not None:
        return {"train": train, "dev": read(options.dev), "test": read(options.test)}
    if len(train) < 2:
        raise InputError("has too few sentences to hold any out. Pass --dev.", options.train)
    rest = [sentence for i, sentence in enumerate(train) if i % 10 != 1]
    return {"train": rest, "dev": train[1::10], "test": read(options.test)}


def _encode(
    sentence: list[str], words: Vocabulary, characters: Vocabulary, options: Options
) -> dict[str, PyTree]:
    head = options.word_len // 2

    def ends(word: str) -> str:
        return (
            word if len(word) <= options.word_len else word[:head] + word[head - options.word_len :]
        )

    return {
        "characters": [characters.encode(ends(word)) for word in sentence],
        "words": words.encode([word.lower() for word in sentence]),
    }


def _tag_ids(found: list[str], tags: list[str]) -> np.ndarray:
    """A tag that training never saw gets an id that is never predicted, so it counts as a miss."""
    return np.array([tags.index(tag) if tag in tags else len(tags) for tag in found], np.int32)


def _batch_shape(data: dict[str, list[PyTree]], options: Options) -> dict[str, PyTree]:
    """One shape for all splits, in which each device has room for the longest sentence."""
    everything = [example for examples in data.values() for example in examples]
    time, letters = max(len(example["tags"]) for example in everything), 2 * options.word_len
    spelled = [sum(map(len, example["characters"])) for example in everything]
    rows = max(1, round(options.batch_size * np.mean([len(e["tags"]) for e in everything]) / time))
    letter_rows = (
        int(1.05 * rows * time * sum(spelled) / sum(len(e["tags"]) for e in everything) / letters)
        + 1
    )
    # Best fit leaves every row but one at least half full.
    letter_rows = max(letter_rows, jax.device_count() * (2 * max(spelled) // letters + 1))
    return {
        "rows": {"characters": [rows, letter_rows], "words": rows, "tags": rows},
        "time": {"characters": [time, letters], "words": time, "tags": time},
        "num_segments": 3 * options.batch_size,
    }
