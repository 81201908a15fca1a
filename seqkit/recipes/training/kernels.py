"""Checks and reports which back end runs a recipe's layers."""

from typing import cast

import jax
import jax.numpy as jnp

from seqkit._base.arrays import PyTree
from seqkit.kernels.choice import Unsupported, which_kernels
from seqkit.ragged import Ragged
from seqkit.recipes import residual
from seqkit.recipes.errors import InputError
from seqkit.recipes.options import CELLS, CellType, RunOptions
from seqkit.recipes.training import report
from seqkit.rnn.backends import Kernel, fused, native
from seqkit.rnn.cells.base import Cell
from seqkit.rnn.dynamic import dynamic_rnn, which_kernel

_DTYPES = {"fused": fused.DTYPES, "native": native.DTYPES}
_PLAIN = ("xla", "scan")


def check(options: RunOptions) -> None:
    """Raises any error about ``--kernel`` now, before files are touched, not at the first step."""
    kernel = options.kernel
    if options.cell not in CELLS:
        return _check_stack(options)
    if kernel == "xla":
        raise InputError(
            f"The plain JAX form of --cell {options.cell} is --kernel scan. Pass that."
        )
    if kernel in ("auto", "scan"):
        return
    if options.dtype not in _DTYPES.get(kernel, [options.dtype]):
        dtypes = " or ".join(_DTYPES[kernel])
        raise InputError(f"--kernel {kernel} needs --dtype {dtypes}. Pass one, or --kernel scan.")
    for size in (options.hidden_dim, getattr(options, "char_dim", options.hidden_dim)):
        if refused := refusal(cast(Kernel, kernel), CELLS[options.cell], size, options.dtype):
            raise InputError(refused.worded("--kernel {}"))


def announce(options: RunOptions, batch: PyTree) -> str:
    """Logs and returns the back end for this batch. On a CPU, also logs why it is not native."""
    if options.cell not in CELLS:
        why = "was not asked for" if options.kernel in _PLAIN else _stack_declines(options)
        note = f" The native one {why}." if why and jax.default_backend() == "cpu" else ""
        report.log(options, f"The layers run on the {'xla' if why else 'native'} kernels.{note}")
        return "chunked" if why else "native"
    cell, x = jax.eval_shape(lambda: _layer(CELLS[options.cell], options.hidden_dim, options.dtype))
    first = jax.tree.leaves(batch, is_leaf=lambda node: isinstance(node, Ragged))[0]
    cell = jax.tree.map(jnp.zeros_like, cell)
    values = jnp.zeros((*first.segment_ids.shape[-2:], 1), x.values.dtype)
    kernel, declined = which_kernel(cell, Ragged.from_padded(values), kernel=options.kernel)
    why = ""
    if kernel == "scan" and "native" in declined and jax.default_backend() == "cpu":
        why = f" The native one {declined['native']}."
    report.log(options, f"The recurrent layers run on the {kernel} kernel.{why}")
    return kernel


def _check_stack(options: RunOptions) -> None:
    if options.kernel == "native" and (why := _stack_declines(options)):
        raise InputError(f"--kernel native {why}, or pass --kernel xla.")
    if options.kernel not in ("auto", "native", *_PLAIN):
        raise InputError(
            f"--cell {options.cell} has no {options.kernel} kernel. Pass auto, native or xla."
        )


def _stack_declines(options: RunOptions) -> str | None:
    def run() -> None:
        stack = residual.init(jax.random.key(0), options.cell, 2, 1, 0.0)
        stack(Ragged.from_padded(jnp.zeros((1, 1, 2), options.dtype)))

    choices = (choice for name, choice in which_kernels(run) if name != "matmul")
    return next((choice.declined["native"] for choice in choices if choice.declined), None)


def refusal(kernel: Kernel, kind: CellType, hidden: int, dtype: str) -> Unsupported | None:
    """Returns why a kernel cannot run such a cell on this machine, or None if it can."""
    try:
        jax.jit(lambda: dynamic_rnn(*_layer(kind, hidden, dtype), kernel=kernel)).lower()
    except Unsupported as refused:
        return refused
    return None


def _layer(kind: CellType, hidden: int, dtype: str) -> tuple[Cell, Ragged]:
    return kind.init(jax.random.key(0), 1, hidden), Ragged.from_padded(jnp.zeros((1, 1, 1), dtype))
