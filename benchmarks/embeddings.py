"""MiniLM's embeddings of 1,000 IMDB reviews, beside transformers and ONNX Runtime.

The reviews are sorted by length and dealt into five parts, and each round takes the next part. So
five rounds embed every review once, and the peers' batches have next to no padding. Each side first
picks its fastest batch size. Batching and mean pooling are timed, and tokenising is not.
"""

import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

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
BLOCK = size(40, 2)  # The reviews are dealt this many at a time. Each peer's batch size divides it.
PEER_BATCHES = size((2, 8, 20) if on_cpu() else (20, 40), (2,))
TOKENS_IN_A_BATCH = size((512, 1024, 2048) if on_cpu() else (4096, 8192), (32,))

Embed = Callable[[Reviews, int], np.ndarray]
"""Gives the reviews' vectors, in their order, with batches of the given size."""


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


def in_seqkit() -> Embed:
    encoder = sk.interop.load_encoder(MODEL)
    means = jax.jit(lambda encoder, tokens: sk.pool(encoder(tokens)[1], "mean"))

    def embed(texts: Reviews, tokens: int) -> np.ndarray:
        batches = sk.batches(texts, rows=1, time=tokens, num_segments=tokens // 32 + 1)
        vectors, indices = zip(*[(means(encoder, x), i) for x, i in batches], strict=True)
        return np.concatenate(vectors)[np.argsort(np.concatenate(indices))[-len(texts) :]]

    return embed


def _in_padded_batches(hidden: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Embed:
    def means(texts: Reviews) -> np.ndarray:
        ids, lengths = padded(texts)
        mask = np.arange(ids.shape[1]) < lengths[:, None]
        return hidden(ids.astype(np.int64), mask.astype(np.int64)) / lengths[:, None]

    return lambda texts, n: np.concatenate(
        [means(texts[i : i + n]) for i in range(0, len(texts), n)]
    )


def in_transformers() -> Embed:
    import torch
    import transformers

    from benchmarks.torch_sides import DEVICE

    model = transformers.AutoModel.from_pretrained(MODEL, attn_implementation="sdpa").to(DEVICE)
    model.pooler = None

    @torch.inference_mode()
    def sums(*arrays: np.ndarray) -> np.ndarray:
        ids, mask = (torch.from_numpy(array).to(DEVICE) for array in arrays)
        hidden = model(ids, None if arrays[1].all() else mask).last_hidden_state
        return (mask[:, None].float() @ hidden)[:, 0].cpu().numpy()

    return _in_padded_batches(sums)


def in_onnxruntime() -> Embed:
    import huggingface_hub
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    path = huggingface_hub.hf_hub_download(ONNX, "onnx/model.onnx")
    session = onnxruntime.InferenceSession(path, options)

    def sums(ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        given = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        return np.einsum("bt,btw->bw", np.float32(mask), session.run(None, given)[0])

    return _in_padded_batches(sums)


def _fastest(embed: Embed, sizes: Sequence[int], sample: Reviews) -> int:
    def seconds(batch: int) -> float:
        embed(sample[:2], batch)
        start = time.perf_counter()
        embed(sample, batch)
        return time.perf_counter() - start

    return min(sizes, key=seconds)


def embeddings(imdb: Path | None) -> Iterator[Case]:
    texts = sorted(tokenised(imdb), key=len)
    # Dealing forwards and then backwards gives the parts nearly the same number of tokens.
    order, parts = itertools.cycle([*range(PARTS), *range(PARTS)[::-1]]), [[] for _ in range(PARTS)]
    for start in range(0, COUNT, BLOCK):
        parts[next(order)] += texts[start : start + BLOCK]
    tokens, vectors = sum(map(len, texts)), {}

    def side(name: str, make: Callable[[], Embed], sizes: Sequence[int], unit: str) -> Side:
        embed, turns = make(), itertools.cycle(range(PARTS))
        batch = _fastest(embed, sizes, texts[-BLOCK:])

        def run() -> None:
            part = next(turns)
            vectors.setdefault(name, {})[part] = embed(parts[part], batch)

        return Side(f"{name}, {batch} {unit} a batch", run, tokens // PARTS)

    def compare(name: str) -> None:
        shared = vectors[name].keys() & vectors["seqkit"].keys()
        got, want = (np.concatenate([vectors[n][i] for i in shared]) for n in (name, "seqkit"))
        np.testing.assert_allclose(got, want, atol=1e-4 if on_cpu() else 1e-2, equal_nan=False)
        print(f"{name} gives seqkit's {len(got):,} vectors, within {np.abs(got - want).max():.0e}.")

    peers = [("transformers", "transformers", in_transformers)]
    peers += [("ONNX Runtime", "onnxruntime", in_onnxruntime)] if on_cpu() else []
    sides = [side("seqkit", in_seqkit, TOKENS_IN_A_BATCH, "tokens")]
    for name, module, make in peers:
        sides.append(attempt(module, functools.partial(side, name, make, PEER_BATCHES, "reviews")))
    # Six layers, each with 12 * 384 ** 2 weights, and attention over the token's own review.
    flops = 6 * (24 * 384**2 + 4 * 384 * sum(len(text) ** 2 for text in texts) / tokens)
    yield Case(f"MiniLM, the embeddings of {COUNT:,} reviews", list(filter(None, sides)), flops)
    for name in vectors.keys() - {"seqkit"}:
        compare(name)
