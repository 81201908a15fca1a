"""Train a language model with NCE, a sampled softmax or the full softmax."""

import dataclasses
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import seqkit as sk
from seqkit.recipes import residual, training
from seqkit.recipes.errors import InputError
from seqkit.recipes.options import (
    CELLS,
    FRACTION,
    NOT_NEGATIVE,
    POSITIVE,
    PROBABILITY,
    SEED,
    WIDTH,
    RunOptions,
    data_option,
    option,
    use_option,
)
from seqkit.recipes.reading.corpus import read_corpus
from seqkit.recipes.reading.downloads import data_files
from seqkit.recipes.text import TOKENIZERS, UNKNOWN, Vocabulary, require_spaced
from seqkit.recipes.training import PyTree, loop, report, runs

END = "<eos>"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(RunOptions):
    data: str | None = data_option("a public data set to download", choices=("ptb",))
    train: Path | None = data_option(
        "a text file with one sentence a line (default: bundled reviews)"
    )
    dev: Path | None = data_option(
        "selects the best epoch (default: a twentieth of --train, held out)"
    )
    test: Path | None = data_option("evaluated once (default: another twentieth of --train)")
    tokenizer: str = option(
        "spaces",
        "how to split text; words also lower-cases and splits off punctuation",
        choices=TOKENIZERS,
    )
    vocab_size: int = option(50_000, "the maximum vocabulary size", POSITIVE)
    loss: str = option("nce", "the training loss", choices=("nce", "sampled", "softmax"))
    num_samples: int = option(512, "noise samples, shared by all tokens of a step", POSITIVE)
    sparse: bool = option(False, "update only the embeddings in use: faster for a large vocabulary")
    cell: str = option("lstm", "the recurrent cell or layer", choices=(*CELLS, *residual.LAYERS))
    stacked_num: int = option(1, "the number of layers", POSITIVE)
    hidden_dim: int = option(256, "the width of the embeddings and of each layer", WIDTH)
    seq_len: int = option(32, "the chunk length for truncated backpropagation", POSITIVE)
    batch_size: int = option(32, "how many streams of the text are read in parallel", POSITIVE)
    epochs: int = option(6, "passes over the text", POSITIVE)
    learning_rate: float = option(4e-3, "AdamW's peak learning rate", POSITIVE)
    weight_decay: float = option(0.1, "AdamW's weight decay", NOT_NEGATIVE)
    dropout: float = option(0.3, "the rate on embeddings and on each layer's outputs", FRACTION)
    prompt: str | None = use_option(None, "a text for the trained model to continue")
    max_words: int = use_option(30, "the maximum length of the continuation", POSITIVE)
    temperature: float = use_option(
        0.8, "the sampling temperature; 0 is greedy decoding", NOT_NEGATIVE
    )
    top_k: int = use_option(40, "sample among this many likeliest words", POSITIVE)
    top_p: float = use_option(1.0, "the cumulative probability for nucleus sampling", PROBABILITY)
    sample_seed: int = use_option(0, "the seed for sampling", SEED)
    beam_size: int | None = use_option(None, "continue by beam search, not by sampling", POSITIVE)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sparse and self.loss == "softmax":
            raise InputError(
                "--loss softmax updates every word's embedding. Leave out --sparse, or use nce."
            )


class Params(TypedDict):
    embedding: Array
    rnn: sk.StackedRNN | sk.Sequential
    head: sk.OutputHead


def init(key: Array, unigram: Array, options: Options) -> Params:
    """Initialises the parameters. The head is tied to the embedding, with a unigram bias."""
    keys, width = jax.random.split(key, 3), options.hidden_dim
    depth, dropout = options.stacked_num, options.dropout
    rnn: sk.StackedRNN | sk.Sequential
    if options.cell in residual.LAYERS:
        rnn = residual.init(keys[0], options.cell, width, depth, dropout)
    else:
        cell = CELLS[options.cell]
        rnn = sk.StackedRNN.init(
            keys[0], width, width, num_layers=depth, cell=cell, dropout=dropout
        )
    return {
        "embedding": 0.05 * jax.random.normal(keys[1], (len(unigram), width), jnp.float32),
        "rnn": rnn,
        "head": sk.OutputHead.init(keys[2], width, len(unigram), weights="tied", bias=unigram),
    }


