"""Calls the kernel, with its arrays in the order of native/program/sweep.h."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from seqkit._base.arrays import varying_as
from seqkit.kernels import native
from seqkit.kernels.library import Direction, Library
from seqkit.kernels.native import Type
from seqkit.ragged import assemble
from seqkit.rnn.backends import graph
from seqkit.rnn.backends.call import Call, Result
from seqkit.rnn.backends.graph import Node
from seqkit.rnn.backends.native.program import assembler
from seqkit.rnn.backends.native.program.assembler import Program
from seqkit.rnn.backends.native.program.autodiff import LoweredStep, WeightGradient
from seqkit.rnn.backends.native.program.ir import Buffer, Space, padded

LIBRARY = Library("program", interface=1)


def forward(save_residuals: bool, call: Call) -> tuple[Result, Array | None]:
    step: LoweredStep = call.cell.lowered
    program, slots = assembler.forward(step, save_residuals), call.x.segment_ids.shape
    # The rows past the last real token are never written. As integers they cannot be NaNs.
    residuals = Type((call.x.segment_ids.size, program.widths[Space.RESIDUALS]), np.uint32)
    outputs = [Type((*slots, *each.shape), np.float32) for each in step.y]
    saved, y, finals, _ = _run(
        "forward",
        program,
        call,
        [*call.initial, *_context(call)],
        call.x.values,
        residuals,
        outputs,
    )
    finals = finals[: len(call.initial)]
    return (finals, [y[i] for i in range(len(outputs))]), saved if save_residuals else None


def active(wanted: Call, call: Call, d: Result) -> Call:
    """Narrows ``wanted`` to the arrays that a used result depends on."""
    activity = call.cell.lowered.activity(_used(d))
    groups = wanted.cell.weights, wanted.initial, wanted.x.values, _context(wanted)
    pairs = zip(groups, activity, strict=True)
    return _with_arrays(wanted, *(list(map(operator.and_, *pair)) for pair in pairs))


def backward(wanted: Call, call: Call, result: Result, residuals: Array, d: Result) -> Call:
    step: LoweredStep = call.cell.lowered
    d_state, d_inputs, d_weights = step.backward(_used(d))
    gradients = list(itertools.compress(d_weights, wanted.cell.weights))
    buffers = [buffer for gradient in gradients for buffer in gradient.sums]
    buffers += itertools.compress(d_inputs, wanted.x.values)
    program = assembler.backward(step, d_state, buffers)

    pairs = zip(d[0], result[0], strict=True)
    d_finals = [jnp.zeros_like(final) if given is None else given for given, final in pairs]
    inputs, outputs = [*call.x.values, *d[1]], [Type(a.shape, a.dtype) for a in call.x.values]
    context = _context(call)
    carried = [*d_finals, *context, *map(jnp.zeros_like, context)]
    _, d_x, carried, totals = _run("backward", program, call, carried, inputs, residuals, outputs)
    d_initial, d_context = carried[: len(d_finals)], carried[len(d_finals) + len(context) :]

    def term(node: Node, buffer: Buffer | None) -> Array:
        size = node.type.size
        flat = totals[program.offsets[buffer] :][:size] if buffer else jnp.zeros(size, np.float32)
        return varying_as(flat.reshape(node.type.shape).astype(node.type.dtype), totals)

    def combined(gradient: WeightGradient) -> Array:
        terms = {node: term(node, buffer) for node, buffer in gradient.terms.items()}
        return varying_as(jnp.asarray(graph.evaluate([gradient.node], terms)[0]), totals)

    weights = [combined(each) if each in gradients else None for each in d_weights]
    d_values = [d_x.get(i) for i in range(len(outputs))]
    return _with_arrays(call, weights, d_initial, d_values, d_context)


def _context(call: Call) -> list[Array]:
    return call.context or []


def _used(d: Result) -> list[bool]:
    return [cotangent is not None for cotangent in (*d[0], *d[1])]


def _with_arrays(
    call: Call, weights: object, initial: object, values: object, context: object
) -> Call:
    return call._replace(
        cell=dataclasses.replace(call.cell, weights=weights),
        x=assemble(values, call.x.segment_ids, call.x.segment_mask),
        initial=initial,
        context=context or None,
    )


def _run(
    direction: Direction,
    program: Program,
    call: Call,
    states: Sequence[Array],
    inputs: Sequence[Array],
    residuals: Array | Type,
    outputs: Sequence[Type],
) -> tuple[Array, dict[int, Array], list[Array], Array]:
    """Returns the residuals, the outputs that were written, the states and the totals."""
    ids, count = call.x.segment_ids, call.x.num_segments
    read, written = [inputs[i] for i in program.inputs], [outputs[i] for i in program.outputs]
    shapes = [each.shape for each in read] + [each.shape for each in written]
    widths = np.array([math.prod(shape[2:]) for shape in shapes], np.int32)
    sizes = [math.prod(leaf.shape[1:]) for leaf in states]
    joined = jnp.concatenate([a.reshape(count, n) for a, n in zip(states, sizes, strict=True)], 1)

    arguments = [ids, call.reset, call.done, jnp.asarray(program.code), jnp.asarray(widths)]
    arguments += [_shared(program, call), joined, *read]
    results = [*written, Type(joined.shape, np.float32)]
    results.append(Type((program.widths[Space.TOTALS],), np.float32))
    if isinstance(residuals, Type):
        results.insert(0, residuals)
    else:
        arguments.append(residuals)
    # The fields of Shape in native/program/program.h.
    shape = *ids.shape, count, call.options.reverse, native.cores(), len(program.code)
    shape += len(read), len(written), sum(sizes), *program.widths
    *arrays, joined, totals = native.run_pass(LIBRARY, direction, shape, arguments, results)
    saved = arrays.pop(0) if isinstance(residuals, Type) else residuals
    parts = zip(jnp.split(joined, np.cumsum(sizes)[:-1], axis=1), states, strict=True)
    finals = [part.reshape(like.shape) for part, like in parts]
    return saved, dict(zip(program.outputs, arrays, strict=True)), finals, totals


def _shared(program: Program, call: Call) -> Array:
    weights = dict(zip(call.cell.lowered.weights, call.cell.weights, strict=True))
    constants, parts = [np.zeros(0, np.float32)], []
    for buffer in program.shared:
        padding = 0, padded(buffer.size) - buffer.size
        if callable(buffer.value):
            parts.append(jnp.pad(buffer.value(weights), padding))
        else:
            constants.append(np.pad(np.asarray(buffer.value), padding))
    return jnp.concatenate([np.concatenate(constants), *parts])
