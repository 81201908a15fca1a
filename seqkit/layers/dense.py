"""What layers share at a single step: products with weights, and checks of their inputs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from seqkit._base import checks
from seqkit._base.arrays import PyTree, at_most, multiply_dtype, wide, widen
from seqkit.ops.matmul import matmul
from seqkit.ops.matmul.call import mapped_over


def project(layer: object, name: str, x: Array) -> Array:
    """``x`` times the layer's ``{name}_kernel``, plus any ``{name}_bias``, in ``x``'s dtype."""
    return _affine(x, getattr(layer, f"{name}_kernel"), getattr(layer, f"{name}_bias", None))


def project_apart(layer: object, name: str, values: Array, at: Sequence[int]) -> list[Array]:
    """Projects a batch's values in parts. It splits the smaller of the result and the weights."""
    kernel, bias = getattr(layer, f"{name}_kernel"), getattr(layer, f"{name}_bias", None)
    if at_most(values.shape[0] * values.shape[1], len(kernel)):
        return over_slots(lambda x: jnp.split(_affine(x, kernel, bias), at), values)
    biases = [None] * (len(at) + 1) if bias is None else jnp.split(bias, at)
    parts = list(zip(jnp.split(kernel, at, axis=1), biases, strict=True))
    return over_slots(lambda x: [_affine(x, *part) for part in parts], values)


def _affine(x: Array, kernel: Array, bias: Array | None) -> Array:
    y = matmul(x, kernel)
    return y if bias is None else (widen(y) + bias.astype(wide(x.dtype))).astype(x.dtype)


def over_slots(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """Maps over rows and time. Padding is mapped too, so it must hold what is safe.

    The two are made one axis. Otherwise XLA transposes each product's cotangent, slowly on a CPU.
    """
    rows, time = jax.tree.leaves(arguments)[0].shape[:2]
    slots = jax.tree.map(lambda a: a.reshape(rows * time, *a.shape[2:]), arguments)
    with mapped_over(rows * time):
        results = jax.vmap(function)(*slots)
    return jax.tree.map(lambda a: a.reshape(rows, time, *a.shape[1:]), results)


def checked_input(
    name: str, x: Array, leading: tuple[int, ...], width: int, weight: Array
) -> Array:
    """A batch's values or one step, in the dtype in which to multiply it by ``weight``."""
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
    """``sizes`` holds the inputs and the outputs of each of the layer's products, by name."""
    for name, shape in sizes.items():
        check_weights(layer, {f"{name}_kernel": shape, f"{name}_bias": shape[1:]})


def init_products(
    key: Array, sizes: Mapping[str, tuple[int, int]], bias: bool, dtype: DTypeLike
) -> dict[str, Any]:
    weights = {}
    for (name, shape), own in zip(sizes.items(), jax.random.split(key, len(sizes)), strict=True):
        weights[f"{name}_kernel"] = init_kernel(own, *shape, dtype)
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
