"""One token, or a short chunk, through weights that are too large for a core's own cache."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import seqkit as sk
from benchmarks.measure import Case, jax_side, norms, without_kernels
from benchmarks.reviews import Reviews
from benchmarks.setting import peer, size


def one_token(reviews: Reviews) -> Iterator[Case]:
    """The peer does only the products, and in float32 for both of our dtypes."""
    width, keys = size(768, 8), jax.random.split(jax.random.key(0), size(12, 2))
    stack = sk.Sequential([sk.Mamba2.init(key, width) for key in keys])
    kernels = [w for layer in stack.layers for w in (layer.input_kernel, layer.output_kernel)]
    peers = module.products_sides(kernels) if (module := peer("torch")) else []
    for dtype in ("float32", "bfloat16"):
        model = jax.tree.map(lambda weight, dtype=dtype: weight.astype(dtype), stack)
        call = model, model.zero_state(), jnp.ones(width, dtype)
        step = jax.jit(sk.Sequential.step)
        sides = [jax_side("seqkit", step, [call], 1), *without_kernels(step, [call], 1)]
        yield Case(f"One token, {len(keys)} Mamba2 of {width}, {dtype}", sides + peers)


def short_chunk(reviews: Reviews) -> Iterator[Case]:
    def run(rnn: sk.StackedRNN, x: sk.Ragged, state: Any) -> Any:
        return rnn(x, initial_state=state)

    def numbers(result: Any) -> list[float]:
        return norms(result[1].values)

    rnn, steps = sk.StackedRNN.init(jax.random.key(0), 512, 512, num_layers=2), 16
    values = np.random.default_rng(0).normal(size=(steps, 512)).astype(np.float32)
    work = jax.jit(run), [(rnn, sk.Ragged.from_padded(values[None]), rnn.zero_state(1))], steps
    sides = [jax_side("seqkit", *work, numbers=numbers), *without_kernels(*work, numbers=numbers)]
    sides += [module.lstm_side(rnn, values)] if (module := peer("onnxruntime")) else []
    sides += module.one_sequence_sides(rnn, values) if (module := peer("torch")) else []
    yield Case(f"{steps} steps of one sequence, 2 LSTM layers of 512", sides)
