"""Fine-tunes a published language model to give its verdict on film reviews, and saves it.

Run it with ``python examples/finetune.py --out runs/critic``. ``--model`` takes any name or folder
that ``sk.interop.load_pretrained`` can load. The default takes a few minutes on two cores.
"""

import argparse
import functools
import importlib.util
import itertools
from pathlib import Path

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import optax
from tokenizers import Tokenizer

import seqkit as sk

SHAPE = {"rows": 2, "time": 192, "num_segments": 24}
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


def logits_in_transformers(folder: Path, tokens: list[int]) -> np.ndarray:
    import torch
    import transformers

    with torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        return model(torch.tensor([tokens])).logits[0].numpy()


def main(name: str, out: Path, steps: int = 40, rate: float = 1e-4) -> list[float]:
    """Returns the held-out loss before and after."""
    if out.exists():
        raise SystemExit(f"{out} exists. Remove it, or pass another --out.")
    model = sk.interop.load_pretrained(name, scan=True)
    tokenizer = load_tokenizer(name)

    def batches(split: str, count: int) -> list:
        pairs = (
            example(tokenizer, *review)
            for review in zip(*sk.recipes.film_reviews(split), strict=True)
        )
        short = [pair for pair in pairs if len(pair[0]) <= SHAPE["time"]]
        return list(itertools.islice(sk.batches(short, **SHAPE, seed=0), count))

    held_out, evaluate = batches("dev", 4), jax.jit(loss)
    prompts = [PROMPT.format(text) for text in ("a warm , funny delight .", "a dull , lazy mess .")]
    prompt_ids = [encode(tokenizer, prompt) for prompt in prompts]

    def report(when: str, model: sk.CausalLM) -> float:
        value = float(np.mean([evaluate(model, *batch) for batch, _ in held_out]))
        print(f"{when}, the held-out loss is {value:.3f} for each token of an answer.")
        found = sk.unpack(sk.generate(model, prompt_ids, max_length=4).tokens)
        for prompt, tokens in zip(prompts, found, strict=True):
            print(f"  {prompt!r} -> {tokenizer.decode(tokens.tolist())!r}")
        return value

    optimizer = optax.adam(optax.warmup_cosine_decay_schedule(0, rate, steps // 8, steps))

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def train(model: sk.CausalLM, opt_state: optax.OptState, batch: tuple) -> tuple:
        value, gradients = jax.value_and_grad(loss)(model, *batch)
        updates, opt_state = optimizer.update(gradients, opt_state)
        return optax.apply_updates(model, updates), opt_state, value

    before, opt_state = report("Before", model), optimizer.init(model)
    for step, (batch, _) in enumerate(batches("train", steps), 1):
        model, opt_state, value = train(model, opt_state, batch)
        if step % 10 == 0:
            print(f"Step {step} of {steps}: {value:.3f}")
    after = report("After", model)

    sk.interop.save_pretrained(model, out, like=name)
    print(f"Saved {out}.")
    if importlib.util.find_spec("transformers") and importlib.util.find_spec("torch"):
        ours = jax.jit(sk.CausalLM.__call__)(model, sk.pack(prompt_ids[:1]))[1].values[0]
        gap = np.abs(logits_in_transformers(out, prompt_ids[0]) - ours[: len(prompt_ids[0])]).max()
        print(f"transformers gives the same logits for it, within {gap:.0e}.")
    return [before, after]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--out", type=Path, required=True, help="a new folder for the result")
    parser.add_argument("--steps", type=int, default=40)
    arguments = parser.parse_args()
    main(arguments.model, arguments.out, arguments.steps)
