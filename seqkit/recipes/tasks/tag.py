"""Tag words or spans with a character and word BiLSTM-CRF, trained on CoNLL-U, columns or JSON."""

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
from seqkit.recipes.options import (
    CELLS,
    FRACTION,
    NOT_NEGATIVE,
    POSITIVE,
    WIDTH,
    RunOptions,
    UnsetFloat,
    UnsetInt,
    data_option,
    option,
    with_defaults,
)
from seqkit.recipes.predictions import BareTagged, SpanTags, Tagged, Tags, checked_list
from seqkit.recipes.reading.lines import read_lines
from seqkit.recipes.reading.records import has_objects
from seqkit.recipes.reading.sentences import read_json_sentences
from seqkit.recipes.reading.tagged import CONLLU_COLUMNS, Sentence, read_tagged
from seqkit.recipes.tagging import batches, schemes
from seqkit.recipes.tagging.schemes import BARE, PLAIN, SCHEMES
from seqkit.recipes.tagging.splits import read_splits
from seqkit.recipes.text import Vocabulary, split_words
from seqkit.recipes.training import PyTree, loop, report, runs
from seqkit.recipes.training.task import Metrics

SPAN_DEFAULTS = {"hidden_dim": 192, "dropout": 0.5, "learning_rate": 5e-3, "epochs": 20}
Rules = dict[str, np.ndarray]
"""Offsets for the CRF's scores that forbid impossible paths. Empty for plain tags."""


def _or_spans(name: str, help: str) -> str:
    return f"{help}; {SPAN_DEFAULTS[name]} for spans"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(RunOptions):
    train: Path | None = data_option("CoNLL-U, JSON, or a column file (required)")
    test: Path | None = data_option("evaluated once, with the best epoch's weights (required)")
    dev: Path | None = data_option("selects the best epoch (default: a tenth of --train, held out)")
    column: str = option("upos", "the tags to learn from CoNLL-U", choices=CONLLU_COLUMNS)
    word_column: int | None = data_option(
        "the words' column, counted from 1 (default: the first)", POSITIVE
    )
    tag_column: int | None = data_option(
        "the tags' column, counted from 1 (default: the last)", POSITIVE
    )
    scheme: str | None = option(
        None, "how tags mark spans (default: detected from --train)", choices=SCHEMES, before=PLAIN
    )
    cell: str = option("lstm", "the recurrent cell", choices=CELLS)
    stacked_num: int = option(1, "the number of word-level layers", POSITIVE)
    emb_dim: int = option(64, "the width of a word's embedding", WIDTH)
    char_dim: int = option(64, "the width of the character layer, in each direction", WIDTH)
    hidden_dim: int = option(
        UnsetInt(96),
        _or_spans("hidden_dim", "the width of a word layer, in each direction"),
        WIDTH,
    )
    word_len: int = option(20, "longer words keep only their first and last characters", POSITIVE)
    seq_len: int = option(200, "longer sentences are split for training", POSITIVE, before=2**31)
    batch_size: int = option(32, "about how many sentences are packed into a step", POSITIVE)
    epochs: int = option(UnsetInt(6), _or_spans("epochs", "passes over the data"), POSITIVE)
    learning_rate: float = option(
        UnsetFloat(8e-3), _or_spans("learning_rate", "AdamW's peak learning rate"), POSITIVE
    )
    weight_decay: float = option(0.05, "AdamW's weight decay", NOT_NEGATIVE)
    dropout: float = option(
        UnsetFloat(0.3),
        _or_spans("dropout", "the rate on the word layers' inputs and outputs"),
        FRACTION,
    )
    word_dropout: float = option(0.2, "the dropout rate for whole word embeddings", FRACTION)
    tag_field: str | None = data_option("the key of the tags in JSON (default: detected by name)")
    tag_names: str | None = data_option("names for numeric tags, such as O,B-PER,I-PER")
    strict: bool = option(False, "score only spans that are valid in the scheme")


class Params(TypedDict):
    words: Array
    characters: Array
    spelling: sk.StackedRNN
    context: sk.StackedRNN
    kernel: Array
    crf: dict[str, Array]


