"""``selective_scan`` for a GPU or a TPU, where a loop over all steps launches too many kernels.

Each sequence is cut into chunks of its own, and each pass has three stages:

1. All chunks run at once, each as if its neighbour passed it nothing.
2. A parallel scan over the chunks finds what each neighbour does pass.
3. All chunks run again, from the right states.

The backward pass does the same with the states' gradients, in reverse. Inputs are
``[steps, chunks, features]`` here, and states are ``[chunks, state_size, channels]``.
"""

import functools
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import mlir

from seqkit._base import hardware
from seqkit._base.arrays import PyTree, flatten_slots, is_symbolic, select, take, varying_as
from seqkit._base.permuting import permute
from seqkit.kernels import wrapper
from seqkit.kernels.choice import Refusal
from seqkit.ragged import assemble, layout
from seqkit.ragged.blocks import Blocks, block_size
from seqkit.rnn.selective_scan import xla
from seqkit.rnn.selective_scan.call import Call, Result, Selection

_CHUNK = 32
_UNROLL = 4
"""The steps in one iteration of a loop. The backward pass stores a state for each iteration."""


def declines(call: Call) -> Refusal | None:
    if hardware.on_cpu():
        return Refusal("does more arithmetic than the sequential scan, so it is not used on a CPU")
    sizes = *call.x.segment_ids.shape, call.x.num_segments, *call.rates.shape
    if is_symbolic(*sizes) or 0 in sizes:
        return Refusal("needs fixed shapes that are not empty")
    return None


def run(call: Call) -> Result:
    return wrapper.run(_DEFINITION, _PASSES, "auto", call)


class _Chunks(NamedTuple):
    """A call in chunks.

    Attributes:
        steps: The inputs. They are zero past a sequence's end, which leaves its state as it is.
        cut: ``[steps, chunks]``, where the state becomes zero before the step, or None.
        slots: ``[steps, chunks]``, where each step lies along the flattened rows, or -1.
        places: The inverse, ``[rows, time]``.
        owner: ``[chunks]``, the id of each chunk's sequence, or -1.
        first: ``[num_segments]``, each sequence's first chunk, or -1 if it is empty.
        last: ``[num_segments]``, each sequence's last chunk, or -1 if it is empty.
        kept: ``[num_segments]``, false where a last step is ``done``, so the final state is zero.
    """

    steps: Selection
    cut: Array | None
    slots: Array
    places: Array
    owner: Array
    first: Array
    last: Array
    kept: Array


