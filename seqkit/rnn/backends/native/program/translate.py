"""From a step and its ``jax.vjp`` to the buffers that the kernel's programs are made of."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from seqkit.rnn.backends.native.program import graph
from seqkit.rnn.backends.native.program.builder import (
    PANEL,
    Addresses,
    Buffer,
    Builder,
    Op,
    padded,
    require_small,
)
from seqkit.rnn.backends.native.program.graph import Equation, Node, Source, UntranslatableError
from seqkit.rnn.backends.native.program.primitives import ARITHMETIC, IDENTITIES, MOVES

A = TypeVar("A", Array, np.ndarray)
Arrays: TypeAlias = list[Array]
FlatStep: TypeAlias = Callable[[Arrays, Arrays, Arrays], tuple[Arrays, Arrays]]
"""``(weights, state, x) -> (state, y)``, with every array in float32."""

DTYPES = ("float32", "bfloat16", "bool")
KNOWN = {*ARITHMETIC, *IDENTITIES, *MOVES, "convert_element_type", "dot_general"}
# A weight's gradient goes through these once, after it is summed over the tokens.
_LINEAR = {"add_any", "convert_element_type", "reshape", "squeeze", "transpose"}
_inline = graph.Inliner(
    graph.CALLS | graph.CALLS_WITH_RULES,
    lambda equation: equation.operands if equation.primitive.name in IDENTITIES else None,
)


class Ends(NamedTuple):
    """The buffers that write the next state, and each of a token's results."""

    state: Buffer
    outputs: list[Buffer]


class Gradient(NamedTuple):
    """A weight's gradient, and the kernel's totals that it is made from."""

    node: Node
    terms: dict[Node, Buffer]


class Translation:
    """All that the kernel may be asked of a step.

    Attributes:
        weights: Their nodes, from which the shared buffers are made.
        state: The buffers that read each leaf of the state, and ``d_state`` its gradient's.
        d_y: The buffers that read the outputs' gradients, as arrays that come after the inputs.
        value: The step itself.
        forward: The step as ``jax.vjp`` takes it, which follows the user's own rules.
        backward: The gradients of the state and of the inputs.
        d_weights: The others.
        y: The types of the outputs.
    """

    def __init__(self, step: FlatStep, types: Sequence[Sequence[Any]]) -> None:
        kinds = Source.WEIGHTS, Source.STATE, Source.INPUT
        groups = [[Node(t, kind) for t in group] for kind, group in zip(kinds, types, strict=True)]
        self.weights, state, x = groups
        self._builder = Builder(sum(node.type.size for node in state))
        self._values: dict[Node, Addresses] = {}
        self.zero = self._builder.constants(0)

        new, y = _traced(step, *groups)
        _require_known([*new, *y], "cell")
        _require_floats([*self.weights, *state, *x, *y])
        d_state, d_y = ([Node(n.type, Source.STATE) for n in group] for group in (new, y))
        self.y = [node.type for node in y]
        self.state, self.d_state = self._read_state(state), self._read_state(d_state)
        self.d_y = self._read([*x, *d_y])[len(x) :]
        self.value = self._ends(new, y)

        def both(*arguments: Arrays) -> tuple[Arrays, ...]:
            results, pull_back = jax.vjp(step, *arguments[:3])
            return *results, *pull_back(arguments[3:])

        try:
            new, y, d_weights, d_state, d_x = _traced(both, *groups, d_state, d_y)
        except Exception as error:  # A user's rule may raise anything, and may never be needed.
            raise UntranslatableError(f"cannot differentiate the cell: {error}") from error
        _require_known([*new, *y, *d_weights, *d_state, *d_x], "cell's gradient")
        self.forward, self.backward = self._ends(new, y), self._ends(d_state, d_x)
        self.d_weights = [Gradient(n, {t: self._total(t) for t in _terms(n)}) for n in d_weights]

    def _read(self, nodes: Sequence[Node]) -> list[Buffer]:
        buffers = [self._builder.read(i, node.type.size) for i, node in enumerate(nodes)]
        return self._known(nodes, buffers)

    def _read_state(self, nodes: Sequence[Node]) -> list[Buffer]:
        sizes = [node.type.size for node in nodes]
        offsets = itertools.accumulate(sizes, initial=0)
        return self._known(nodes, list(map(self._builder.read_state, offsets, sizes)))

    def _known(self, nodes: Sequence[Node], buffers: list[Buffer]) -> list[Buffer]:
        for node, buffer in zip(nodes, buffers, strict=True):
            require_small(buffer.size)
            self._values[node] = buffer.addresses.reshape(node.type.shape)
        return buffers

    def _ends(self, state: Sequence[Node], outputs: Sequence[Node]) -> Ends:
        flat = np.concatenate([self._value(node).ravel() for node in state])
        written = [self._builder.write(i, self._value(node)) for i, node in enumerate(outputs)]
        return Ends(self._builder.write_state(flat), written)

    def _total(self, term: Node) -> Buffer:
        if term.equation and term.name == "dot_general":
            pairs = zip(term.operands, _factor_axes(term.equation), strict=True)
            left, right = (_grouped(self._value(node), axes) for node, axes in pairs)
            if left.shape[1] > 1 and right.shape[2] > 1:
                return self._builder.total_of_products(left, right)
        return self._builder.total(self._value(term))

    def _value(self, end: Node) -> Addresses:
        for node in graph.ancestors([end], self._values):
            if not node.shared:
                _require_floats([node])
                self._values[node] = self._made(node)
        return self._shared(end) if end not in self._values else self._values[end]

    def _shared(self, node: Node) -> Addresses:
        """JAX computes it, unless that would only spread a few numbers out."""
        if node not in self._values:
            require_small(node.type.size)
            exact = node.name == "convert_element_type" and node.type.dtype == np.float32
            if node.value is not None:
                self._values[node] = self._builder.constant(node.value)
            elif exact or node.name == "broadcast_in_dim":
                self._values[node] = self._made(node)
            else:
                make = functools.partial(_flat, node)
                buffer = self._builder.shared(node, node.type.size, make)
                self._values[node] = buffer.addresses.reshape(node.type.shape)
        return self._values[node]

    def _made(self, node: Node) -> Addresses:
        assert node.equation
        require_small(node.type.size)
        if node.name == "dot_general":
            return self._product(node.equation).reshape(node.type.shape)
        operands = [self._shared(o) if o.shared else self._values[o] for o in node.operands]
        if node.name == "convert_element_type":
            return self._converted(operands[0], node.operands[0].type.dtype, node.type.dtype)
        rule = MOVES.get(node.name) or ARITHMETIC[node.name]
        made = rule(self._builder, node.equation.params, *operands)
        return np.asarray(made[node.index] if node.equation.primitive.multiple_results else made)

    def _converted(self, x: Addresses, old: np.dtype, new: np.dtype) -> Addresses:
        """bfloat16 is computed as float32, and rounded on its way in and out."""
        if new == np.bool_:
            return self._builder.apply(Op.NE, x, self._builder.constant(0))
        return self._builder.apply(Op.BFLOAT, x) if jnp.bfloat16 in (old, new) else x

    def _product(self, equation: Equation) -> Addresses:
        (left, right), (first, second) = equation.operands, _factor_axes(equation)
        if left.shared and _is_matrix(left, first):
            # It is the product of the factors turned, in the other order, and turned back.
            return self._times(right, _turned(second), left, _turned(first)).swapaxes(1, 2)
        if right.shared and _is_matrix(right, second):
            return self._times(left, first, right, second)
        a, b = _grouped(self._value(left), first), _grouped(self._value(right), second)
        terms = self._builder.apply(Op.MUL, *_spread(a, b))
        return self._builder.reduce(Op.ADD, terms.reshape(-1, a.shape[2]))

    def _times(self, x: Node, x_axes: "_Axes", matrix: Node, axes: "_Axes") -> Addresses:
        batch, depth, width = _sizes(matrix.type.shape, axes)
        size = batch * depth * padded(width)
        panels = self._builder.shared(
            (matrix, axes), size, functools.partial(_panels, matrix, axes)
        )
        return self._builder.product(_grouped(self._value(x), x_axes), panels, width)


