"""Fine-tunes a published language model to give its verdict on film reviews, and saves it.

Run it with ``python examples/finetune.py --out runs/critic``. ``--model`` takes any name or folder
that ``sk.interop.load_pretrained`` can load. The default takes a few minutes on two cores.

With ``--lora`` it trains only LoRA adapters, in mixed precision. It saves them in PEFT's format,
and then merges them into the model and generates at 8 bits.

``--fsdp N`` and ``--tensor N`` divide the model among devices, by FSDP and by tensor parallelism.
With no accelerator, the CPU acts as that many devices.
"""

import argparse
import contextlib
import dataclasses
import functools
import importlib.util
import itertools
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import optax
from tokenizers import Tokenizer

import seqkit as sk

TIME, SEQUENCES_PER_ROW = 192, 12
PROMPT, ANSWERS = "Review: {}\nVerdict:", (" Skip it.\n", " See it.\n")


def load_tokenizer(name: str) -> Tokenizer:
    """``load_pretrained`` has already downloaded it, from the same commit as the weights."""
    if Path(name).expanduser().is_dir():
        path = Path(name, "tokenizer.json").expanduser()
    else:
        path = huggingface_hub.try_to_load_from_cache(name, "tokenizer.json")
    if not Path(str(path)).is_file():
        raise SystemExit(f"{name} has no tokenizer.json. Pass another --model.")
    return Tokenizer.from_file(str(path))


def encode(tokenizer: Tokenizer, text: str, special_tokens: bool = True) -> list[int]:
    """A tokenizer may have been saved with padding or truncation on. Packing needs neither."""
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer.encode(text, add_special_tokens=special_tokens).ids


def example(tokenizer: Tokenizer, text: str, label: int) -> tuple[np.ndarray, np.ndarray]:
    """The tokens of a prompt and its answer, and which of them are the answer's."""
    prompt = encode(tokenizer, PROMPT.format(text))
    tokens = prompt + encode(tokenizer, ANSWERS[label], special_tokens=False)
    return np.int32(tokens), np.arange(len(tokens)) >= len(prompt)


def loss(model: sk.CausalLM, tokens: sk.Ragged, answers: sk.Ragged) -> jax.Array:
    """The mean over the answers' tokens, or 0 if there are none. No first token is predicted."""
    count = jnp.count_nonzero(jnp.logical_and(answers.values, answers.positions > 0))
    total = model.loss(tokens, where=answers).sum()
    return total / jnp.maximum(count, 1).astype(total.dtype)


def logits_in_pytorch(folder: Path, tokens: list[int], lora: bool) -> np.ndarray:
    import torch

    if lora:
        from peft import AutoPeftModelForCausalLM as Model
    else:
        from transformers import AutoModelForCausalLM as Model

    with torch.no_grad():
        model = Model.from_pretrained(folder, dtype=torch.float32)
        return model(torch.tensor([tokens])).logits[0].numpy()


def on_devices(fsdp: int, tensor: int) -> contextlib.AbstractContextManager:
    """Sets a mesh, if more than one device is asked for. Call it before any other use of JAX."""
    if min(fsdp, tensor) < 1:
        raise SystemExit("--fsdp and --tensor count devices. Pass 1 or more.")
    if (count := fsdp * tensor) == 1:
        return contextlib.nullcontext()
    jax.config.update("jax_num_cpu_devices", count)
    if count > jax.device_count():
        raise SystemExit(
            f"--fsdp times --tensor is {count}, but there are {jax.device_count()} devices."
        )
    return jax.set_mesh(jax.make_mesh((fsdp, tensor), ("data", "model")))