def features(
    params: Params, state: PyTree, tokens: sk.Ragged, options: Options, key: Array | None = None
) -> tuple[PyTree, Array]:
    """Returns the state after a chunk, and the head's inputs. A key turns dropout on."""
    x = sk.lookup(params["embedding"], tokens)
    x = x.with_values(x.values.astype(options.dtype))
    rnn: Callable[..., tuple[PyTree, sk.Ragged]] = params["rnn"]
    if options.cell in CELLS:
        rnn = functools.partial(rnn, kernel=options.kernel)
    elif options.kernel in ("xla", "scan"):
        rnn = sk.without_kernels()(rnn)
    if key is None:
        state, y = rnn(x, initial_state=state)
        return state, y.values
    input_key, layers_key, output_key = jax.random.split(key, 3)
    x = sk.dropout(x, options.dropout, key=input_key)
    state, y = rnn(x, initial_state=state, key=layers_key)
    return state, sk.dropout(y, options.dropout, key=output_key).values


@dataclasses.dataclass(frozen=True)
class LanguageModel:
    """The model that the lm recipe trains.

    Attributes:
        params: The weights.
        vocabulary: The vocabulary. Its ``tokens`` attribute lists the words by id.
        options: The options it was trained with.
    """

    params: Params = dataclasses.field(repr=False)
    vocabulary: Vocabulary
    options: Options = dataclasses.field(repr=False)

    def complete(self, prompt: str, **options: Any) -> str:
        """Returns the prompt, followed by generated words up to the end of the line.

        Args:
            prompt: The start of a line.
            **options: ``max_words``, ``temperature``, ``top_k``, ``top_p``, ``beam_size`` or
                ``sample_seed``.
        """
        chosen = dataclasses.replace(self.options, **options)
        return _continuation(self.params, self.vocabulary, prompt, chosen)


def restore(saved: sk.Checkpoint, options: Options) -> LanguageModel:
    words = saved.metadata["model"]["vocabulary"]
    like = jax.eval_shape(lambda: init(jax.random.key(0), jnp.zeros(len(words)), options))
    return LanguageModel(saved.restore(like, item="best"), Vocabulary(words), options)


