"""The chunkwise form of linear attention: matrix products within chunks, and a loop between them.

Each sequence has chunks of its own, so no product mixes two sequences. Arrays are
``[chunks, heads, steps, features]``. Where value heads share a query and key head, an accelerator
does not repeat it: the heads are then ``[groups, heads in a group]``, and what a whole group shares
has size 1 along the second of those axes.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from seqkit._base import hardware
from seqkit._base.arrays import PyTree, at_most, take_with_repeats, wide
from seqkit.ragged import Ragged
from seqkit.ragged.blocks import Blocks, block_size
from seqkit.rnn.linear_attention import decay
from seqkit.rnn.linear_attention.call import Call, Result, Steps
from seqkit.rnn.linear_attention.lanes import schedule
from seqkit.rnn.linear_attention.products import causal_product, product
from seqkit.rnn.linear_attention.recurrence import DeltaRule, Updates, carry_state

_CHUNK = 64


def run(call: Call) -> Result:
    """Episodes share chunks, so a call with cuts must hold only finite numbers."""
    x, initial, reset_to, options = call
    # XLA's products are no quicker in half precision on a CPU.
    dtype = wide(options.dtype) if hardware.on_cpu() else options.dtype
    heads, key_heads = x.values.values.shape[2], x.values.keys.shape[2]
    # On a CPU, and for a decay by channel, repeating shared keys is quicker than grouping heads.
    repeat = key_heads == heads or hardware.on_cpu() or decay.is_by_channel(x.values.log_decay)
    groups = None if repeat else key_heads
    blocks, owners = schedule(Blocks.of(x, _chunk_size(x), reverse=options.reverse))
    q, k, v, log_decay, beta, cut = _in_chunks(blocks, x.values, dtype, groups)

    readers = [q] if beta is None else [q, k]
    within = decay.within_chunks(readers, k, log_decay, dtype)
    within = within if cut is None else decay.within_episodes(within, cut)

    gain = restart = None
    if reset_to is not None and cut is not None:
        # After a cut, what is left of reset_to is read and passed on, just as the state is.
        restart = _grouped(take_with_repeats(reset_to, blocks.owner), groups)
        share = decay.since_cut(log_decay, cut, wide(dtype))
        gain = share[..., -1:, :].mT * restart
        if beta is not None:
            v = v.astype(share.dtype) - product("ik,kv->iv", _scaled(k, share), restart, dtype)

    if beta is None:
        if groups:  # Decaying shared keys would repeat them.
            added = product("ik,iv->kv", within.keys, _scaled(v, within.to_end), dtype)
        else:
            added = product("ik,iv->kv", _scaled(within.keys, within.to_end), v, dtype)
        updates = Updates(within.total, added if gain is None else gain + added, None)
    else:
        delta = DeltaRule(
            targets=_scaled(v, beta).astype(dtype),
            read_keys=_scaled(_scaled(within.readers[1], within.from_start), beta).astype(dtype),
            coupling=beta * within.scores[1],
            keys=_scaled(within.keys, within.to_end).astype(wide(dtype)),
        )
        updates = Updates(within.total, gain, delta)
    if initial is None:
        initial = jnp.zeros((x.num_segments, heads, k.shape[-1], v.shape[-1]), wide(dtype))
    finals, before, written = carry_state(dtype, owners, _grouped(initial, groups), updates)

    if groups:
        y = _scaled(product("ik,kv->iv", within.readers[0], before, dtype), within.from_start)
    else:
        y = product("ik,kv->iv", _scaled(within.readers[0], within.from_start), before, dtype)
    if written is None:
        y += causal_product(within.scores[0], v, dtype)
    else:
        y += causal_product(within.scores[0], written, dtype, exact=True)
    if restart is not None:
        y += product("ik,kv->iv", _scaled(q, share), restart, dtype)

    return finals.reshape(initial.shape), blocks.scatter(
        y.reshape(y.shape[0], heads, *y.shape[-2:])
    )


def _chunk_size(x: Ragged) -> int:
    more_work = x.values.beta is not None or decay.is_by_channel(x.values.log_decay)
    if not hardware.on_cpu():
        # Longer chunks store fewer states, and make the loop shorter.
        return block_size(x, _CHUNK if more_work else 2 * _CHUNK)
    # A CPU does better with half the size if a chunk has more work, or many are only part full.
    many = not at_most(4 * _CHUNK * x.num_segments - x.segment_ids.size, 0)
    return block_size(x, _CHUNK // 2 if more_work or many else _CHUNK)


def _in_chunks(blocks: Blocks, steps: Steps, dtype: np.dtype, groups: int | None) -> Steps:
    """Queries, keys and values go back to the ``dtype`` that they came in, which loses nothing."""
    q, k, v = (a.astype(dtype) for a in steps[:3])
    if not groups and k.shape[2] != v.shape[2]:
        q, k = (jnp.repeat(a, v.shape[2] // k.shape[2], axis=2) for a in (q, k))
    chunked = _grouped(blocks.gather((q, k, v, steps.log_decay, steps.beta)), groups)
    cut = None if steps.cut is None else blocks.gather(steps.cut[..., None, None])
    return Steps._make([*chunked, _grouped(cut, 1 if groups else None)])


def _grouped(tree: PyTree, groups: int | None) -> PyTree:
    """Splits the heads, which are the second axis, into ``groups`` if there are any."""
    if not groups:
        return tree
    return jax.tree.map(
        lambda a: a.reshape(a.shape[0], groups, a.shape[1] // groups, *a.shape[2:]), tree
    )


def _scaled(a: Array, factor: Array | None) -> Array:
    return a if factor is None else a.astype(factor.dtype) * factor
