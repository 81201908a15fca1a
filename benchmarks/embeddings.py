"""MiniLM's embeddings of 1,000 IMDB reviews, beside transformers and ONNX Runtime.

seqkit packs the reviews, and the peers sort them by length. Each side picks its fastest batch size.
A round runs every fifth batch, so five rounds embed every review once. The model and mean pooling
are timed, and tokenising and batching are not.
"""

import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import seqkit as sk
from benchmarks.measure import Case, Side
from benchmarks.reviews import Reviews, padded, reviews, some
from benchmarks.setting import attempt, on_cpu, size
from seqkit.kernels.native import cores
from seqkit.recipes.reading.labelled import read_labelled

MODEL, ONNX = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
COUNT, LONGEST, PARTS = size(1000, 20), size(256, 16), 5

Batches = list[tuple[Any, np.ndarray]]
"""Each batch's input, and the review of each of its vectors, or -1."""
Embed = Callable[[Any], Any]


def tokenised(imdb: Path | None) -> Reviews:
    """Without the data set: random ids, and 1.3 tokens for each word of the fitted lengths."""
    if imdb is None:
        return [np.resize(r, min(int(1.3 * len(r)), LONGEST)) for r in some(reviews(None), COUNT)]
    import huggingface_hub
    import tokenizers

    path = huggingface_hub.hf_hub_download(MODEL, "tokenizer.json")
    tokenizer = tokenizers.Tokenizer.from_file(path)
    tokenizer.no_padding()
    tokenizer.enable_truncation(LONGEST)
    texts = some([item.text.replace("<br />", " ") for item in read_labelled(imdb)], COUNT)
    return [np.int32(each.ids) for each in tokenizer.encode_batch(texts)]


def packed(texts: Reviews, tokens: int) -> Batches:
    return list(sk.batches(texts, rows=1, time=tokens))


def by_length(texts: Reviews, count: int) -> Batches:
    def batch(index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ids, lengths = padded([texts[i] for i in index])
        return np.int64(ids), np.int64(np.arange(ids.shape[1]) < lengths[:, None])

    order = np.argsort([len(text) for text in texts])
    return [(batch(index), index) for index in np.split(order, range(count, len(texts), count))]


def in_seqkit() -> Embed:
    means = jax.jit(lambda encoder, tokens: sk.pool(encoder(tokens)[1], "mean"))
    return functools.partial(means, sk.interop.load_encoder(MODEL))


def in_transformers() -> Embed:
    import torch
    import transformers

    from benchmarks.torch_sides import DEVICE

    model = transformers.AutoModel.from_pretrained(MODEL, attn_implementation="sdpa").to(DEVICE)
    model.pooler = None

    @torch.inference_mode()
    def means(batch: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        ids, mask = (torch.from_numpy(array).to(DEVICE) for array in batch)
        hidden = model(ids, None if batch[1].all() else mask).last_hidden_state
        return ((mask / mask.sum(1, keepdim=True))[:, None] @ hidden)[:, 0].cpu().numpy()

    return means


def in_onnxruntime() -> Embed:
    import huggingface_hub
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    path = huggingface_hub.hf_hub_download(ONNX, "onnx/model.onnx")
    session = onnxruntime.InferenceSession(path, options)

    def means(batch: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        ids, mask = batch
        given = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        weights = np.float32(mask / mask.sum(1, keepdims=True))
        return np.einsum("bt,btw->bw", weights, session.run(None, given)[0])

    return means


def _vectors(embed: Embed, batches: Batches) -> dict[int, np.ndarray]:
    """Each review's vector. All batches are started before any result is waited for."""
    results = [(index, embed(batch)) for batch, index in batches]
    pairs = (zip(index, np.asarray(vectors), strict=True) for index, vectors in results)
    return {i: vector for i, vector in itertools.chain(*pairs) if i >= 0}


def _speed(embed: Embed, batches: Batches, texts: Reviews) -> float:
    """Real tokens a second, on a twenty-fifth of the batches."""
    sample = batches[min(12, len(batches) - 1) :: 25]
    _vectors(embed, sample[:1])
    start = time.perf_counter()
    return sum(len(texts[i]) for i in _vectors(embed, sample)) / (time.perf_counter() - start)


def embeddings(imdb: Path | None) -> Iterator[Case]:
    texts, found = tokenised(imdb), dict[str, dict[int, np.ndarray]]()
    tokens = sum(map(len, texts))

    def side(name: str, make: Callable[[], Embed], sizes: Sequence[int]) -> Side:
        batcher, unit = (packed, "tokens") if name == "seqkit" else (by_length, "reviews")
        embed, options = make(), {n: batcher(texts, n) for n in sizes}
        best = max(sizes, key=lambda n: _speed(embed, options[n], texts))
        parts = itertools.cycle([options[best][i::PARTS] for i in range(PARTS)])

        def run() -> None:
            found.setdefault(name, {}).update(_vectors(embed, next(parts)))

        return Side(f"{name}, {best} {unit} a batch", run, tokens // PARTS)

    ours = size((1024, 2048, 4096) if on_cpu() else (4096, 8192), (32,))
    theirs = size((2, 8, 20) if on_cpu() else (20, 50), (2,))
    sides = [
        side("seqkit", in_seqkit, ours),
        attempt("transformers", lambda: side("transformers", in_transformers, theirs)),
        on_cpu() and attempt("onnxruntime", lambda: side("ONNX Runtime", in_onnxruntime, theirs)),
    ]
    # Six layers, each with 12 * 384 ** 2 weights, and attention over the token's own review.
    flops = 6 * (24 * 384**2 + 4 * 384 * sum(len(text) ** 2 for text in texts) / tokens)
    yield Case(f"MiniLM, the embeddings of {COUNT:,} reviews", list(filter(None, sides)), flops)

    want = found.pop("seqkit")
    for name, got in found.items():
        gaps = np.abs([got[i] - want[i] for i in got.keys() & want.keys()])
        np.testing.assert_array_less(gaps, 1e-4 if on_cpu() else 1e-2, f"{name} disagrees")
        print(f"{name} gives seqkit's {len(gaps):,} vectors, within {gaps.max():.0e}.")
