"""Converts weights from and to PyTorch's ``nn.LSTM`` and ``nn.GRU``."""

import re
from collections.abc import Iterator, Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array

from seqkit._base import checks
from seqkit.interop import weights
from seqkit.layers.stacked import StackedRNN
from seqkit.rnn.cells.base import Cell
from seqkit.rnn.cells.gru import GRU
from seqkit.rnn.cells.lstm import LSTM
from seqkit.rnn.foreign import unwrapped

_KEY = re.compile(r"(?:weight|bias)_(?:ih|hh)(?:_l(\d+)(_reverse)?)?")
_FIXED = {
    "gate_activation": "sigmoid",
    "activation": "tanh",
    "cell_activation": "tanh",
    "reset_after": True,
}


def from_torch(
    state_dict: Mapping[str, object], *, prefix: str = "", dropout: float = 0.0
) -> StackedRNN:
    """Converts a PyTorch ``LSTM``, ``GRU``, ``LSTMCell`` or ``GRUCell`` to a ``StackedRNN``.

    Args:
        state_dict: The module's ``state_dict()``, as tensors or NumPy arrays. Biases that it
            lacks become zeros.
        prefix: Picks the RNN out of a whole model's ``state_dict``, as in "encoder.lstm.".
        dropout: The module's ``dropout``, which a ``state_dict`` does not record.

    Examples:
        >>> saved = {"weight_ih_l0": np.ones((8, 3)), "weight_hh_l0": np.ones((8, 2))}
        >>> sk.interop.from_torch(saved).cells[0].input_kernel.shape
        (3, 8)
    """
    saved = _rnn_entries(state_dict, prefix)
    matches = [match for key in saved if (match := _KEY.fullmatch(key))]
    layers = 1 + max(int(match[1] or 0) for match in matches)
    bidirectional = any(match[2] for match in matches)
    suffixes = [""] if matches[0][1] is None else list(_suffixes(layers, bidirectional))
    kinds = ("weight", "bias") if any(key.startswith("bias") for key in saved) else ("weight",)
    expected = {f"{k}_{part}{end}" for k in kinds for part in ("ih", "hh") for end in suffixes}
    if mismatched := sorted(expected ^ set(saved)):
        problem = "also holds" if mismatched[0] in saved else "lacks"
        raise ValueError(
            f"state_dict {problem} {prefix + mismatched[0]!r}. "
            "Pass the whole state_dict of one LSTM or GRU."
        )
    arrays = {key: weights.read(key, value) for key, value in saved.items()}
    cells: list[Cell] = []
    for i, suffix in enumerate(suffixes):
        below = cells[0].hidden_size * (1 + bidirectional) if i > bidirectional else None
        cells.append(_cell(arrays, suffix, below))
    return StackedRNN(tuple(cells), "bidirectional" if bidirectional else "forward", dropout)


def to_torch(
    rnn: StackedRNN | LSTM | GRU, *, prefix: str = "", bias: bool = True
) -> dict[str, np.ndarray]:
    """Converts ``rnn`` to the ``state_dict`` of an equivalent ``nn.LSTM`` or ``nn.GRU``.

    The values are NumPy arrays, and bfloat16 becomes float32. Load them with
    ``module.load_state_dict({k: torch.from_numpy(v) for k, v in saved.items()})``.

    Args:
        rnn: A forward or bidirectional stack, or one cell, or the nnx module of either.
        prefix: Prepended to every key.
        bias: False for a module built with ``bias=False``. The biases must then be zero.

    Examples:
        >>> list(sk.interop.to_torch(sk.GRU.init(jax.random.key(0), 3, 2)))
        ['weight_ih_l0', 'weight_hh_l0', 'bias_ih_l0', 'bias_hh_l0']
    """
    layer = unwrapped(rnn)
    stack = layer if isinstance(layer, StackedRNN) else StackedRNN((layer,))
    _refuse_what_torch_lacks(stack)
    saved = {}
    suffixes = _suffixes(stack.num_layers, stack.direction == "bidirectional")
    for cell, suffix in zip(stack.cells, suffixes, strict=True):
        for name, array in _entries(cell).items():
            if bias or name.startswith("weight"):
                saved[prefix + name + suffix] = array
            elif array.any():
                raise ValueError(f"bias is False, but {name}{suffix} is not zero. Pass bias=True.")
    return saved


