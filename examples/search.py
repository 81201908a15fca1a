"""Ranks film reviews for a query, by the cosine similarity of their MiniLM embeddings.

Run it with ``python examples/search.py "a comedy that is not funny"``. ``--model`` takes any name
or folder that ``sk.interop.load_encoder`` can load, and that was trained with mean pooling.
"""

import argparse
from pathlib import Path

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
from tokenizers import Tokenizer

import seqkit as sk

LONGEST = 256  # MiniLM is meant for texts of up to this many tokens. Longer ones are cut.


def load_tokenizer(name: str) -> Tokenizer:
    path = Path(name, "tokenizer.json").expanduser()
    tokenizer = Tokenizer.from_file(
        str(path) if path.is_file() else huggingface_hub.hf_hub_download(name, "tokenizer.json")
    )
    tokenizer.no_padding()
    tokenizer.enable_truncation(LONGEST)
    return tokenizer


@jax.jit
def unit_vectors(encoder: sk.Layer, tokens: sk.Ragged) -> jax.Array:
    means = sk.pool(encoder(tokens)[1], "mean")
    return means / jnp.linalg.norm(means, axis=1, keepdims=True).clip(1e-12)


def embed(encoder: sk.Layer, tokenizer: Tokenizer, texts: list[str]) -> np.ndarray:
    """A unit vector for each text. All batches have one shape, so one program is compiled."""
    ids, vectors = [np.int32(each.ids) for each in tokenizer.encode_batch(texts)], {}
    for tokens, index in sk.batches(ids, rows=1, time=1024):
        vectors.update(zip(index, np.asarray(unit_vectors(encoder, tokens)), strict=True))
    return np.stack([vectors[i] for i in range(len(texts))])


def search(name: str, query: str, texts: list[str], count: int = 5) -> list[tuple[float, str]]:
    """The texts that are nearest to the query, with their similarities, best first."""
    vectors = embed(sk.interop.load_encoder(name), load_tokenizer(name), [query, *texts])
    scores = vectors[1:] @ vectors[0]
    return [(float(scores[i]), texts[i]) for i in np.argsort(-scores)[:count]]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("query", nargs="?", default="a comedy that is not funny")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    arguments = parser.parse_args()
    reviews, _ = sk.recipes.film_reviews("dev")
    for score, review in search(arguments.model, arguments.query, reviews):
        print(f"{score:.2f}  {review}")
