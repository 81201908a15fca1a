"""Converts Flax's cells to seqkit's, and wraps seqkit's layers as Flax modules."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from seqkit._base.arrays import PyTree
from seqkit.rnn.cells.base import Activation
from seqkit.rnn.cells.gru import GRU
from seqkit.rnn.cells.lstm import LSTM

if TYPE_CHECKING:
    from flax import linen, nnx

    from seqkit.interop.adapter import Adapter

_GATES = {"LSTMCell": "ifgo", "OptimizedLSTMCell": "ifgo", "GRUCell": "rzn"}
_NAMED = {jax.nn.sigmoid: "sigmoid", jnp.tanh: "tanh", jax.nn.relu: "relu"}


def from_flax(cell: Any, variables: Mapping[str, PyTree] | None = None) -> LSTM | GRU:
    """Converts a Flax ``LSTMCell``, ``OptimizedLSTMCell`` or ``GRUCell`` to a seqkit cell.

    Flax's LSTM state is ``(c, h)``, and seqkit's is ``sk.LSTMState(h, c)``. The conversion is
    differentiable, so you can call it inside a loss whose parameters stay in Flax's form.

    Args:
        cell: From ``flax.nnx`` or ``flax.linen``.
        variables: For a linen cell that is not bound: its variables, or just its "params".

    Examples:
        >>> from flax import nnx
        >>> sk.interop.from_flax(nnx.GRUCell(3, 8, rngs=nnx.Rngs(0))).hidden_size
        8
    """
    kind = type(cell)
    if kind.__name__ not in _GATES or not kind.__module__.startswith("flax."):
        raise TypeError(
            f"cell is a {kind.__name__}, and only Flax's own {', '.join(_GATES)} convert. "
            "Pass an RNN's .cell. Any other cell runs under sk.dynamic_rnn as it is."
        )
    gates = _GATES[kind.__name__]
    dense = _nnx_layers(cell) if ".nnx." in kind.__module__ else _linen_layers(cell, variables)

    def joined(source: str, weight: str) -> Array:
        """The weights on the input ("i") or the state ("h"), with zeros for a missing bias."""
        fused = dense(f"dense_{source}")
        layers = [fused] if fused else [dense(source + gate) for gate in gates]
        if not all(layers):
            raise ValueError(
                f"variables lacks one of {[source + gate for gate in gates]}. "
                f"Pass those of this {kind.__name__} alone."
            )
        parts = [layer.get(weight, jnp.zeros_like(layer["kernel"][0])) for layer in layers]
        return jnp.concatenate(parts, axis=-1)

    kernels = joined("i", "kernel"), joined("h", "kernel")
    gate, activation = _activation(cell.gate_fn), _activation(cell.activation_fn)
    if gates == "ifgo":
        return LSTM(*kernels, joined("h", "bias"), None, gate, activation, activation)
    recurrent_bias = dense("hn").get("bias")
    return GRU(*kernels, joined("i", "bias"), recurrent_bias, gate, activation)


def to_nnx(layer: PyTree, *, rngs: nnx.Rngs | None = None) -> Adapter:
    """Wraps any seqkit cell or layer, or one of your own, as an ``nnx.Module``.

    Floating-point leaves become ``nnx.Param``s, nested as in the layer, so that filters such as
    ``nnx.PathContains("bias")`` find them. The module is called like the layer, and has the layer's
    methods. A wrapped cell runs under ``sk.dynamic_rnn`` or ``nnx.RNN``. ``module.layer`` is the
    layer with the current weights.

    Args:
        layer: A pytree of weights.
        rngs: For a layer with dropout. Each call then draws a key from its "dropout"
            stream, until ``module.eval()``.

    Examples:
        >>> module = sk.interop.to_nnx(sk.GRU.init(jax.random.key(0), 3, 8))
        >>> sk.dynamic_rnn(module, sk.pack([np.ones((5, 3))]))[0].shape
        (1, 8)
    """
    try:
        importlib.import_module("flax.nnx")  # Imported late: it takes most of a second.
    except (ImportError, AttributeError) as error:  # It uses names that a newer JAX may lack.
        raise ImportError(
            f"Flax's nnx cannot be imported on jax {jax.__version__} ({error}). "
            "Upgrade flax, or install an older jax. On jax 0.11, it needs flax 0.12.10."
        ) from error
    from seqkit.interop.adapter import Adapter

    return Adapter(layer, rngs=rngs)


Layers = Callable[[str], Mapping[str, Array]]


def _nnx_layers(cell: nnx.Module) -> Layers:
    def dense(name: str) -> dict[str, Array]:
        layer = getattr(cell, "if_" if name == "if" else name, None)
        found = {weight: getattr(layer, weight, None) for weight in ("kernel", "bias")}
        return {weight: value[...] for weight, value in found.items() if value is not None}

    return dense


def _linen_layers(cell: linen.Module, variables: Mapping[str, PyTree] | None) -> Layers:
    if variables is None and cell.scope is None:
        raise ValueError("cell is from linen, so it holds no weights. Pass its variables too.")
    given = cell.variables if variables is None else variables
    return lambda name: given.get("params", given).get(name, {})


def _activation(function: Callable[..., Array]) -> Activation:
    return _NAMED.get(function, function)