def _suffixes(layers: int, bidirectional: bool) -> Iterator[str]:
    directions = ("", "_reverse") if bidirectional else ("",)
    return (f"_l{layer}{suffix}" for layer in range(layers) for suffix in directions)


def _rnn_entries(state_dict: Mapping[str, object], prefix: str) -> dict[str, object]:
    """The entries under ``prefix``, all of which must belong to a plain LSTM or GRU."""
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict is a {type(state_dict).__name__}. Pass module.state_dict().")
    start = prefix.removesuffix(".") + "." if prefix else ""
    saved = {k.removeprefix(start): v for k, v in state_dict.items() if k.startswith(start)}
    foreign = [key for key in saved if not _KEY.fullmatch(key)]
    if saved and not foreign:
        return saved
    if any(key.startswith("weight_hr") for key in foreign):
        raise ValueError(
            "state_dict holds weight_hr, from an LSTM with proj_size, which sk.LSTM lacks. "
            "Write that cell as a subclass of sk.Cell."
        )
    ends = (key.rpartition(".") for key in state_dict)
    others = sorted({head + dot for head, dot, end in ends if _KEY.fullmatch(end)} - {start})
    problem = f"holds {start + foreign[0]!r}" if saved else f"has no key that starts {start!r}"
    remedy = "Pass the state_dict of an LSTM or GRU, with any parametrisation or pruning removed."
    if others and not any(map(_KEY.fullmatch, saved)):
        remedy = "To pick the RNN, pass " + " or ".join(f"prefix={p!r}" for p in others) + "."
    elif nested := [key for key, value in state_dict.items() if isinstance(value, Mapping)]:
        remedy = f"If it is a training checkpoint, pass the model's part, such as [{nested[0]!r}]."
    raise ValueError(f"state_dict {problem}. {remedy}")


def _cell(arrays: dict[str, Array], suffix: str, inputs: int | None) -> Cell:
    names = [part + suffix for part in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")]
    w_ih, w_hh = arrays[names[0]], arrays[names[1]]
    weights.count_gates(names[1], w_hh.shape, hidden_axis=1)
    expected = len(w_hh), *((inputs,) if inputs else w_ih.shape[-1:])
    checks.shape(names[0], w_ih, expected, "[gates * hidden, inputs]")
    biases = [arrays.get(name, jnp.zeros_like(w_hh[:, 0])) for name in names[2:]]
    for name, bias in zip(names[2:], biases, strict=True):
        checks.shape(name, bias, (len(w_hh),), "[gates * hidden]")
    return weights.with_two_biases(w_ih.T, w_hh.T, *biases)


def _entries(cell: Cell) -> dict[str, np.ndarray]:
    arrays = cell.input_kernel.T, cell.recurrent_kernel.T, cell.bias, jnp.zeros_like(cell.bias)
    names = "weight_ih", "weight_hh", "bias_ih", "bias_hh"
    entries, hidden = dict(zip(names, map(weights.exported, arrays), strict=True)), cell.hidden_size
    if isinstance(cell, GRU) and cell.recurrent_bias is not None:
        entries["bias_hh"][2 * hidden :] = weights.exported(cell.recurrent_bias)
    if isinstance(cell, GRU) and cell.update == "replace":
        for array in entries.values():  # 1 - sigmoid(z) is sigmoid(-z).
            array[hidden : 2 * hidden] *= -1
    return entries


def _refuse_what_torch_lacks(stack: StackedRNN) -> None:
    def refuse(feature: str) -> None:
        raise ValueError(
            f"rnn has {feature}, which PyTorch's LSTM and GRU cannot represent. "
            "Train without it, or write that layer by hand in PyTorch."
        )

    if stack.direction == "alternating" and stack.num_layers > 1:
        refuse('direction="alternating"')
    for cell in stack.cells:
        if type(cell) not in (LSTM, GRU):
            refuse(f"a {type(cell).__name__}")
        cell.check()
        for name in ("peepholes", "layer_norm"):
            if getattr(cell, name, None) is not None:
                refuse(name)
        for name, fixed in _FIXED.items():
            if (value := getattr(cell, name, fixed)) != fixed:
                refuse(f"{name}={value!r}")
    if len({(type(cell), cell.hidden_size) for cell in stack.cells}) > 1:
        refuse("layers of different kinds or sizes")
