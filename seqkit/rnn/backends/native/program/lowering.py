"""Instruction selection: lowers the nodes of a graph to buffers, by the rules of ``rules.py``."""

import copy
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from seqkit.rnn.backends import graph
from seqkit.rnn.backends.graph import Equation, Node
from seqkit.rnn.backends.native.program import rules
from seqkit.rnn.backends.native.program.builder import Addresses, Builder, addresses, require_small
from seqkit.rnn.backends.native.program.ir import PANEL, Buffer, Op, padded

A = TypeVar("A", Array, np.ndarray)


class Lowering:
    """Remembers the addresses of every node that it has lowered."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._values: dict[Node, Addresses] = {}

    def fork(self) -> "Lowering":
        """A copy that starts from what is lowered so far, and emits to the same builder."""
        forked = copy.copy(self)
        forked._values = dict(self._values)
        return forked

    def define(self, node: Node, buffer: Buffer) -> None:
        require_small(buffer.size)
        self._values[node] = addresses(buffer).reshape(node.type.shape)

    def define_zero(self, node: Node) -> None:
        self._values[node] = np.broadcast_to(self._builder.constant(0), node.type.shape)

    def value(self, output: Node) -> Addresses:
        for node in graph.ancestors([output], self._values):
            if not node.shared:
                self._values[node] = self._lower(node)
        return self._operand(output)

    def accumulated(self, node: Node) -> Buffer:
        """A node's sum over all tokens. That of a product becomes one large matmul."""
        if node.equation and node.name == "dot_general":
            pairs = zip(node.operands, _matrix_axes(node.equation), strict=True)
            left, right = (axes.as_matrices(self.value(factor)) for factor, axes in pairs)
            if left.shape[1] > 1 and right.shape[2] > 1:
                return self._builder.accumulate_matmul(left, right)
        return self._builder.accumulate(self.value(node))

    def _operand(self, node: Node) -> Addresses:
        """JAX computes a shared value before the kernel runs, unless lowering it is free."""
        if node not in self._values:
            require_small(node.type.size)
            if node.value is not None:
                self._values[node] = self._builder.constant(node.value)
            elif _emits_nothing(node):
                self._values[node] = self._lower(node)
            else:
                compute = functools.partial(_flattened, node)
                self.define(node, self._builder.shared(node, node.type.size, compute))
        return self._values[node]

    def _lower(self, node: Node) -> Addresses:
        assert node.equation
        require_small(node.type.size)
        rule = rules.RULES[node.name]
        if node.name == "dot_general":
            result = self._dot(node.equation).reshape(node.type.shape)
        else:
            assert rule.lower
            made = rule.lower(
                self._builder, node.equation.params, *map(self._operand, node.operands)
            )
            several = node.equation.eqn.primitive.multiple_results
            result = np.asarray(made[node.index] if several else made)
        assert result.shape == node.type.shape, f"the rule of {node.name} gave {result.shape}"
        if rule.rounds and node.type.dtype == jnp.bfloat16:
            return self._builder.apply(Op.BFLOAT, result)
        return result

    def _dot(self, equation: Equation) -> Addresses:
        (left, right), (left_axes, right_axes) = equation.operands, _matrix_axes(equation)
        if left.shared and left_axes.is_matrix(left):
            # W @ x = (x.T @ W.T).T
            return self._matmul(right, right_axes.T, left, left_axes.T).swapaxes(1, 2)
        if right.shared and right_axes.is_matrix(right):
            return self._matmul(left, left_axes, right, right_axes)
        # With no matrix that the tokens share, multiply element by element and sum.
        a, b = left_axes.as_matrices(self.value(left)), right_axes.T.as_matrices(self.value(right))
        if b.shape[1] > 1 and (np.diff(b, axis=1) == 1).all():
            # The columns are contiguous, so scale whole rows of the matrix and add them up.
            terms = self._builder.apply(Op.MUL, a[..., None], b.swapaxes(1, 2)[:, None]).swapaxes(
                2, 3
            )
        else:
            terms = self._builder.apply(Op.MUL, a[:, :, None], b[:, None])
        return self._builder.reduce(Op.ADD, terms.reshape(-1, a.shape[2]))

    def _matmul(self, x: Node, x_axes: "_Axes", weight: Node, axes: "_Axes") -> Addresses:
        batch, depth, width = axes.sizes(weight.type.shape)
        require_small(depth)
        compute = functools.partial(_in_panels, weight, axes)
        panels = self._builder.shared((weight, axes), batch * depth * padded(width), compute)
        return self._builder.matmul(x_axes.as_matrices(self.value(x)), panels, width)


class _Axes(NamedTuple):
    """Which axes of an array are the batch, the rows and the columns of a stack of matrices."""

    batch: tuple[int, ...]
    rows: tuple[int, ...]
    columns: tuple[int, ...]

    @property
    def T(self) -> "_Axes":
        return _Axes(self.batch, self.columns, self.rows)

    def sizes(self, shape: Sequence[int]) -> list[int]:
        return [math.prod(shape[axis] for axis in group) for group in self]

    def as_matrices(self, array: A) -> A:
        return array.transpose(sum(self, ())).reshape(self.sizes(array.shape))

    def is_matrix(self, node: Node) -> bool:
        return min(self.sizes(node.type.shape)[1:]) > 1


def _matrix_axes(dot: Equation) -> tuple[_Axes, _Axes]:
    """How to see the operands of a ``dot_general`` as those of a batched matmul."""

    def axes(node: Node, contracted: Sequence[int], batch: Sequence[int]) -> _Axes:
        free = (axis for axis in range(node.type.ndim) if axis not in (*contracted, *batch))
        return _Axes(tuple(batch), tuple(free), tuple(contracted))

    left, right = map(axes, dot.operands, *dot.params["dimension_numbers"])
    return left, right.T


def _emits_nothing(node: Node) -> bool:
    widens = node.name == "convert_element_type" and node.type.dtype == np.float32
    is_free = widens or node.name == "broadcast_in_dim"
    return is_free and node.equation is not None and not rules.unsupported(node.equation)


def _flattened(node: Node, weights: Mapping[Node, Array]) -> Array:
    return jnp.asarray(graph.evaluate([node], weights)[0], np.float32).ravel()


def _in_panels(node: Node, axes: _Axes, weights: Mapping[Node, Array]) -> Array:
    """Packs matrices as ``kMatmul`` reads them."""
    matrices = axes.as_matrices(_flattened(node, weights).reshape(node.type.shape))
    batch, depth, width = matrices.shape
    matrices = jnp.pad(matrices, ((0, 0), (0, 0), (0, -width % PANEL)))
    return matrices.reshape(batch, depth, -1, PANEL).swapaxes(1, 2).ravel()
