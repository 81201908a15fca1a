"""The kernel's two passes, whose arrays are in the order of native/program/sweep.h."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from seqkit._base.arrays import varying_as
from seqkit.kernels import native
from seqkit.kernels.library import Direction, Library
from seqkit.kernels.native import Type
from seqkit.ragged import assemble
from seqkit.rnn.backends.call import Call, Result
from seqkit.rnn.backends.native.program import assembly, graph
from seqkit.rnn.backends.native.program.assembly import Program
from seqkit.rnn.backends.native.program.builder import Space, padded
from seqkit.rnn.backends.native.program.translate import Gradient, Translation

LIBRARY = Library("program", interface=1)


def forward(keep: bool, call: Call) -> tuple[Result, Array | None]:
    step: Translation = call.cell.translation
    program, slots = assembly.forward(step, keep), call.x.segment_ids.shape
    # The rows past the last real token are never written. As integers they cannot be NaNs.
    record = Type((call.x.segment_ids.size, program.widths[Space.RECORD]), np.uint32)
    outputs = [Type((*slots, *each.shape), np.float32) for each in step.y]
    kept, y, finals, _ = _run(
        "forward", program, call, call.initial, call.x.values, record, outputs
    )
    return (finals, [y[i] for i in range(len(outputs))]), kept if keep else None


def backward(wanted: Call, call: Call, result: Result, record: Array, d: Result) -> Call:
    step: Translation = call.cell.translation
    gradients = list(itertools.compress(step.d_weights, wanted.cell.weights))
    ends = [total for gradient in gradients for total in gradient.terms.values()]
    ends += itertools.compress(step.backward.outputs, wanted.x.values)
    absent = [buffer for buffer, given in zip(step.d_y, d[1], strict=True) if given is None]
    program = assembly.backward(step, ends, absent)

    pairs = zip(d[0], result[0], strict=True)
    d_finals = [jnp.zeros_like(final) if given is None else given for given, final in pairs]
    inputs, outputs = [*call.x.values, *d[1]], [Type(a.shape, a.dtype) for a in call.x.values]
    _, d_x, d_initial, totals = _run("backward", program, call, d_finals, inputs, record, outputs)

    def finished(gradient: Gradient) -> Array:
        terms = {
            node: totals[program.offsets[total] :][: total.size]
            .reshape(node.type.shape)
            .astype(node.type.dtype)
            for node, total in gradient.terms.items()
        }
        return varying_as(jnp.asarray(graph.evaluate([gradient.node], terms)[0]), totals)

    d_weights = [finished(each) if each in gradients else None for each in step.d_weights]
    d_values = [d_x.get(i) for i in range(len(outputs))]
    return call._replace(
        cell=dataclasses.replace(call.cell, weights=d_weights),
        x=assemble(d_values, call.x.segment_ids, call.x.segment_mask),
        initial=d_initial,
    )


def _run(
    direction: Direction,
    program: Program,
    call: Call,
    states: Sequence[Array],
    inputs: Sequence[Array],
    record: Array | Type,
    outputs: Sequence[Type],
) -> tuple[Array, dict[int, Array], list[Array], Array]:
    """Returns the record, the outputs that were written, the states and the totals."""
    ids, count = call.x.segment_ids, call.x.num_segments
    read, written = [inputs[i] for i in program.inputs], [outputs[i] for i in program.outputs]
    shapes = [each.shape for each in read] + [each.shape for each in written]
    widths = np.array([math.prod(shape[2:]) for shape in shapes], np.int32)
    sizes = [math.prod(leaf.shape[1:]) for leaf in states]
    joined = jnp.concatenate([a.reshape(count, n) for a, n in zip(states, sizes, strict=True)], 1)

    arguments = [ids, call.reset, call.done, jnp.asarray(program.text), jnp.asarray(widths)]
    arguments += [_shared(program, call), joined, *read]
    results = [*written, Type(joined.shape, np.float32)]
    results.append(Type((program.widths[Space.TOTALS],), np.float32))
    if isinstance(record, Type):
        results.insert(0, record)
    else:
        arguments.append(record)
    # The fields of Shape in native/program/program.h.
    shape = *ids.shape, count, call.options.reverse, native.cores(), len(program.text)
    shape += len(read), len(written), sum(sizes), *program.widths
    *made, joined, totals = native.run_pass(LIBRARY, direction, shape, arguments, results)
    kept = made.pop(0) if isinstance(record, Type) else record
    parts = zip(jnp.split(joined, np.cumsum(sizes)[:-1], axis=1), states, strict=True)
    left = [part.reshape(like.shape) for part, like in parts]
    return kept, dict(zip(program.outputs, made, strict=True)), left, totals


def _shared(program: Program, call: Call) -> Array:
    weights = dict(zip(call.cell.translation.weights, call.cell.weights, strict=True))
    constants, parts = [np.zeros(0, np.float32)], []
    for buffer in program.shared:
        after = 0, padded(buffer.size) - buffer.size
        if callable(buffer.value):
            parts.append(jnp.pad(buffer.value(weights), after))
        else:
            constants.append(np.pad(np.asarray(buffer.value), after))
    return jnp.concatenate([np.concatenate(constants), *parts])