def init(key: Array, words: int, characters: int, tags: int, options: Options) -> Params:
    """Initialises the tagger's parameters."""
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
        # <unk> never occurs in training, so it stays zero, like a word removed by word dropout.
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
    """Returns each word's tag scores. A key turns dropout on."""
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
    """The model that the tag recipe trains.

    Attributes:
        params: The weights.
        words: The vocabulary of lower-cased words. Its ``tokens`` attribute lists them by id.
        characters: The vocabulary of characters.
        tags: The tags by id. Span tags are in BIOES, whichever scheme the files used.
        options: The options it was trained with.
        scheme: The tagging scheme of the training files, which predictions use too. It is "none" if
            the tags mark no spans.
    """

    params: Params = dataclasses.field(repr=False)
    words: Vocabulary
    characters: Vocabulary
    tags: list[str]
    options: Options = dataclasses.field(repr=False)
    scheme: str = PLAIN

    def predict(self, sentences: Iterable[str | Sequence[str]]) -> Tags:
        """Tags sentences, each of which is a string or a list of words.

        Returns:
            A list with each sentence's ``words``, ``tags`` and ``spans``. It displays as a table in
                a notebook, and has a ``to_csv(file)`` method.
        """
        given = checked_list("sentences", sentences, str | list | tuple)
        split = [
            split_words(s) if isinstance(s, str) else checked_list("words", s, str) for s in given
        ]
        kind = BareTagged if self.scheme == BARE else Tagged
        found = (Tags if self.scheme == PLAIN else SpanTags)(kind(words, []) for words in split)
        filled, word_len = [sentence for sentence in found if sentence.words], self.options.word_len
        data = [batches.encode(s.words, self.words, self.characters, word_len) for s in filled]
        rules = _rules(self.tags, self.scheme)
        for batch, index in batches.batches(data, batches.for_predicting(data, word_len)):
            paths = sk.unpack(_best_paths(self.params, rules, batch, self.options))
            for i, path in zip(index[index >= 0], paths, strict=True):
                filled[i].tags.extend(schemes.converted([self.tags[t] for t in path], self.scheme))
        return found


def _rules(tags: list[str], scheme: str) -> Rules:
    rules = {} if scheme == PLAIN else sk.allowed_transitions(tags, scheme=schemes.LEARNED)
    if scheme == BARE:  # This scheme cannot express two adjacent spans of the same type.
        touching = [[a[0] in "ES" and a[1:] == b[1:] for b in tags] for a in tags]
        rules["transitions"][np.array(touching)] = -np.inf
    return rules


def _crf(params: Params, rules: Rules) -> dict[str, Array]:
    return params["crf"] | {name: params["crf"][name] + rule for name, rule in rules.items()}


@functools.partial(jax.jit, static_argnames="options")
def _best_paths(params: Params, rules: Rules, batch: PyTree, options: Options) -> sk.Ragged:
    return sk.crf_decode(emissions(params, batch, options), **_crf(params, rules))


def restore(saved: sk.Checkpoint, options: Options) -> Tagger:
    words, letters, tags = (saved.metadata["model"][k] for k in ("words", "characters", "tags"))
    sizes = len(words), len(letters), len(tags)
    like = jax.eval_shape(lambda: init(jax.random.key(0), *sizes, options))
    params = saved.restore(like, item="best")
    (scheme,) = saved.metadata["model"].get("scheme", [PLAIN])
    return Tagger(params, Vocabulary(words), Vocabulary(letters), tags, options, scheme)


