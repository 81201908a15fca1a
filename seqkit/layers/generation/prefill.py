"""Reads tokens into a state with a few small programs, whatever their number and the model's depth.

The tokens go in chunks of two fixed sizes, and each chunk goes through the model one block at a
time. Blocks that are alike share a compiled program, and no weight is stacked or copied.
"""

from collections.abc import Iterator

import jax
import numpy as np
from jax import Array

from seqkit._base import hardware
from seqkit._base.arrays import PyTree
from seqkit.layers.combinators import Sequential, reads_context
from seqkit.layers.generation.blocks import is_stack
from seqkit.layers.generation.programs import Programs
from seqkit.layers.language import CausalLM
from seqkit.layers.protocol import Layer
from seqkit.layers.stateless import Stateless
from seqkit.ragged import Ragged, assemble

# Slots in a chunk. Short prompts waste little of a small one, and a large one multiplies faster.
_CPU_CHUNKS, _ACCELERATOR_CHUNKS = (32, 256), (256, 2048)


def chunks(tokens: np.ndarray, ids: np.ndarray, in_use: Array, capacity: int) -> Iterator[Ragged]:
    """One row of ``tokens``, sorted by their ``ids``, as batches of fixed sizes. There is a first.

    A chunk may cost a pass over the KV caches, so the sizes grow with the batch and the capacity.
    """
    small, large = _CPU_CHUNKS if hardware.on_cpu() else _ACCELERATOR_CHUNKS
    batch = in_use.shape[0]
    small, large = max(small, 4 * batch), max(large, 32 * batch, batch * capacity // 16)
    while True:
        size = large if 2 * len(tokens) > large else small
        row = np.full((2, 1, size), -1, np.int32)
        row[:, 0, : len(tokens)] = tokens[:size], ids[:size]
        yield assemble(*jax.device_put(tuple(row)), in_use)
        tokens, ids = tokens[size:], ids[size:]
        if len(tokens) == 0:
            return


def read(
    programs: Programs,
    model: CausalLM,
    state: PyTree,
    batches: Iterator[Ragged],
    context: Ragged | None = None,
) -> PyTree:
    """The state after the batches of tokens. The given ``state`` is consumed."""

    def through(layer: Layer, state: PyTree, x: Ragged, last: bool) -> tuple[PyTree, Ragged]:
        if last and isinstance(layer, Stateless):  # Only the state is wanted.
            return state, x
        if is_stack(layer):
            states, count = list(state), len(layer.layers)
            for i, inner in enumerate(layer.layers):
                states[i], x = through(inner, states[i], x, last and i == count - 1)
            return tuple(states), x
        if context is not None and reads_context(layer):
            state, values = programs.run(_with_context, layer, state, x, context)
        else:
            state, values = programs.run(_block, layer, state, x)
        return state, assemble(values, x.segment_ids, x.segment_mask)

    for tokens in batches:
        x = assemble(programs.run(_embed, model, tokens), tokens.segment_ids, tokens.segment_mask)
        state, _ = through(model.body, state, x, last=True)
        context = None  # The state holds it now.
    return state


def _embed(model: CausalLM, tokens: Ragged) -> Array:
    return model._embedded("prompts", tokens).values


def _block(layer: Layer, donated: PyTree, x: Ragged) -> tuple[PyTree, PyTree]:
    return _with_context(layer, donated, x, None)


def _with_context(
    layer: Layer, state: PyTree, x: Ragged, context: Ragged | None
) -> tuple[PyTree, PyTree]:
    """A context changes the state's shapes, so this cannot update it in place."""
    # Sequential gives the outputs the layout of x, whatever the layer returns.
    (state,), y = Sequential([layer])(x, initial_state=(state,), context=context)
    return state, y.values
