"""Converts the weights of Paddle's recurrent LoD operators."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from seqkit._base import checks
from seqkit.interop import weights
from seqkit.rnn.cells.base import Activation
from seqkit.rnn.cells.gru import GRU
from seqkit.rnn.cells.lstm import LSTM


def from_paddle(
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    input_kernel: ArrayLike | None = None,
    input_bias: ArrayLike | None = None,
    origin_mode: bool = False,
    gate_activation: Activation = "sigmoid",
    candidate_activation: Activation = "tanh",
    cell_activation: Activation = "tanh",
) -> LSTM | GRU:
    """Converts the weights of ``dynamic_lstm``, ``dynamic_gru`` or ``gru_unit`` to a seqkit cell.

    The activations and ``origin_mode`` are the operator's attributes, with Paddle's defaults.

    Args:
        weight: ``[hidden, 4 * hidden]`` for an LSTM, or ``[hidden, 3 * hidden]`` for a GRU, as
            Paddle stores it.
        bias: ``[1, gates * hidden]``, or ``[1, 7 * hidden]`` for an LSTM with peepholes.
        input_kernel: The weight ``[inputs, gates * hidden]`` of the ``fc`` layer before the
            operator. Without it the cell takes projected inputs, as the operator does.
        input_bias: That layer's bias.

    Examples:
        >>> sk.interop.from_paddle(np.ones((2, 6)), input_kernel=np.ones((5, 6))).reset_after
        False
    """
    weight = weights.read("weight", weight)
    gates = weights.count_gates("weight", weight.shape, hidden_axis=0)
    hidden, width = weight.shape
    if input_kernel is None:
        input_kernel = jnp.eye(width, dtype=weight.dtype)
    kernel = weights.read("input_kernel", input_kernel)
    checks.shape("input_kernel", kernel, (*kernel.shape[:1], width), "[inputs, gates * hidden]")
    bias = _vector("bias", bias, weight, {width, 7 * hidden} if gates == 4 else {width})
    total = bias[:width] + _vector("input_bias", input_bias, weight, {width})
    options: dict[str, Any] = {
        "gate_activation": gate_activation,
        "activation": candidate_activation,
    }
    if gates == 4:
        kernel, weight, total = (
            weights.reordered(array, "gifo", "ifgo") for array in (kernel, weight, total)
        )
        peepholes = bias[width:].reshape(3, hidden) if len(bias) > width else None
        return LSTM(kernel, weight, total, peepholes, cell_activation=cell_activation, **options)
    # Despite its shape, the buffer holds the gates' matrix and then the candidate's, each flat.
    both, candidate = jnp.split(weight.ravel(), [2 * hidden * hidden])
    weight = jnp.hstack([both.reshape(hidden, 2 * hidden), candidate.reshape(hidden, hidden)])
    kernel, weight, total = (
        weights.reordered(array, "zrn", "rzn") for array in (kernel, weight, total)
    )
    options["update"] = "keep" if origin_mode else "replace"
    return GRU(kernel, weight, total, reset_after=False, **options)


def _vector(name: str, value: ArrayLike | None, weight: Array, sizes: set[int]) -> Array:
    if value is None:
        return jnp.zeros_like(weight[0])
    vector = weights.read(name, value)
    if vector.size not in sizes or vector.shape[-1] != vector.size:
        wanted = " or ".join(f"[1, {size}]" for size in sorted(sizes))
        raise ValueError(f"{name} has shape {vector.shape}. Pass {wanted}, to suit the weight.")
    return vector.ravel().astype(weight.dtype)
