"""Applies the decay within each chunk, without overflow or cancellation, however strong it is.

Arrays are ``[..., steps, features]``.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from seqkit._base import hardware
from seqkit._base.arrays import wide, widen
from seqkit.rnn.linear_attention.products import product, product_in

FLOOR = -1000.0
"""A log-decay whose ``exp`` is zero even in float64."""
_GRID = 64
"""Sums of up to 256 multiples of ``1 / _GRID``, none beyond ``FLOOR``, are exact in float32."""


class Decayed(NamedTuple):
    """A chunk's decay. A reader is whatever reads the state: queries, and the delta rule's keys.

    Attributes:
        scores: For each reader, ``[steps, steps]``: what step ``i`` sees of key ``j <= i``.
        readers: Times ``from_start``, they read the state that enters the chunk.
        keys: Times ``to_end``, they write the state that leaves the chunk.
        total: ``[1 or features, 1]``, the decay over the whole chunk.
        from_start: ``[steps, 1]``, or None if ``readers`` need no further decay.
        to_end: ``[steps, 1]``, or None if ``keys`` need no further decay.
    """

    scores: list[Array]
    readers: list[Array]
    keys: Array
    total: Array
    from_start: Array | None = None
    to_end: Array | None = None


def is_by_channel(log_decay: Array | None) -> bool:
    return log_decay is not None and log_decay.shape[-1] > 1


def within_chunks(
    readers: list[Array], keys: Array, log_decay: Array | None, dtype: np.dtype
) -> Decayed:
    if log_decay is None:
        scores = [jnp.tril(product("ik,jk->ij", reader, keys, dtype)) for reader in readers]
        return Decayed(scores, readers, keys, jnp.ones_like(keys[..., :1, :1], wide(dtype)))
    return (_by_channel if is_by_channel(log_decay) else _by_head)(readers, keys, log_decay, dtype)


def _by_head(readers: list[Array], keys: Array, log_decay: Array, dtype: np.dtype) -> Decayed:
    """For one decay a step, ``[..., steps, 1]``."""
    log_decay = jnp.maximum(log_decay, FLOOR)
    from_start = jnp.exp(jnp.cumsum(log_decay, axis=-2))
    # A NaN reaches the later steps through from_start, and must not reach the earlier ones.
    finite = jnp.minimum(jnp.nan_to_num(log_decay[..., 0]), -FLOOR)
    to_end = jnp.exp(_sums(finite, jnp.tri(finite.shape[-1], k=-1, dtype=bool)))[..., None]
    scores = [product("ik,jk->ij", reader, keys, dtype) for reader in readers]

    def decayed(scores: list[Array], log_decay: Array) -> list[Array]:
        between = jnp.exp(_segment_sums(log_decay, dtype))
        scores = [jnp.tril(each * between) for each in scores]
        return scores if delta_rule else [scores[0].astype(dtype)]

    # The delta rule needs its scores unrounded. Without it, the decays between steps are the
    # largest array, and on an accelerator recomputing them is cheaper than storing them.
    delta_rule = len(readers) > 1
    scores = (decayed if delta_rule or hardware.on_cpu() else jax.checkpoint(decayed))(
        scores, finite
    )
    return Decayed(scores, readers, keys, from_start[..., -1:, :], from_start, to_end)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _segment_sums(log_decay: Array, dtype: np.dtype) -> Array:
    """``[..., i, j]``: the sum of ``log_decay[j + 1 : i + 1]``, and zero unless ``j < i``.

    A plain difference of running sums would round weak decays away after a strong one. So each
    decay is split into a coarse part, whose sums are exact, and a small remainder.
    """
    coarse = jnp.round(log_decay * _GRID) / _GRID
    causal = jnp.tri(log_decay.shape[-1], dtype=bool)
    running = _sums(jnp.stack([coarse, log_decay - coarse]), causal.T)
    high, low = (each[..., :, None] - each[..., None, :] for each in running)
    return jnp.tril(high + low, -1)


@_segment_sums.defjvp
def _segment_sums_jvp(
    dtype: np.dtype, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    """Sums each segment by itself: a difference's gradient would be large terms that cancel."""
    sums = _segment_sums(*primals, dtype)
    up_to = jnp.tril(jnp.broadcast_to(tangents[0][..., None, :], sums.shape))
    after = jnp.tri(sums.shape[-1], k=-1, dtype=bool)
    return sums, product_in("it,tj->ij", up_to, after, dtype, exact=True).astype(sums.dtype)


