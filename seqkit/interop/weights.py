"""What the converters share: reading another framework's arrays, and reordering gates."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from seqkit._base import checks
from seqkit._base.arrays import wide
from seqkit.rnn.cells.gru import GRU
from seqkit.rnn.cells.lstm import LSTM


def read(name: str, value: Any) -> Array:
    """A copy of an array or a PyTorch tensor, so that training the original cannot change it."""
    if type(value).__module__.startswith("torch"):
        value = value.detach().cpu()
        if str(value.dtype) == "torch.bfloat16":  # NumPy has no such dtype of its own.
            return jnp.array(value.float().numpy(), jnp.bfloat16)
    array = checks.array(name, value)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(f"{name} has dtype {array.dtype}. Pass floats, and dequantise first.")
    return jnp.array(array)


def count_gates(name: str, shape: tuple[int, ...], hidden_axis: int) -> int:
    """4 for an LSTM's recurrent kernel, and 3 for a GRU's."""
    for gates in (4, 3):
        if len(shape) == 2 and shape[1 - hidden_axis] == gates * shape[hidden_axis] > 0:
            return gates
    if len(shape) == 2 and shape[0] == shape[1]:
        raise ValueError(
            f"{name} is square, as in a plain (Elman) RNN, and only LSTM and GRU convert. "
            "Write that cell as a function, or as a subclass of sk.Cell."
        )
    raise ValueError(f"{name} has shape {shape}. Pass the recurrent weights of an LSTM or a GRU.")


def reordered(array: Array, source: str, target: str) -> Array:
    """Moves the gates along the last axis from one order to another, such as "zrn" to "rzn"."""
    blocks = dict(zip(source, jnp.split(array, len(source), axis=-1), strict=True))
    return jnp.concatenate([blocks[gate] for gate in target], axis=-1)


def with_two_biases(
    input_kernel: Array, recurrent_kernel: Array, first: Array, second: Array, **options: Any
) -> LSTM | GRU:
    """A cell from a framework that has two biases. The gates must be in seqkit's order.

    The biases are added, except in a GRU's candidate, where the reset gate scales the second.
    The sum of two half-precision biases is kept in float32, so that it is not rounded.
    """
    hidden = len(recurrent_kernel)
    first, second = (bias.astype(wide(bias.dtype)) for bias in (first, second))
    if recurrent_kernel.shape[1] == 4 * hidden:
        return LSTM(input_kernel, recurrent_kernel, first + second, **options)
    bias = first.at[: 2 * hidden].add(second[: 2 * hidden])
    return GRU(input_kernel, recurrent_kernel, bias, second[2 * hidden :], **options)


def exported(array: Array) -> np.ndarray:
    """A writable NumPy copy, in a dtype that every framework can read."""
    copy = np.array(array, order="C")
    return copy.astype(np.float32) if copy.dtype == jnp.bfloat16 else copy
