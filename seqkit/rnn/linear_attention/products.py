"""The matrix products of the chunkwise form: their precision, and how they contain a NaN.

Arrays are ``[..., rows, columns]``, and leading axes of size 1 broadcast.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from seqkit._base.arrays import is_half, wide

_Pair = tuple[Array, Array]


def product(spec: str, a: Array, b: Array, dtype: np.dtype, *, exact: bool = False) -> Array:
    """An einsum over the last two axes, accumulated and returned in float32 or wider.

    The factors are rounded to ``dtype``, unless ``exact``. Derivatives are always products in
    ``dtype``: by default a float32 result has a float32 cotangent, and so a slower backward pass.
    """
    if not is_half(dtype):
        return product_in(spec, a, b, dtype, exact=exact)
    if not exact:
        a, b = a.astype(dtype), b.astype(dtype)
    return _mixed_product(spec, a, b, dtype, exact)


def product_in(spec: str, a: Array, b: Array, dtype: np.dtype, *, exact: bool = False) -> Array:
    """The einsum with factors and result in ``dtype``. ``exact`` rules out a GPU's TF32."""
    precision = "highest" if exact and not is_half(dtype) else None
    return jnp.einsum(_batched(spec), a.astype(dtype), b.astype(dtype), precision=precision)


def _batched(spec: str) -> str:
    return "..." + spec.replace(",", ",...").replace("->", "->...")


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 3, 4))
def _mixed_product(spec: str, a: Array, b: Array, dtype: np.dtype, exact: bool) -> Array:
    if exact:
        return product_in(spec, a, b, wide(dtype), exact=True)
    return jnp.einsum(_batched(spec), a, b, preferred_element_type=wide(dtype))


@_mixed_product.defjvp
def _mixed_product_jvp(
    spec: str, dtype: np.dtype, exact: bool, primals: _Pair, tangents: _Pair
) -> _Pair:
    (a, b), (d_a, d_b) = primals, tangents
    result = _mixed_product(spec, a, b, dtype, exact)
    tangent = product_in(spec, d_a, b, dtype) + product_in(spec, a, d_b, dtype)
    return result, tangent.astype(result.dtype)


def causal_product(lower: Array, rows: Array, dtype: np.dtype, *, exact: bool = False) -> Array:
    """``lower @ rows`` for a lower triangular matrix, whose zeros also stop a NaN or an infinity.

    A column of the result is NaN from the first row in which that column of ``rows`` is not finite.
    """
    finite, step = jnp.isfinite(rows), lax.broadcasted_iota(jnp.int32, rows.shape, rows.ndim - 2)
    first = jnp.where(finite, rows.shape[-2], step).min(axis=-2, keepdims=True)
    result = product("ij,jv->iv", lower, jnp.where(finite, rows, 0), dtype, exact=exact)
    return result + jnp.where(step < first, 0, jnp.nan).astype(result.dtype)


def apply_inverse(inverse: Array, rows: Array) -> Array:
    """``inverse @ rows``, unrounded. An entry of ``rows`` that is not finite is NaN in the result.

    It reaches no other row, which saves the reduction in ``causal_product``. The outputs'
    ``causal_product`` then spreads it to the later steps.
    """
    finite = jnp.isfinite(rows)
    result = _small_product(inverse, jnp.where(finite, rows, 0))
    return result + jnp.where(finite, 0, jnp.nan).astype(result.dtype)


@jax.custom_jvp
def unit_lower_inverse(lower: Array) -> Array:
    """The inverse of the identity plus the part of ``lower`` below the diagonal, block by block.

    On a CPU, LAPACK's triangular solves are slower, and two of them at once can hang XLA's threads.
    """
    half = lower.shape[-1] // 2
    if not half:
        return jnp.ones_like(lower)
    diagonal_blocks = jnp.stack([lower[..., :half, :half], lower[..., half:, half:]])
    flat = diagonal_blocks.reshape(2 * math.prod(lower.shape[:-2]), half, half)
    first, second = unit_lower_inverse.fun(flat).reshape(diagonal_blocks.shape)
    across = -apply_inverse(second, _small_product(lower[..., half:, :half], first))
    return jnp.block([[first, jnp.zeros_like(first)], [across, second]])


@unit_lower_inverse.defjvp
def _inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> _Pair:
    inverse = unit_lower_inverse(*primals)
    return inverse, -inverse @ jnp.tril(tangents[0], -1) @ inverse


def _small_product(a: Array, b: Array) -> Array:
    if a.shape[-1] <= 4:  # Too small to be worth a call to a matmul kernel.
        terms = (a[..., j, None] * b[..., j, None, :] for j in range(a.shape[-1]))
        return functools.reduce(jnp.add, terms)
    return jnp.matmul(a, b, precision="highest")