def _in_chunks(call: Call) -> _Chunks:
    x, _, _, cut, done = call
    blocks = Blocks.of(x, block_size(x, _CHUNK))
    chunk, step = jnp.divmod(blocks.places, blocks.size)
    slots, places = blocks.slots.T, jnp.where(chunk < 0, -1, step * len(blocks.owner) + chunk)
    filled = blocks.lengths > 0
    first = jnp.where(filled, blocks.first, -1)
    last = jnp.where(filled, first + (blocks.lengths - 1) // blocks.size, -1)
    kept = jnp.ones_like(filled)
    if done is not None:
        after_done = jnp.roll(done, 1, axis=1) & ~layout.starts(x.segment_ids)
        cut = after_done if cut is None else cut | after_done
        kept = ~take(done.ravel(), layout.bounds(x.segment_ids, x.num_segments)[1])
    steps = Selection._make(permute(a, slots, places) for a in x.values)
    cut = None if cut is None else take(cut.ravel(), slots)
    return _Chunks(steps, cut, slots, places, blocks.owner, first, last, kept)


def _forward(keep: bool, call: Call) -> tuple[Result, Array | None]:
    chunks, rates = _in_chunks(call), call.rates
    within = functools.partial(_within_chunks, chunks.cut, rates, chunks.steps)
    is_first, given = _at_boundaries(chunks.owner, chunks.first, call.initial, rates)
    entering = _between_chunks(chunks, rates, within(given)[0], is_first, given, reverse=False)
    leaving, y = within(entering)
    finals = select(chunks.kept, take(leaving, chunks.last))
    finals = select(chunks.last >= 0, finals, call.initial)
    return (finals, permute(y, chunks.places, chunks.slots)), entering if keep else None


def _backward(wanted: Call, call: Call, result: Result, entering: Array, d: Result) -> Call:
    chunks, rates = _in_chunks(call), call.rates
    within = functools.partial(_within_chunks, chunks.cut)
    d_finals = None if d[0] is None else select(chunks.kept, d[0])
    d_y = permute(jnp.zeros_like(result[1]) if d[1] is None else d[1], chunks.slots, chunks.places)
    is_last, given = _at_boundaries(chunks.owner, chunks.last, d_finals, rates)
    (local,) = jax.vjp(functools.partial(within, rates, chunks.steps), entering)[1]((given, d_y))
    d_leaving = _between_chunks(chunks, rates, local, is_last, given, reverse=True)
    d_rates, d_steps, d_entering = jax.vjp(within, rates, chunks.steps, entering)[1](
        (d_leaving, d_y)
    )

    d_steps = Selection._make(permute(a, chunks.places, chunks.slots) for a in d_steps)
    d_initial = select(chunks.first >= 0, take(d_entering, chunks.first), d_finals)
    x = assemble(d_steps, call.x.segment_ids, call.x.segment_mask)
    return call._replace(x=x, rates=d_rates, initial=None if call.initial is None else d_initial)


def _at_boundaries(
    owner: Array, chunk: Array, states: Array | None, rates: Array
) -> tuple[Array, Array]:
    """Flags each sequence's ``chunk`` and the idle chunks, and puts the sequences' states there."""
    boundary = (take(chunk, owner) == jnp.arange(len(owner), dtype=jnp.int32)) | (owner < 0)
    if states is None:
        return boundary, varying_as(jnp.zeros((len(owner), *rates.shape), rates.dtype), rates)
    return boundary, take(states, jnp.where(boundary, owner, -1))


def _within_chunks(cut: Array | None, rates: Array, steps: Selection, state: Array) -> Result:
    """Runs every chunk from its state. Returns the states that leave them, and the outputs."""
    step = jax.vmap(functools.partial(xla.selective_scan_step, rates))
    unroll = min(_UNROLL, len(steps.keys))

    def iteration(state: Array, inputs: PyTree) -> Result:
        outputs = []
        for i in range(unroll):
            cut, now = jax.tree.map(operator.itemgetter(i), inputs)
            state, y = step(state if cut is None else select(~cut, state), now)
            outputs.append(y)
        return state, jnp.stack(outputs)

    inputs = jax.tree.map(lambda a: a.reshape(-1, unroll, *a.shape[1:]), (cut, steps))
    state, y = lax.scan(jax.checkpoint(iteration, prevent_cse=False), state, inputs)
    return state, flatten_slots(y)


def _between_chunks(
    chunks: _Chunks, rates: Array, local: Array, boundary: Array, given: Array, *, reverse: bool
) -> Array:
    """What each chunk gets from its neighbour, or ``given`` at a sequence's ``boundary``.

    ``local`` is what each chunk passes on if it gets nothing from its neighbour.
    """

    def join(earlier: tuple[Array, ...], later: tuple[Array, ...]) -> tuple[Array, ...]:
        is_open, duration, state = later
        passed = select(is_open, jnp.exp(-rates[None] * duration[:, None]) * earlier[2])
        return earlier[0] & is_open, earlier[1] + duration, passed + state

    is_open = ~boundary if chunks.cut is None else ~boundary & ~chunks.cut.any(axis=0)
    each = is_open, chunks.steps.durations.sum(axis=0), local
    passed = lax.associative_scan(join, each, reverse=reverse)[2]
    return select(boundary, given, jnp.roll(passed, -1 if reverse else 1, axis=0))


def _cannot_lower(context: mlir.LoweringRuleContext) -> Refusal | None:
    """Chunks are gathered from all rows, so a batch that ``jit`` shards is left to the scan."""
    if getattr(context.module_context.axis_context, "num_devices", 1) > 1:
        return Refusal("cannot be sharded across devices by jit", "Call it inside jax.shard_map")
    return None


_DEFINITION = wrapper.Definition("xla", xla.run, weights=("rates",))
_PASSES = wrapper.Passes(_forward, _backward, _cannot_lower)
