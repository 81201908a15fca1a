"""Whether ``--kernel fused`` can run a recipe's layers on this machine."""

from typing import Any

import jax
import jax.numpy as jnp

from seqkit._arrays import PyTree
from seqkit.ragged import Ragged
from seqkit.recipes.errors import InputError
from seqkit.recipes.options import CELLS
from seqkit.rnn.dynamic import dynamic_rnn
from seqkit.rnn.fused.support import DTYPES, Unsupported


def check(options: Any) -> None:
    """Raises now, before any file is touched, what the first step would."""
    if options.kernel != "fused":
        return
    if options.dtype not in DTYPES:
        raise InputError(
            f"--kernel fused needs --dtype {' or '.join(DTYPES)}. Pass one, or --kernel scan."
        )
    for size in (options.hidden_dim, getattr(options, "char_dim", options.hidden_dim)):
        if refusal := fused_refusal(CELLS[options.cell], size, options.dtype):
            raise InputError(refusal.worded("--kernel {}"))


def fused_refusal(kind: Any, hidden: int, dtype: str) -> Unsupported | None:
    """Why the kernel cannot run such a cell here, or None if it can."""

    def layer() -> PyTree:
        x = Ragged.from_padded(jnp.zeros((1, 1, 1), dtype))
        return dynamic_rnn(kind.init(jax.random.key(0), 1, hidden), x, kernel="fused")

    try:
        jax.jit(layer).lower()
    except Unsupported as refusal:
        return refusal
    return None
