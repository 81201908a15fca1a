"""Converts Keras's recurrent layers. It reads their attributes, and does not import Keras."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp

from seqkit.interop import weights
from seqkit.layers.stacked import StackedRNN
from seqkit.rnn.cells.base import Activation, Cell
from seqkit.rnn.cells.gru import GRU
from seqkit.rnn.cells.lstm import LSTM

if TYPE_CHECKING:
    from keras import Layer

_RECURRENT = ("LSTM", "GRU", "RNN", "Bidirectional")
_ACTIVATIONS = {"sigmoid": "sigmoid", "tanh": "tanh", "relu": "relu", "linear": "identity"}


def from_keras(
    layers: Layer | Sequence[Layer], *, activations: Mapping[str, Activation] | None = None
) -> StackedRNN:
    """Converts built Keras layers to a ``StackedRNN`` that gives the same output at every step.

    Dropout, ``stateful`` and ``return_sequences`` are ways of running a layer, and are not copied.

    Args:
        layers: An ``LSTM`` or ``GRU``, the cell of one, an ``RNN`` of such cells or a
            ``Bidirectional``. Or a list or ``Sequential`` of those, from the bottom up.
        activations: A JAX function for each Keras activation, by name, other than "sigmoid",
            "tanh", "relu" and "linear".
    """
    _refuse_whole_model(layers)
    found = list(_layers(layers))
    if {len(cells) for cells in found} not in ({1}, {2}):
        problem = "mixes Bidirectional layers with others" if found else "is empty"
        raise ValueError(f"layers {problem}. Pass one layer at a time, and chain the results.")
    known = {**_ACTIVATIONS, **(activations or {})}
    cells = tuple(_cell(cell, known) for cells in found for cell in cells)
    return StackedRNN(cells, "bidirectional" if len(found[0]) == 2 else "forward")


def _refuse_whole_model(model: Layer) -> None:
    """Skipping the other layers would change the result, so the user must pick."""
    members = model.layers if hasattr(model, "get_layer") else ()
    names = [layer.name for layer in members if type(layer).__name__ in _RECURRENT]
    if names and (len(names) < len(members) or type(model).__name__ != "Sequential"):
        raise TypeError(
            f"layers is the whole model {model.name!r}, and only its recurrent layers convert. "
            f"Pass those that feed each other, as in [model.get_layer(name) for name in {names}]."
        )


def _layers(layer: Layer) -> Iterator[tuple[Layer, ...]]:
    """Yields each layer's Keras cells: one, or two for a bidirectional layer."""
    kind = type(layer).__name__
    if isinstance(layer, list | tuple):
        for member in layer:
            yield from _layers(member)
    elif kind in ("Sequential", "StackedRNNCells"):
        yield from _layers(layer.layers if kind == "Sequential" else layer.cells)
    elif kind in ("LSTM", "GRU", "RNN", "SimpleRNN"):
        _require_forward(layer)
        yield from _layers(layer.cell)
    elif kind == "Bidirectional":
        if layer.merge_mode != "concat":
            raise ValueError(
                f"{layer.name} has merge_mode={layer.merge_mode!r}, but a stack concatenates. "
                'Convert a layer with merge_mode="concat", and merge the halves of its output.'
            )
        _require_forward(layer.forward_layer)
        yield layer.forward_layer.cell, layer.backward_layer.cell
    else:
        yield (layer,)


def _require_forward(layer: Layer) -> None:
    if layer.go_backwards:
        raise ValueError(
            f"{layer.name} has go_backwards=True, which also reverses its outputs. Convert its "
            ".cell, and run that stack on sk.reverse(x)."
        )


def _cell(cell: Layer, known: Mapping[str, Activation]) -> Cell:
    kind = type(cell).__name__
    if kind not in ("LSTMCell", "GRUCell") or not hasattr(cell, "get_weights"):
        raise TypeError(
            f"layers holds a {kind}, and only Keras's LSTM and GRU convert. Pass those alone."
        )
    arrays = [weights.read(cell.name, array) for array in cell.get_weights()]
    if not arrays:
        raise ValueError(f"{cell.name} has no weights yet. Build it, or call it once.")
    options: dict[str, Any] = {
        "gate_activation": _activation(cell, "recurrent_activation", known),
        "activation": _activation(cell, "activation", known),
    }
    if kind == "GRUCell":
        arrays = [weights.reordered(array, "zrn", "rzn") for array in arrays]
    kernel, recurrent = arrays[:2]
    bias = arrays[2] if cell.use_bias else jnp.zeros_like(recurrent[0])
    if kind == "LSTMCell":
        return LSTM(kernel, recurrent, bias, cell_activation=options["activation"], **options)
    if not cell.reset_after:
        return GRU(kernel, recurrent, bias, reset_after=False, **options)
    first, second = bias if cell.use_bias else (bias, bias)
    return weights.with_two_biases(kernel, recurrent, first, second, **options)


def _activation(cell: Layer, role: str, known: Mapping[str, Activation]) -> Activation:
    function = getattr(cell, role)
    name = getattr(function, "__name__", type(function).__name__)
    if name not in known:
        raise ValueError(
            f"{cell.name} has {role}={name!r}, which seqkit does not know. "
            f"Pass its JAX version, as in activations={{{name!r}: function}}."
        )
    return known[name]
