"""Layer normalisation and recurrent dropout. Both leave a cell's matmuls hoistable."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from seqkit._base import checks, compiling
from seqkit._base.arrays import PyTree, wide
from seqkit._base.numerics import rms_norm
from seqkit.ops.stepwise import expand
from seqkit.ragged import Ragged
from seqkit.rnn.cells.base import Cell, Product, input_dtype, product_with

_EPSILON = 1e-5


class LayerNorms(NamedTuple):
    """The gains of a layer-normalised cell (Ba et al., 2016). The cell's ``bias`` is the shift.

    Attributes:
        input: ``[gates * hidden]``, for ``x @ input_kernel``.
        recurrent: ``[gates * hidden]``, for ``h @ recurrent_kernel``.
        memory: ``[2, hidden]``: the gain and the shift of an LSTM's ``c``, before its activation.
    """

    input: Array
    recurrent: Array
    memory: Array | None = None


def normalised(z: Array, gain: Array) -> Array:
    return rms_norm(z - z.mean(), _EPSILON) * gain.astype(z.dtype)


def project_normalised(cell: Cell, x: Array, gain: Array, split: Sequence[int] = ()) -> Array:
    """``Cell.project``, with the matmul's result normalised in blocks, divided at ``split``."""
    z = product_with(cell.input_kernel, x.dtype)(x)
    blocks = map(normalised, jnp.split(z, split), jnp.split(gain, split))
    return jnp.concatenate(list(blocks)) + cell.bias.astype(z.dtype)


def check_norms(cell: Cell, norms: LayerNorms | None, *, memory: bool) -> None:
    if norms is None:
        return
    if not isinstance(norms, LayerNorms) or (norms.memory is not None and not memory):
        raise TypeError(
            f"layer_norm is a {type(norms).__name__} that does not suit {type(cell).__name__}. "
            "Pass layer_norm=True to init, or an sk.LayerNorms, with memory only for an LSTM."
        )
    checks.shape("layer_norm.input", norms.input, cell.bias.shape, "[gates * hidden]")
    checks.shape("layer_norm.recurrent", norms.recurrent, cell.bias.shape, "[gates * hidden]")
    if norms.memory is not None:
        checks.shape("layer_norm.memory", norms.memory, (2, cell.hidden_size), "[2, hidden]")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Masked(Cell):
    """A cell whose input is ``(x, mask)``. It masks the state before each recurrent matmul."""

    cell: Cell

    def zero_state(self, *batch: int, dtype: DTypeLike | None = None) -> PyTree:
        return self.cell.zero_state(*batch, dtype=dtype)

    def project(self, x: PyTree) -> PyTree:
        return self.cell.project(x[0]), x[1]

    def recurrent_kernels(self) -> tuple[Array, ...]:
        return self.cell.recurrent_kernels()

    def step(self, state: PyTree, projected: PyTree, *products: Product) -> tuple[PyTree, Array]:
        def masked(product: Product, h: Array, plus: Array | None = None) -> Array:
            return product(h * projected[1].astype(h.dtype), plus)

        return self.cell.step(
            state, projected[0], *(functools.partial(masked, p) for p in products)
        )


def with_recurrent_dropout(cell: Cell, x: Ragged, rate: float, key: Array) -> tuple[Cell, Ragged]:
    """Variational dropout (Gal and Ghahramani, 2016): a mask per sequence, from its id."""
    return Masked(cell), x.with_values((x.values, _masks(x, key, rate, cell.hidden_size)))


@functools.partial(compiling.jit, static_argnames=("rate", "size"))
def _masks(x: Ragged, key: Array, rate: float, size: int) -> Array:
    def draw(segment: Array) -> Array:
        kept = jax.random.bernoulli(
            jax.random.fold_in(key, segment), jnp.float32(1 - rate), (size,)
        )
        return kept.astype(wide(input_dtype(x.values))) / (1 - rate)

    return expand(jax.vmap(draw)(jnp.arange(x.num_segments)), x).values