def main(
    name: str, out: Path, steps: int = 40, rate: float | None = None, lora: bool = False
) -> list[float]:
    """Returns the held-out loss before and after, and with ``lora`` also at 8 bits.

    If there is a current mesh, its axes must be "data" and "model".
    """
    if out.exists():
        raise SystemExit(f"{out} exists. Remove it, or pass another --out.")
    mesh = jax.sharding.get_abstract_mesh()
    axes = {} if mesh.empty else {"fsdp": "data", "tensor": "model"}
    rows = max(2, mesh.shape.get("data", 1))
    dtype = "bfloat16" if lora else None
    model = sk.interop.load_pretrained(name, scan=True, compute_dtype=dtype, **axes)
    tokenizer = load_tokenizer(name)

    def batches(split: str, count: int) -> list:
        pairs = (
            example(tokenizer, *review)
            for review in zip(*sk.recipes.film_reviews(split), strict=True)
        )
        short = [pair for pair in pairs if len(pair[0]) <= TIME]
        packed = sk.batches(
            short, rows=rows, time=TIME, num_segments=SEQUENCES_PER_ROW * rows, seed=0
        )
        chosen = [batch for batch, _ in itertools.islice(packed, count)]
        return sk.shard(chosen, **axes) if axes else chosen

    held_out, evaluate = batches("dev", 4), jax.jit(loss)
    prompts = [PROMPT.format(text) for text in ("a warm , funny delight .", "a dull , lazy mess .")]
    prompt_ids = [encode(tokenizer, prompt) for prompt in prompts]

    def report(when: str, model: sk.CausalLM) -> float:
        value = float(np.mean([evaluate(model, *batch) for batch in held_out]))
        print(f"{when}, the held-out loss is {value:.3f} for each token of an answer.")
        found = sk.unpack(sk.generate(model, prompt_ids, max_length=4).tokens)
        for prompt, tokens in zip(prompts, found, strict=True):
            print(f"  {prompt!r} -> {tokenizer.decode(tokens.tolist())!r}")
        return value

    rate = rate or (1e-3 if lora else 1e-4)
    optimizer = optax.adam(optax.warmup_cosine_decay_schedule(0, rate, steps // 8, steps))

    def assembled(trained: Any, base: sk.CausalLM | None) -> sk.CausalLM:
        return trained if base is None else sk.with_lora(base, trained)

    # The base is an argument. If jit closed over it, its weights would be compiled in as constants.
    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def train(trained: Any, opt_state: optax.OptState, base: Any, batch: tuple) -> tuple:
        value, gradients = jax.value_and_grad(lambda t: loss(assembled(t, base), *batch))(trained)
        updates, opt_state = optimizer.update(gradients, opt_state)
        return optax.apply_updates(trained, updates), opt_state, value

    base = model if lora else None
    trained = sk.init_lora(model, jax.random.key(0), rank=8) if lora else model
    losses, opt_state = [report("Before", model)], optimizer.init(trained)
    for step, batch in enumerate(batches("train", steps), 1):
        trained, opt_state, value = train(trained, opt_state, base, batch)
        if step % 10 == 0:
            print(f"Step {step} of {steps}: {value:.3f}")
    model = assembled(trained, base)
    losses.append(report("After", model))

    (sk.interop.save_adapter if lora else sk.interop.save_pretrained)(trained, out, like=name)
    print(f"Saved {out}.")
    peer = "peft" if lora else "transformers"
    if importlib.util.find_spec(peer) and importlib.util.find_spec("torch"):
        tokens, in_float32 = prompt_ids[0], dataclasses.replace(model, compute_dtype=None)
        ours = jax.jit(sk.CausalLM.__call__)(in_float32, sk.pack([tokens]))[1].values[0]
        gap = np.abs(logits_in_pytorch(out, tokens, lora) - ours[: len(tokens)]).max()
        print(f"{peer} gives the same logits for it, within {gap:.0e}.")
    if lora:
        losses.append(report("At 8 bits", sk.quantize(sk.merge_weights(model), bits=8)))
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--out", type=Path, required=True, help="a new folder for the result")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--lora", action="store_true", help="train adapters, in mixed precision")
    parser.add_argument(
        "--fsdp", type=int, default=1, help="devices that divide the rows and weights"
    )
    parser.add_argument("--tensor", type=int, default=1, help="devices that divide each layer")
    arguments = parser.parse_args()
    with on_devices(arguments.fsdp, arguments.tensor):
        main(arguments.model, arguments.out, arguments.steps, lora=arguments.lora)
