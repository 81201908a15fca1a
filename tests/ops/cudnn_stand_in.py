"""Plain JAX in place of cuDNN's two kernels, so that a CPU can test everything around them.

It replaces the primitives at the bottom of JAX's binding, so JAX's own conversion of lengths and
offsets still runs. As that conversion documents, a kernel gets the length of each sequence, padded
with zeros, and the offset of each in elements. It is no kinder than cuDNN may be: slots outside the
sequences come out as NaN, and within a sequence a NaN gets through a weight of zero.
"""

import types

import jax
import jax.numpy as jnp

from seqkit._base import hardware
from seqkit.ops.attention import cudnn, cudnn_api, cudnn_check


def install(monkeypatch, attend=None):
    """Lets "auto" take kernel="cudnn" on a CPU, in float32 too. Clear JAX's caches around it."""
    attend = attend or attend_packed

    def forward(q, k, v, bias, *more, is_training, **options):
        y = _outside_is_nan(attend(q, k, v, *more[:4], **options), more[0], more[2])
        statistics = jnp.zeros((more[0].size, q.shape[2], q.shape[1]), jnp.float32)
        return [y, statistics] if is_training else [y]

    def backward(q, k, v, bias, *more, **options):
        d = jax.vjp(lambda *qkv: attend(*qkv, *more[:4], **options), q, k, v)[1](more[-1])
        return [_outside_is_nan(a, more[i], more[i + 2]) for a, i in zip(d, (0, 1, 1), strict=True)]

    for name, kernel in (("fwd", forward), ("bwd", backward)):
        primitive = types.SimpleNamespace(bind=kernel)
        monkeypatch.setattr(cudnn_api._module(), f"_dot_product_attention_{name}_p", primitive)
    monkeypatch.setattr(hardware, "on_cpu", lambda: False)
    monkeypatch.setattr(cudnn, "_PLATFORM", "cpu")
    monkeypatch.setattr(cudnn, "_DTYPES", (*cudnn._DTYPES, "float32"))
    # The check has tests of its own, which put it back.
    monkeypatch.setattr(cudnn_check, "failure", lambda *_: None)


def _steps(x, lengths, offsets):
    """``[sequences, slots]``: each slot's step in each sequence, and whether it lies in it."""
    slots = jnp.arange(x.shape[1], dtype=jnp.int32)[None]
    step = slots - offsets[0, :-1, None] // (x.shape[2] * x.shape[3])
    return step, (step >= 0) & (step < lengths[0, :, None])


def _outside_is_nan(x, lengths, offsets):
    return jnp.where(_steps(x, lengths, offsets)[1].any(0)[None, :, None, None], x, jnp.nan)


def attend_packed(q, k, v, q_seqlen, kv_seqlen, q_offsets, kv_offsets, **options):
    assert (q.shape[0], q_seqlen.shape[1] >= 2, q.shape[3] % 8) == (1, True, 0)
    assert options["layout"] == cudnn_api._module().AttentionLayout.BTNH.value

    def one_sequence(query_step, is_query, key_step, is_key):
        def only(x, inside):
            x = jnp.where(inside[:, None, None], x[0], 0).astype(jnp.float32)
            return jnp.repeat(x, q.shape[2] // x.shape[1], axis=1)

        behind = query_step[:, None] - key_step[None]
        visible = is_key[None] & (behind < (options["sliding_window_length"] or 2**30))
        visible &= (behind >= 0) | (options["mask_type"].name == "NO_MASK")
        visible |= ~is_query[:, None]
        scores = jnp.einsum("qhd,khd->hqk", only(q, is_query), only(k, is_key)) * options["scale"]
        weights = jax.nn.softmax(jnp.where(visible[None], scores, -jnp.inf))
        return only(jnp.einsum("hqk,khd->qhd", weights, only(v, is_key))[None], is_query)

    steps = *_steps(q, q_seqlen, q_offsets), *_steps(k, kv_seqlen, kv_offsets)
    return jax.vmap(one_sequence)(*steps).sum(0)[None].astype(q.dtype)
