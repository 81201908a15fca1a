"""What the fused kernel can run, as far as that is known while tracing."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from seqkit.rnn.gru import GRU
from seqkit.rnn.lstm import LSTM

HIDDEN_SIZES = (64, 128, 256, 512)
DTYPES = ("bfloat16", "float16")

# Mosaic GPU's interface still changes, so each new series of JAX is let in once it is checked.
_OLDEST_JAX, _UNCHECKED_JAX = (0, 11, 2), (0, 13)
_STANDARD = {
    "peepholes": None,
    "layer_norm": None,
    "gate_activation": "sigmoid",
    "activation": "tanh",
    "cell_activation": "tanh",
    "reset_after": True,
}


class Unsupported(ValueError):
    """The kernel cannot run a call that the scan can."""

    def __init__(self, problem: str, remedy: str = "") -> None:
        super().__init__(problem, remedy)

    def __str__(self) -> str:
        return self.worded('kernel="{}"')

    def worded(self, choice: str) -> str:
        """The message, for a user who picks a kernel by writing ``choice.format(name)``."""
        problem, remedy = self.args
        either = f"{remedy}, or pass" if remedy else "Pass"
        return f"{choice.format('fused')} {problem}. {either} {choice.format('scan')}."


def check_call(cell: object, **loop_options: Any) -> None:
    """Checks the kind of cell and its options, and that no option of the scan was asked for."""
    if type(cell) not in (LSTM, GRU):
        raise Unsupported(f"runs sk.LSTM and sk.GRU, but cell is a {type(cell).__name__}")
    for name, standard in _STANDARD.items():
        value = getattr(cell, name, standard)
        if standard is None and value is not None:
            raise Unsupported(f"runs only the standard cell, but this one has {name}")
        if standard is not None and value != standard:
            raise Unsupported(f"needs {name}={standard!r}, but the cell has {value!r}")
    for name, value in loop_options.items():
        if value:
            raise Unsupported(f"does not do {name}", "Leave that out")


def check_sizes(cell: LSTM | GRU, dtype: np.dtype) -> None:
    if jnp.dtype(dtype).name not in DTYPES:
        raise Unsupported(f"needs {' or '.join(DTYPES)}, but x has {dtype}", "Cast the inputs")
    if cell.hidden_size not in HIDDEN_SIZES:
        sizes = ", ".join(map(str, HIDDEN_SIZES))
        raise Unsupported(f"has the hidden sizes {sizes}, but the cell's is {cell.hidden_size}")


def check_jax() -> None:
    if not _OLDEST_JAX <= jax.__version_info__ < _UNCHECKED_JAX:
        problem = f"needs jax 0.11.2 to 0.12, but this is {jax.__version__}"
        raise Unsupported(problem, "Install one of those")
