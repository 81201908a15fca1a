"""Products with weights in each format: whole models beside llama.cpp, and mixed precision."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import seqkit as sk
from benchmarks.measure import Case, Side, jax_side, norms, without_kernels
from benchmarks.pretrained import both
from benchmarks.reviews import Reviews
from benchmarks.setting import peer

NEW_TOKENS, PROMPT = 64, list(range(100, 356))
# For each of llama.cpp's types: our dtype, our bits, and how far the logits' norms may differ.
FORMATS = {
    "F32": ("float32", None, 1e-3),
    "BF16": ("bfloat16", None, 1e-2),
    "Q8_0": ("float32", 8, 1e-2),
    "Q4_0": ("float32", 4, 3e-2),
}


def generating(kind: str) -> Iterator[Case]:
    """Decoding starts from an empty KV cache, and a prefill ends with its first new token."""
    dtype, bits, tolerance = FORMATS[kind]
    model, source = both("llama", dtype)
    model = sk.quantize(model, bits=bits) if bits else model
    theirs = module.Model(source, kind) if (module := peer("llama_cpp")) else None
    state, first = model.zero_state(1, max_length=NEW_TOKENS), jnp.array(PROMPT[:1])

    def decode() -> Any:
        return sk.greedy_decode(model.step, state, first, max_length=NEW_TOKENS)

    def prefill() -> Any:
        return sk.generate(model, [PROMPT], max_length=1)

    works = {
        f"decoding {NEW_TOKENS} tokens": (decode, PROMPT[:1], NEW_TOKENS, NEW_TOKENS),
        f"prefill of {len(PROMPT)} tokens": (prefill, PROMPT, 1, len(PROMPT)),
    }
    # The model is causal, so one pass gives the logits that end both prompts.
    logits = jax.jit(sk.CausalLM.__call__)(model, sk.pack([PROMPT]))[1].values[0]
    for name, (work, prompt, new_tokens, tokens) in works.items():
        jax.block_until_ready(work())
        numbers = norms(logits[len(prompt) - 1])
        sides = [Side("seqkit", lambda work=work: jax.block_until_ready(work()), tokens, numbers)]
        sides += [theirs.side(prompt, new_tokens, tokens, tolerance)] if theirs else []
        yield Case(f"llama, {name}, {f'{bits} bits' if bits else dtype}", sides)


def weight_formats(reviews: Reviews) -> Iterator[Case]:
    for kind in FORMATS:
        yield from generating(kind)


def mixed_precision(reviews: Reviews) -> Iterator[Case]:
    """The weights and their gradients are float32 in both cases."""
    width, hidden, tokens = 576, 1536, 2048
    mlp = sk.MLP.init(jax.random.key(0), width, hidden)
    values = np.random.default_rng(0).normal(size=(1, tokens, width)).astype(np.float32)
    for dtype in ("bfloat16", "float32"):

        def loss(mlp: sk.MLP, values: jax.Array, dtype: str = dtype) -> jax.Array:
            y = mlp(sk.Ragged.from_padded(values.astype(dtype)))[1]
            return jnp.square(y.values.astype(jnp.float32)).sum()

        work = jax.jit(jax.value_and_grad(loss, (0, 1))), [(mlp, values)], tokens
        options = {"numbers": lambda result: norms((result[0], result[1][1]))}
        sides = [jax_side("seqkit", *work, **options), *without_kernels(*work, **options)]
        sides += [_torch_mlp(mlp, values, dtype)] if peer("torch") else []
        for side in sides:
            side.tolerance = 1e-2 if dtype == "bfloat16" else side.tolerance
        name = f"Training an MLP of {width} by {hidden}, {tokens} tokens, {dtype}"
        yield Case(name, sides, flops_per_token=18 * width * hidden)


def _torch_mlp(mlp: sk.MLP, values: np.ndarray, dtype: str) -> Side:
    import torch
    from torch.nn.functional import linear, silu

    from benchmarks.torch_sides import DEVICE, finished

    arrays = (
        values,
        *(np.asarray(w).T for w in (mlp.gate_kernel, mlp.input_kernel, mlp.output_kernel)),
    )
    leaves = [torch.tensor(a.copy(), device=DEVICE, requires_grad=True) for a in arrays]
    x, gate, up, down = leaves

    def step() -> list[Any]:
        with torch.autocast(x.device.type, torch.bfloat16, enabled=dtype == "bfloat16"):
            y = linear(silu(linear(x, gate)) * linear(x, up), down)
        loss = y.float().square().sum()
        return [loss, *torch.autograd.grad(loss, leaves)]

    numbers = [tensor.detach().double().norm().item() for tensor in step()[:2]]
    return Side("PyTorch", finished(step), values.shape[1], numbers)
