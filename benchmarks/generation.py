"""Generation as a chat uses it, on random weights in the sizes of SmolLM2-135M.

``python -m benchmarks.generation`` prints the counts: compilations, and memory under ``jit``.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

import jax
import numpy as np

import seqkit as sk
from benchmarks import lora
from benchmarks.measure import Case, Side
from benchmarks.reviews import Reviews
from benchmarks.setting import size

NEW_TOKENS = 32


def smollm2(depth: int | None = None) -> sk.CausalLM:
    """The model as ``load_pretrained`` builds it, or only its first blocks."""
    model = lora.smollm2("float32")
    blocks, norm = model.body.layers
    body = sk.Sequential([sk.Sequential(blocks.layers[:depth]), norm])
    return dataclasses.replace(model, body=body)


def prompt(length: int) -> list[list[int]]:
    return [np.random.default_rng(length).integers(512, size=length).tolist()]


def generation(reviews: Reviews) -> Iterator[Case]:
    model = smollm2()

    def answer(length: int) -> sk.Decoded:
        return jax.block_until_ready(sk.generate(model, prompt(length), max_length=NEW_TOKENS))

    # Their mean stays near the repeated length, and none has been seen before.
    lengths = (64 + sign * step for step in itertools.count(1) for sign in (1, -1))
    answer(64)
    sides = [
        Side("seqkit, a repeated call", functools.partial(answer, 64), NEW_TOKENS),
        Side("seqkit, a new prompt length", lambda: answer(next(lengths)), NEW_TOKENS),
    ]
    yield Case(f"SmolLM2-135M's sizes, {NEW_TOKENS} tokens after about 64", sides)

    def whole(model: sk.CausalLM) -> list[np.ndarray]:
        return sk.unpack(sk.generate(model, prompt(16), max_length=2 * NEW_TOKENS).tokens)

    def streamed(model: sk.CausalLM) -> list[np.ndarray]:
        return list(sk.generate_stream(model, prompt(16), max_length=2 * NEW_TOKENS))

    half = dataclasses.replace(
        jax.tree.map(lambda a: a.astype("bfloat16"), model), compute_dtype=None
    )
    for name, each in {"float32": model, "bfloat16": half, "8 bits": sk.quantize(model)}.items():
        runs = {"seqkit, generate": whole, "seqkit, generate_stream": streamed}
        sides = [
            Side(side, functools.partial(run, each), 2 * NEW_TOKENS, np.ravel(run(each)).tolist())
            for side, run in runs.items()
        ]
        yield Case(f"SmolLM2-135M's sizes, {2 * NEW_TOKENS} tokens after 16, {name}", sides)


def compilations(model: sk.CausalLM) -> int:
    """For 100 prompts of 1 to 500 tokens, one at a time."""
    events = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, **details: events.append(event)
    )
    for length in np.random.default_rng(0).integers(1, 501, size(100, 3)):
        sk.generate(model, prompt(length), max_length=4)
    return events.count("/jax/core/compile/backend_compile_duration")


def temp_bytes(model: sk.CausalLM, count: int, max_prompt_length: int | None) -> int:
    """Under ``jit``, for that many prompts of 64 tokens in one row."""
    run = functools.partial(sk.generate, max_length=NEW_TOKENS, max_prompt_length=max_prompt_length)
    program = jax.jit(run).lower(model, sk.pack(prompt(64) * count, rows=1))
    # Optimising the machine code would change no buffer.
    return (
        program.compile({"xla_backend_optimization_level": 0}).memory_analysis().temp_size_in_bytes
    )


if __name__ == "__main__":
    shallow = smollm2(depth=2)  # Neither the count nor the ratios need all of the blocks.
    print(f"100 prompts of 1 to 500 tokens: {compilations(shallow)} compilations", flush=True)
    for bound in (None, 64):
        few, many = (temp_bytes(shallow, count, bound) / 2**20 for count in (10, 100))
        print(
            f"max_prompt_length={bound}: {few:,.0f} MiB for 10 prompts in a row, "
            f"{many:,.0f} MiB for 100, {many / few:.1f} times as much",
            flush=True,
        )
