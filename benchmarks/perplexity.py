"""A model's perplexity in float32, at 8 and 4 bits, and with llama.cpp's Q4_0 rounding.

Run ``python -m benchmarks.perplexity TEXT``, for a text file with one document on each line.
"""

import argparse
import importlib.util
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import seqkit as sk
from examples.finetune import encode, load_tokenizer

TIME = 512


def rounded_as_q4_0(model: sk.CausalLM) -> sk.CausalLM:
    """Rounds the matrices that ``sk.quantize`` would, along the same axes."""
    import gguf

    kind = gguf.GGMLQuantizationType.Q4_0

    def rounded(marker: Any, weight: jax.Array) -> jax.Array:
        if not isinstance(marker, sk.Quantized):
            return weight
        rows = np.asarray(weight if marker.axis else weight.T)
        rows = gguf.dequantize(gguf.quantize(rows, kind), kind)
        return jnp.asarray(rows if marker.axis else rows.T)

    markers = jax.eval_shape(sk.quantize, model)
    return jax.tree.map(
        rounded, markers, model, is_leaf=lambda node: isinstance(node, sk.Quantized)
    )


def main(name: str, text: Path, count: int) -> None:
    model, tokenizer = sk.interop.load_pretrained(name, scan=True), load_tokenizer(name)
    documents = (encode(tokenizer, line.strip()) for line in text.read_text("utf-8").splitlines())
    batches, targets = [], 0
    for tokens in filter(lambda tokens: len(tokens) >= TIME, documents):
        batches.append(sk.pack([tokens[:TIME]]))
        if (targets := targets + TIME - 1) >= count:
            break
    if not batches:
        raise SystemExit(f"{text} has no line of {TIME} tokens or more. Pass longer documents.")
    # Each side runs as arrays, through one program, so only the rounding of the weights differs.
    sides = {
        "float32": lambda: model,
        "8 bits": lambda: sk.merge_weights(sk.quantize(model, bits=8)),
        "4 bits": lambda: sk.merge_weights(sk.quantize(model, bits=4)),
    }
    if importlib.util.find_spec("gguf"):
        sides["Q4_0's rounding"] = lambda: rounded_as_q4_0(model)
    loss = jax.jit(lambda model, tokens: model.loss(tokens).sum())
    for side, make in sides.items():
        weights = make()
        total = sum(float(loss(weights, tokens)) for tokens in batches)
        print(f"{side}: {np.exp(total / targets):.3f} over {targets:,} tokens", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=4000, help="at least this many are scored")
    arguments = parser.parse_args()
    main(arguments.model, arguments.text, arguments.tokens)
