"""Keeps memory linear in the slots of packed prompts whose lengths ``jit`` cannot see.

Any of them could fill a row, and KV caches for that would hold ``num_segments * time`` steps. But
few can be much longer than the mean. So a first pass serves all the others with small KV caches.
The outliers, if there are any, follow a few at a time with KV caches as long as a row.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from seqkit._base.arrays import grid, is_concrete, is_symbolic, put, take
from seqkit._base.loops import until
from seqkit.decoding import sampling
from seqkit.decoding.decoders import Decoded
from seqkit.layers.generation.request import Choice, Request
from seqkit.ragged import Ragged, assemble, mark_broken

# Each pass has KV caches for this many times the slots of the prompts.
_SLACK = 4


def may_exist(request: Request) -> bool:
    """Whether two passes, which compile the model twice, would at least halve the KV caches."""
    prompts = request.prompts
    if request.max_prompt_length is not None or request.state is not None or request.with_state:
        return False
    rows, time = prompts.segment_ids.shape
    if is_concrete(prompts.segment_ids) or is_symbolic(rows, time, prompts.num_segments):
        return False
    return prompts.num_segments > 2 * _SLACK * rows > 0 and time > 2 * _SLACK


def apart(generate: Callable[[Request], Decoded], request: Request) -> Decoded:
    """``generate(request)``, with the same results."""
    prompts = mark_broken(request.prompts, request.prompts)
    count, (rows, time) = prompts.num_segments, prompts.segment_ids.shape
    bound, group = -(-_SLACK * rows * time // count), _SLACK * rows
    wanted = 1 if request.beams is None else request.beams.wanted
    request = request._replace(prompts=prompts, choice=_for_each(request.choice, prompts))
    if request.context is not None:
        request = request._replace(context=mark_broken(request.context, request.context))
    is_long = prompts.lengths > bound
    (outliers,) = jnp.nonzero(is_long, size=count, fill_value=-1)

    def run(ids: Array, longest: int) -> tuple[Array, ...]:
        found = generate(_only(request, ids)._replace(max_prompt_length=longest))
        x = found.tokens
        results = x.values, x.mask, x.segment_mask, found.scores, found.finished
        return tuple(a.reshape(ids.shape[0], wanted, *a.shape[1:]) for a in results)

    def next_group(i: Array) -> Array:
        return lax.dynamic_slice_in_dim(outliers.astype(jnp.int32), i * group, group)

    results = until(
        lambda results, i: next_group(i)[0] < 0,
        lambda results, i: put(results, next_group(i), run(next_group(i), time)),
        run(jnp.where(is_long, -1, jnp.arange(count, dtype=jnp.int32)), bound),
        -(-count // (_SLACK * group)),
    )
    values, mask, in_use, *rest = (a.reshape(count * wanted, *a.shape[2:]) for a in results)
    return Decoded(assemble(values, jnp.where(mask, grid(*mask.shape)[0], -1), in_use), *rest)


def _for_each(choice: Choice | None, prompts: Ragged) -> Choice | None:
    """The options as arrays ``[num_segments]``, so that a prompt takes its own along."""
    if choice is None:
        return None
    key, temperature, top_p = sampling.checked(*choice, prompts.num_segments, 1)[0]
    key = key if key.ndim else sampling.key_for_each(key, prompts.lengths)
    return Choice(key, temperature, choice.top_k, top_p)


def _only(request: Request, ids: Array) -> Request:
    """The request for those prompts, numbered from 0. An id of -1 is unused."""
    count = request.prompts.num_segments
    numbers = put(jnp.zeros(count, jnp.int32), ids, 1 + jnp.arange(len(ids), dtype=jnp.int32))

    def chosen(x: Ragged) -> Ragged:
        return assemble(x.values, take(numbers, x.segment_ids) - 1, take(x.segment_mask, ids))

    if (choice := request.choice) is not None:
        options = choice.key, choice.temperature, choice.top_p
        key, temperature, top_p = take(options, jnp.maximum(ids, 0))
        choice = Choice(key, temperature, choice.top_k, top_p)
    context = None if request.context is None else chosen(request.context)
    return request._replace(prompts=chosen(request.prompts), context=context, choice=choice)