_Axes: TypeAlias = tuple[tuple[int, ...], ...]
"""Those of an array that make the batch, the rows and the columns of a stack of matrices."""


def _factor_axes(equation: Equation) -> tuple[_Axes, _Axes]:
    def grouped(node: Node, summed: Sequence[int], batch: Sequence[int]) -> _Axes:
        free = (axis for axis in range(node.type.ndim) if axis not in (*summed, *batch))
        return tuple(batch), tuple(free), tuple(summed)

    left, right = map(grouped, equation.operands, *equation.params["dimension_numbers"])
    return left, _turned(right)


def _turned(axes: _Axes) -> _Axes:
    return axes[0], axes[2], axes[1]


def _sizes(shape: Sequence[int], axes: _Axes) -> list[int]:
    return [math.prod(shape[axis] for axis in group) for group in axes]


def _grouped(array: A, axes: _Axes) -> A:
    return array.transpose(sum(axes, ())).reshape(_sizes(array.shape, axes))


def _is_matrix(node: Node, axes: _Axes) -> bool:
    return min(_sizes(node.type.shape, axes)[1:]) > 1


def _spread(left: Addresses, right: Addresses) -> tuple[Addresses, Addresses]:
    return left[:, :, None, :], right.swapaxes(1, 2)[:, None]


def _flat(node: Node, weights: Mapping[Node, Array]) -> Array:
    return jnp.asarray(graph.evaluate([node], weights)[0], np.float32).ravel()


def _panels(node: Node, axes: _Axes, weights: Mapping[Node, Array]) -> Array:
    """Matrices as ``kProduct`` reads them."""
    matrices = _grouped(_flat(node, weights).reshape(node.type.shape), axes)
    batch, depth, width = matrices.shape
    matrices = jnp.pad(matrices, ((0, 0), (0, 0), (0, -width % PANEL)))
    return matrices.reshape(batch, depth, -1, PANEL).swapaxes(1, 2).ravel()


def _traced(function: Callable[..., Sequence[Arrays]], *groups: Sequence[Node]) -> list[list[Node]]:
    types = [[node.type for node in group] for group in groups]
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*types)
    results = iter(_inline(jaxpr, list(itertools.chain(*groups))))
    return [[next(results) for _ in group] for group in shapes]


def _require_known(ends: Sequence[Node], owner: str) -> None:
    for node in graph.ancestors(ends):
        if node.equation and not node.shared and node.name not in KNOWN:
            raise UntranslatableError(f"does not do {node.name}, which the {owner} uses")


def _require_floats(nodes: Sequence[Node]) -> None:
    for node in nodes:
        if (dtype := node.type.dtype.name) not in DTYPES:
            where = f"the cell's {node.name} makes" if node.name else "the step holds"
            raise UntranslatableError(f"needs float32 or bfloat16, but {where} {dtype}", "Cast it")


def _terms(gradient: Node) -> Iterator[Node]:
    if gradient.name in _LINEAR:
        for operand in gradient.operands:
            yield from _terms(operand)
    elif not _is_zero(gradient):
        yield gradient


def _is_zero(node: Node) -> bool:
    if node.name == "broadcast_in_dim":
        return _is_zero(node.operands[0])
    return node.value is not None and not np.any(node.value)
