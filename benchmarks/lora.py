"""A training step with LoRA beside one that fine-tunes every weight, both with Adam.

``python -m benchmarks.lora`` prints each side's peak memory, from its compiled program.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

import seqkit as sk
from benchmarks.measure import Case, Side
from benchmarks.reviews import Reviews
from benchmarks.setting import size

RANK, OPTIMIZER = 8, optax.adam(1e-5)


class Job(NamedTuple):
    """The arguments of a step. ``base`` is None if the whole model is trained."""

    trained: Any
    opt_state: optax.OptState
    base: sk.CausalLM | None


def smollm2(compute_dtype: str) -> sk.CausalLM:
    """Random weights in the sizes of SmolLM2-135M."""
    width, key = 576, jax.random.key(0)

    def block(key: jax.Array) -> sk.Sequential:
        mixer, mlp = (
            sk.Attention.init(key, width, heads=9, key_heads=3),
            sk.MLP.init(key, width, 1536),
        )
        return sk.Sequential([sk.Residual([sk.RMSNorm.init(width), each]) for each in (mixer, mlp)])

    blocks = sk.Sequential(list(map(block, jax.random.split(key, size(30, 2)))), scan=True)
    embedding = 0.02 * jax.random.normal(key, (size(49152, 512), width))
    body = sk.Sequential([blocks, sk.RMSNorm.init(width)])
    return sk.CausalLM(embedding, body, compute_dtype=compute_dtype)


def job(compute_dtype: str, lora: bool, bits: int | None = None) -> Job:
    model = smollm2(compute_dtype)
    if not lora:
        return Job(model, OPTIMIZER.init(model), None)
    adapters = sk.init_lora(model, jax.random.key(1), rank=RANK)
    return Job(adapters, OPTIMIZER.init(adapters), sk.quantize(model, bits=bits) if bits else model)


SIDES = {
    "seqkit, LoRA": functools.partial(job, lora=True),
    "seqkit, LoRA over 4 bits": functools.partial(job, lora=True, bits=4),
    "seqkit, every weight": functools.partial(job, lora=False),
}


@functools.partial(jax.jit, donate_argnums=(0, 1))
def step(trained: Any, opt_state: optax.OptState, base: Any, tokens: sk.Ragged) -> Any:
    def loss(trained: Any) -> jax.Array:
        return (trained if base is None else sk.with_lora(base, trained)).loss(tokens).sum()

    updates, opt_state = OPTIMIZER.update(jax.grad(loss)(trained), opt_state)
    return optax.apply_updates(trained, updates), opt_state


def batch() -> sk.Ragged:
    """As many slots as a batch of ``examples/finetune.py``."""
    return sk.pack(list(np.random.default_rng(0).integers(512, size=(8, size(48, 4)))), rows=2)


def peak_bytes(program: Any) -> int:
    """The weights, the optimiser's state and the temporaries. Results overwrite the arguments."""
    memory = program.memory_analysis()
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + memory.temp_size_in_bytes + results


@dataclasses.dataclass
class Trainer:
    job: Job
    program: Any
    tokens: sk.Ragged

    def __call__(self) -> None:
        self.job = Job(*jax.block_until_ready(self.program(*self.job, self.tokens)), self.job.base)


def lora(reviews: Reviews) -> Iterator[Case]:
    """The memory that is reported is the peak, not only the temporaries."""
    tokens = jax.device_put(batch())
    for dtype in ("bfloat16", "float32"):
        sides = []
        for name, make in SIDES.items():
            program = step.lower(*(made := make(dtype)), tokens).compile()
            run = Trainer(made, program, tokens)
            run()
            sides.append(Side(name, run, tokens.values.size, temp_bytes=peak_bytes(program)))
        yield Case(f"SmolLM2-135M's sizes, a step with Adam, computing in {dtype}", sides)


if __name__ == "__main__":
    for name, make in SIDES.items():
        shapes = jax.eval_shape(functools.partial(make, "bfloat16"))
        # Optimising the machine code would change no buffer.
        program = step.lower(*shapes, batch()).compile({"xla_backend_optimization_level": 0})
        print(f"{name}: {peak_bytes(program) / 2**20:,.0f} MiB", flush=True)