def _sums(terms: Array, included: Array) -> Array:
    """``[..., j]``: the sum of ``terms[..., t]`` over the ``t`` with ``included[t, j]``."""
    return jnp.einsum("...t,tj->...j", terms, included.astype(terms.dtype), precision="highest")


def _by_channel(readers: list[Array], keys: Array, log_decay: Array, dtype: np.dtype) -> Decayed:
    """For a decay of each feature, by merging neighbouring blocks of 1, 2, 4, ... steps.

    A block's readers are decayed from its start, and its keys to its end. The later block's readers
    and the earlier block's keys then meet at their boundary, in a plain product, with no division.
    """
    *batch, steps, features = keys.shape
    keys, readers = widen((keys, readers))

    def paired(a: Array, size: int) -> Array:
        # One leading axis: in JAX 0.10, a CPU's reductions can crash on arrays with eight axes.
        return a.reshape(-1, 2, size, a.shape[-1])

    scores = [(reader * keys).sum(axis=-1, keepdims=True) for reader in readers]
    readers = [reader * jnp.exp(log_decay) for reader in readers]
    for size in (2**level for level in range(steps.bit_length() - 1)):
        sums = paired(log_decay, 1)
        earlier, later = jnp.split(jnp.exp(sums), 2, axis=-3)
        one, keys = jnp.ones_like(earlier), paired(keys, size)
        for i, reader in enumerate(readers):
            reader, diagonal = paired(reader, size), paired(scores[i], size)
            across = product("ik,jk->ij", reader[..., 1, :, :], keys[..., 0, :, :], dtype)
            top = jnp.concatenate([diagonal[..., 0, :, :], jnp.zeros_like(across)], axis=-1)
            bottom = jnp.concatenate([across, diagonal[..., 1, :, :]], axis=-1)
            scores[i] = jnp.concatenate([top, bottom], axis=-2).reshape(*batch, steps, 2 * size)
            readers[i] = (reader * jnp.concatenate([one, earlier], -3)).reshape(*batch, steps, -1)
        keys = (keys * jnp.concatenate([later, one], -3)).reshape(*batch, steps, features)
        log_decay = sums.sum(axis=(-3, -2))
    return Decayed(scores, readers, keys, jnp.exp(log_decay).reshape(*batch, features, 1))


def within_episodes(within: Decayed, cut: Array) -> Decayed:
    """Lets nothing pass a cut, which is ``[..., steps, 1]``."""
    episode = jnp.cumsum(cut, axis=-2, dtype=jnp.int32)
    last = episode[..., -1:, :]
    return within._replace(
        scores=[jnp.where(episode == episode.mT, each, 0) for each in within.scores],
        readers=[jnp.where(episode == 0, each, 0) for each in within.readers],
        keys=jnp.where(episode == last, within.keys, 0),
        total=jnp.where(last == 0, within.total, 0),
    )


def since_cut(log_decay: Array | None, cut: Array, dtype: np.dtype) -> Array:
    """The decay from each step's latest cut in its chunk up to it, or 0 if there is no such cut."""
    episode = jnp.cumsum(cut, axis=-2, dtype=jnp.int32)
    if log_decay is None:
        return (episode > 0).astype(dtype)
    within = jnp.tril(episode == episode.mT).astype(dtype)
    return jnp.where(episode > 0, jnp.exp(jnp.matmul(within, log_decay, precision="highest")), 0)
