"""Whole language models of about 130 million random weights, beside transformers."""

import functools
import importlib.util
import tempfile
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import seqkit as sk
from benchmarks.measure import Case, Side, jax_side
from benchmarks.reviews import Reviews, some

NEW_TOKENS, PROMPT = 32, list(range(100, 116))
_TIED = {"tie_word_embeddings": True, "pad_token_id": None}
# The first three have the sizes of SmolLM2-135M, mamba-130m and mamba2-130m.
MODELS = {
    "llama": {
        **{"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536},
        **{"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3},
    },
    "mamba": {"num_hidden_layers": 24, "use_mambapy": bool(importlib.util.find_spec("mambapy"))},
    "mamba2": {
        **{"vocab_size": 50288, "hidden_size": 768, "num_hidden_layers": 24},
        **{"num_heads": 24, "n_groups": 1, "chunk_size": 32},
    },
    "qwen3_5_text": {
        **{"vocab_size": 49152, "hidden_size": 768, "intermediate_size": 2304},
        **{"num_hidden_layers": 12, "num_attention_heads": 4, "num_key_value_heads": 2},
        **{"head_dim": 192, "linear_num_key_heads": 6, "linear_num_value_heads": 6},
    },
}


def both(kind: str, dtype: str, **options: bool) -> tuple[sk.CausalLM, Any]:
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **MODELS[kind] | _TIED)
    theirs = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    with tempfile.TemporaryDirectory() as folder:
        theirs.save_pretrained(folder)
        return sk.interop.load_pretrained(folder, dtype="auto", **options), theirs


def generating(kind: str, dtype: str) -> Case:
    import torch

    ours, theirs = both(kind, dtype)
    prompt, lengths = (
        torch.tensor([PROMPT]),
        dict.fromkeys(("min_new_tokens", "max_new_tokens"), NEW_TOKENS),
    )
    mask = torch.ones_like(prompt)
    runs = {
        "seqkit": lambda: jax.block_until_ready(sk.generate(ours, [PROMPT], max_length=NEW_TOKENS)),
        "transformers": torch.inference_mode()(
            functools.partial(theirs.eval().generate, prompt, attention_mask=mask, **lengths)
        ),
    }
    for run in runs.values():
        run()
    sides = [Side(name, run, NEW_TOKENS) for name, run in runs.items()]
    return Case(f"{kind}, {NEW_TOKENS} new tokens, {dtype}", sides)


def training(kind: str, reviews: Reviews) -> Case:
    import torch

    (ours, theirs), texts = both(kind, "float32", scan=True), some(reviews, 8)
    tensors = [torch.tensor(text, dtype=torch.long) for text in texts]
    labels = torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=-100)
    if kind in ("mamba", "mamba2"):  # They would otherwise need over 20 GB.
        theirs.gradient_checkpointing_enable()

    def padded() -> None:
        """Padding on the right needs no mask, and attention is faster without one."""
        theirs.train().zero_grad()
        theirs(labels.clamp(min=0), labels=labels, use_cache=False).loss.backward()

    tokens, count = sk.pack(texts, rows=1), int(np.sum([len(text) for text in texts]))
    gradient = jax.value_and_grad(lambda model, tokens: model.loss(tokens).sum())
    program = jax.jit(gradient, compiler_options=sk.compiler_options())
    sides = [
        jax_side("seqkit", program, [(ours, tokens)], count),
        Side("transformers", padded, count),
    ]
    return Case(f"{kind}, a training step on 8 reviews", sides)


def pretrained_generation(reviews: Reviews) -> Iterator[Case]:
    yield generating("llama", "bfloat16")
    yield from (generating(kind, "float32") for kind in MODELS)


def pretrained_training(reviews: Reviews) -> Iterator[Case]:
    yield from (training(kind, reviews) for kind in MODELS)