def run(options: Options) -> training.Result:
    """Trains a language model, and reports its perplexity by the full softmax."""
    streams, vocabulary = _streams(options)
    counts = np.bincount(streams["train"], minlength=len(vocabulary)).clip(1)
    unigram = sk.UnigramNoise.from_counts(counts).log_probs
    noise = sk.UnigramNoise.from_counts(counts, power=0.75)
    params = init(jax.random.key(options.seed), unigram, options)

    rows = min(options.batch_size, len(streams["train"]))
    time = min(options.seq_len, -(-max(map(len, streams.values())) // rows))

    def chunks(split: str, seed: int | None, **sharding: int) -> sk.Epoch[sk.Ragged]:
        pairs = streams[split][:-1], streams[split][1:]
        return sk.chunks(pairs, rows=rows, time=time, **sharding)

    task = training.Task(
        loss=functools.partial(_loss, options, noise),
        score=functools.partial(_exact_loss, options),
        batches=chunks,
        metric="perplexity",
        results=lambda mean, _: {"perplexity": math.exp(min(mean, 700))},
        higher_is_better=False,
        carry=params["rnn"].zero_state(rows, dtype=options.dtype),
        sparse={"embedding": True, "rnn": False, "head": True} if options.sparse else None,
    )
    steps = len(chunks("train", None)) * options.epochs
    optimizer = training.adam(options.learning_rate, steps, weight_decay=options.weight_decay)
    saving = runs.Run("lm", options, {"vocabulary": vocabulary.tokens}, streams)
    params, metrics = loop.fit(task, params, optimizer, options.epochs, saving)
    model = LanguageModel(params, vocabulary, options)
    metrics["words"] = len(vocabulary)
    if options.prompt is not None:
        metrics["continuation"] = model.complete(options.prompt)
    saving.finish(metrics)
    return training.Result(model, metrics)


def _continuation(params: Params, vocabulary: Vocabulary, prompt: str, options: Options) -> str:
    """Generates a continuation. The token ``<unk>`` is never generated."""
    words = TOKENIZERS[options.tokenizer](prompt)
    ids, head = vocabulary.encode([END, *words]), params["head"].tie(params["embedding"])
    if unknown := [word for word, i in zip(words, ids[1:], strict=True) if i == 0]:
        report.log(options, f"The model does not know these words: {' '.join(unknown)}")

    def step(state: PyTree, token: Array) -> tuple[PyTree, Array]:
        state, y = params["rnn"].step(state, params["embedding"][token].astype(options.dtype))
        return state, head.logits(y).at[0].set(-jnp.inf)

    start = params["rnn"].zero_state(1, dtype=options.dtype)
    state, _ = features(params, start, sk.pack([ids[:-1]]), options)
    limits: dict[str, Any] = {"max_length": options.max_words, "end": int(ids[0])}
    if options.beam_size:
        found = sk.beam_search(
            step, state, ids[-1], beam_size=options.beam_size, length_penalty=1.0, **limits
        )
    else:
        limits.update(temperature=options.temperature, top_k=options.top_k, top_p=options.top_p)
        found = sk.sample_decode(
            step, state, ids[-1], key=jax.random.key(options.sample_seed), **limits
        )
    gap = "" if options.tokenizer == "characters" else " "
    return gap.join([*words, *(vocabulary.tokens[i] for i in sk.unpack(found.tokens)[0])])


def _loss(
    options: Options,
    noise: sk.UnigramNoise,
    params: Params,
    state: PyTree,
    chunk: sk.Ragged,
    key: Array,
) -> tuple[training.Tally, PyTree]:
    tokens, targets = chunk.values
    dropout_key, noise_key = jax.random.split(key)
    state, y = features(params, state, chunk.with_values(tokens), options, dropout_key)
    head = params["head"].tie(params["embedding"])
    sampling = {"key": noise_key, "noise": noise, "num_samples": options.num_samples}
    losses: dict[str, Callable[..., Array]] = {
        "nce": functools.partial(head.nce_loss, **sampling),
        "sampled": functools.partial(head.sampled_softmax_loss, **sampling),
        "softmax": head.softmax_loss,
    }
    count = chunk.mask.sum()
    total = losses[options.loss](y, targets, where=chunk.mask).sum()
    return training.Tally(total, count, count), state


def _exact_loss(
    options: Options, params: Params, state: PyTree, chunk: sk.Ragged
) -> tuple[training.Tally, PyTree]:
    tokens, targets = chunk.values
    state, y = features(params, state, chunk.with_values(tokens), options)
    losses = params["head"].tie(params["embedding"]).softmax_loss(y, targets, where=chunk.mask)
    return training.Tally(losses.sum(), chunk.mask.sum(), chunk.mask.sum()), state


def _streams(options: Options) -> tuple[dict[str, np.ndarray], Vocabulary]:
    """Encodes each split as one array, with ``<eos>`` at the start and after every line."""
    files = data_files(options.data, options.train, options.dev, options.test, quiet=options.quiet)
    lines = read_corpus(files, options.encoding)
    split = TOKENIZERS[options.tokenizer]
    words = {
        name: [END, *(word for line in text for word in (*split(line), END))]
        for name, text in lines.items()
    }
    # The model must see <unk> in training. If the text has none, words that occur once become it.
    min_count = 1 if UNKNOWN in words["train"] else 2
    vocabulary = Vocabulary.count([words["train"]], size=options.vocab_size, min_count=min_count)
    streams = {name: vocabulary.encode(text) for name, text in words.items()}
    if not runs.is_resuming(options):
        _require_words([word for word in words["train"] if word != END], vocabulary, options)
    sizes = ", ".join(f"{len(stream) - 1:,} {name}" for name, stream in streams.items())
    unknown = np.mean(streams["test"] == 0)
    report.log(
        options, f"Tokens: {sizes}. Words: {len(vocabulary):,} ({unknown:.1%} of test is <unk>)."
    )
    return streams, vocabulary


def _require_words(words: list[str], vocabulary: Vocabulary, options: Options) -> None:
    require_spaced(words)
    unknown = np.mean(vocabulary.encode(words) == 0) if words else 1
    if unknown >= 0.9 and len(vocabulary) < options.vocab_size:
        problem = f"{unknown:.0%} of the words in --train occur only once, and cannot be learned."
        raise InputError(f"{problem} Add text, or pass --tokenizer characters.")
