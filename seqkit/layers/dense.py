"""What layers share: their dense projections, and checks of their inputs and weights.

A projection called ``name`` is a layer's fields ``{name}_kernel`` and, optionally, ``{name}_bias``.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from seqkit._base import checks
from seqkit._base.arrays import multiply_dtype, wide
from seqkit._base.division import Sections
from seqkit._base.mapping import over_slots
from seqkit.ops.matmul import affine, affine_parts, affines

# These fields of the built-in layers have two axes, but nothing is multiplied by them.
NOT_MATRICES = ("conv_kernel", "log_rate", "peepholes")


def project(layer: object, name: str, x: Array) -> Array:
    """Applies the layer's projection ``name`` to one step. The result has the dtype of ``x``."""
    return affine(x, *_projection(layer, name))


def project_each(layer: object, names: Sequence[str], x: Array) -> list[Array]:
    """``project`` for several projections that share their input."""
    return affines(x, [_projection(layer, name) for name in names])


def project_apart(layer: object, name: str, values: Array, at: Sequence[int]) -> list[Array]:
    """Applies a fused projection to values ``[rows, time, width]``, and splits it at ``at``."""
    return over_slots(lambda x: affine_parts(x, *_projection(layer, name), at), values)


def _projection(layer: object, name: str) -> tuple[Array, Array | None]:
    return getattr(layer, f"{name}_kernel"), getattr(layer, f"{name}_bias", None)


def checked_input(
    name: str, x: Array, leading: tuple[int, ...], width: int, weight: Array
) -> Array:
    """Checks a batch's values or one step, and casts it to the dtype to multiply ``weight`` in."""
    x = checks.array(name, x)
    checks.floats(name, x)
    axes = "[rows, time, width]" if leading else "one example (vmap maps a batch), [width]"
    checks.shape(name, x, (*leading, width), axes)
    return jnp.asarray(x, multiply_dtype(x, weight))


def check_weights(layer: object, shapes: Mapping[str, tuple[int, ...]]) -> None:
    for name, shape in shapes.items():
        if (weight := getattr(layer, name)) is not None:
            checks.shape(name, weight, shape, "the shape that the other weights imply")


def check_products(layer: object, sizes: Mapping[str, tuple[int, int]]) -> None:
    """``sizes`` holds the inputs and the outputs of each of the layer's projections, by name."""
    for name, shape in sizes.items():
        check_weights(layer, {f"{name}_kernel": shape, f"{name}_bias": shape[1:]})


def axes_of_products(*inward: str) -> dict[str, int | Sections]:
    """For a ``Division``: these projections divide by outputs, and ``output`` by its inputs."""
    kernels = {f"{name}_kernel": 1 for name in inward}
    return {"output_kernel": 0, **kernels, **{f"{name}_bias": 0 for name in inward}}


def init_products(
    key: Array, sizes: Mapping[str, tuple[int, int]], bias: bool, dtype: DTypeLike
) -> dict[str, Any]:
    """The fields of new projections, with random kernels and, if ``bias``, zero biases."""
    weights, keys = {}, jax.random.split(key, len(sizes))
    for (name, shape), kernel_key in zip(sizes.items(), keys, strict=True):
        weights[f"{name}_kernel"] = init_kernel(kernel_key, *shape, dtype)
        weights |= {f"{name}_bias": jnp.zeros(shape[1], dtype)} if bias else {}
    return weights


def init_kernel(key: Array, inputs: int, outputs: int, dtype: DTypeLike) -> Array:
    """Uniform within ``inputs ** -0.5``, as in PyTorch."""
    require_floating(dtype)
    limit = inputs**-0.5
    return jax.random.uniform(key, (inputs, outputs), wide(dtype), -limit, limit).astype(dtype)


def require_floating(dtype: DTypeLike) -> None:
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype is {jnp.dtype(dtype)}. Pass a floating-point dtype.")


def require_multiple(name: str, size: int, other_name: str, other: int) -> None:
    if size % other:
        raise ValueError(
            f"{name} is {size}, which {other_name}={other} does not divide. Change one."
        )
