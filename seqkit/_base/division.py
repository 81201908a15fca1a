"""How a layer says that its weights divide among devices, for tensor parallelism."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from seqkit._base.arrays import PyTree


class Sections(NamedTuple):
    """An axis that holds several sections side by side, such as a fused projection's outputs.

    Each section is a pair: its number of heads, and the size of each. A device takes its share of
    every section. If a section has fewer heads than there are devices, neighbours share one. Only a
    ``projection``, a matrix that ``matmul`` reads, is stored divided. Other such arrays are small.
    """

    axis: int
    sections: tuple[tuple[int, int], ...]
    projection: bool = False


@dataclasses.dataclass(frozen=True)
class Division:
    """How a layer divides by tensor parallelism. A layer's method ``division()`` returns it.

    If the heads or any listed weight do not divide evenly, the whole layer is replicated.

    Attributes:
        weights: The axis to divide, by field name. Other fields are whole on every device.
        heads: The number of heads, if a share must consist of whole ones.
        counts: Static fields that count heads. Each device sees its own number.
        state: A pytree like one example's state, with the axis to divide, or None, at each leaf.
        bias: The field that is added to the output. Only one device adds it.

    Examples:
        >>> sk.MLP.init(jax.random.key(0), 8, 16).division().weights["output_kernel"]
        0
    """

    weights: Mapping[str, int | Sections]
    _: dataclasses.KW_ONLY
    heads: int | None = None
    counts: tuple[str, ...] = ()
    state: PyTree = None
    bias: str | None = None


def stored_axis(split: int | Sections | None) -> int | None:
    """The axis along which a weight is cut into equal runs, if any."""
    if isinstance(split, Sections):
        return split.axis if split.projection else None
    return split