def run(options: Options) -> training.Result:
    """Trains a tagger, and evaluates the epoch with the best dev result on the test set."""
    files = {name: path for name in ("train", "dev", "test") if (path := getattr(options, name))}
    read = functools.partial(_read, options)
    splits, scheme = read_splits(files, read, options.scheme, options.seq_len, options.strict)
    options = with_defaults(options, {} if scheme == PLAIN else SPAN_DEFAULTS)
    train = splits["train"]
    words = Vocabulary.count(([word.lower() for word in s.words] for s in train), size=100_000)
    characters = Vocabulary.count((word for s in train for word in s.words), size=10_000)
    tags = sorted({tag for sentence in train for tag in sentence.tags})
    # A tag that training never saw gets an id that is never predicted, so it counts as a miss.
    scored = tags + sorted(
        {t for split in splits.values() for s in split for t in s.tags} - {*tags}
    )
    ids = {tag: min(i, len(tags)) if scheme == PLAIN else i for i, tag in enumerate(scored)}
    data = {
        name: [
            batches.encode(s.words, words, characters, options.word_len)
            | {"tags": np.array([ids[tag] for tag in s.tags], np.int32)}
            for s in sentences
        ]
        for name, sentences in splits.items()
    }
    sizes = ", ".join(f"{len(examples):,} {name}" for name, examples in data.items())
    kind = f"Tags: {len(tags)}" if scheme == PLAIN else f"Spans are tagged in {scheme.upper()}"
    if scheme == PLAIN and "O" in tags and options.scheme is None:
        kind += ". If they are types of span, pass --scheme io for span F1"
    report.log(options, f"Sentences: {sizes}. Words: {len(words):,}. {kind}.")

    task = _task(data, _rules(tags, scheme), scored, options)
    steps = len(task.batches("train", options.seed)) * options.epochs
    params = init(jax.random.key(options.seed), len(words), len(characters), len(tags), options)
    optimizer = training.adam(options.learning_rate, steps, weight_decay=options.weight_decay)
    known = {"words": words.tokens, "characters": characters.tokens, "tags": tags}
    saving = runs.Run(
        "tag", options, known | ({} if scheme == PLAIN else {"scheme": [scheme]}), data
    )
    params, metrics = loop.fit(task, params, optimizer, options.epochs, saving)
    metrics |= {"tags": tags, "scheme": scheme}
    saving.finish(metrics)
    return training.Result(Tagger(params, words, characters, tags, options, scheme), metrics)


def _task(
    data: dict[str, list[batches.Example]], rules: Rules, tags: list[str], options: Options
) -> training.Task:
    typical = [e for split in data.values() for e in split if len(e["tags"]) <= options.seq_len]
    shape = batches.shape_for(typical, min(options.batch_size, 2 * len(typical)), options.word_len)

    def epoch(split: str, seed: int | None, **sharding: int) -> sk.Epoch[PyTree]:
        return batches.batches(data[split], shape, seed=seed, **sharding)

    def loss(params: Params, carry: None, batch: PyTree, key: Array) -> tuple[training.Tally, None]:
        scores, true = emissions(params, batch[0], options, key), batch[0]["tags"]
        total = sk.crf_loss(scores, true, **_crf(params, rules)).sum()
        return training.Tally(total, true.mask.sum(), true.mask.sum()), carry

    def score(params: Params, carry: None, batch: PyTree) -> tuple[training.Tally, None]:
        scores, true = emissions(params, batch[0], options), batch[0]["tags"]
        path = sk.crf_decode(scores, **_crf(params, rules))
        right = jnp.where(jnp.isfinite(scores.values).all(-1), path.values == true.values, jnp.nan)
        counts = sk.span_counts(true, path, tags=tags).sum(0) if rules else None
        words = true.mask.sum()
        return training.Tally(right.sum(where=true.mask), words, words, counts), carry

    def results(accuracy: float, counts: np.ndarray) -> Metrics:
        found = sk.SpanScores.from_counts(counts, tags=tags)
        whole = {name: getattr(found, name) for name in ("f1", "precision", "recall")}
        by_type = {
            type: {name: getattr(scores, name) for name in (*whole, "support")}
            for type, scores in found.by_type.items()
        }
        return {**whole, "accuracy": accuracy, "by_type": by_type}

    return training.Task(loss, score, epoch, *(("f1", results) if rules else ("accuracy", None)))


def _read(options: Options, path: Path) -> list[Sentence]:
    path, lines = read_lines(path, options.encoding)
    if has_objects(lines):
        return read_json_sentences(path, lines, options.tag_field, options.tag_names)
    return read_tagged(path, lines, options.word_column, options.tag_column, options.column)
