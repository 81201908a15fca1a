"""What each of JAX's primitives does to arrays of addresses. No other primitive is guessed at."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from seqkit.rnn.backends.native.program.builder import Addresses, Builder, Op
from seqkit.rnn.backends.native.program.graph import UntranslatableError

Rule: TypeAlias = Callable[..., Addresses | Sequence[Addresses]]
"""``(builder, parameters, *operands)`` to the result, or to several."""

# Their results are their operands. A gradient is already stopped when these are met.
IDENTITIES = {"optimization_barrier", "pvary", "copy", "name", "stop_gradient"}


def _broadcast(_: Builder, p: Any, x: Addresses) -> Addresses:
    added = [axis for axis in range(len(p["shape"])) if axis not in p["broadcast_dimensions"]]
    return np.broadcast_to(np.expand_dims(x, added), p["shape"])


def _reshape(_: Builder, p: Any, x: Addresses) -> Addresses:
    return (x if p["dimensions"] is None else x.transpose(p["dimensions"])).reshape(p["new_sizes"])


def _slice(_: Builder, p: Any, x: Addresses) -> Addresses:
    strides = p["strides"] or [1] * x.ndim
    return x[tuple(map(slice, p["start_indices"], p["limit_indices"], strides))]


def _pad(_: Builder, p: Any, x: Addresses, filler: Addresses) -> Addresses:
    for axis, (low, high, inner) in enumerate(p["padding_config"]):
        places = low + (inner + 1) * np.arange(x.shape[axis])
        size = places[-1] + 1 + high
        kept = (places >= 0) & (places < size)
        x = np.moveaxis(x, axis, 0)
        padded = np.full((size, *x.shape[1:]), filler)
        padded[places[kept]] = x[kept]
        x = np.moveaxis(padded, 0, axis)
    return x


MOVES: dict[str, Rule] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda _, p, *xs: np.concatenate(xs, p["dimension"]),
    "pad": _pad,
    "reshape": _reshape,
    "rev": lambda _, p, x: np.flip(x, p["dimensions"]),
    "slice": _slice,
    "split": lambda _, p, x: np.split(x, np.cumsum(p["sizes"])[:-1], p["axis"]),
    "squeeze": lambda _, p, x: x.squeeze(p["dimensions"]),
    "stack": lambda _, p, *xs: np.stack(xs, p["axis"]),
    "tile": lambda _, p, x: np.tile(x, p["reps"]),
    "transpose": lambda _, p, x: x.transpose(p["permutation"]),
    "unstack": lambda _, p, x: list(np.moveaxis(x, p["axis"], 0)),
}


def _simply(op: Op) -> Rule:
    return lambda b, _, *operands: b.apply(op, *operands)


def _reduction(op: Op) -> Rule:
    def rule(b: Builder, p: Any, x: Addresses) -> Addresses:
        kept = [axis for axis in range(x.ndim) if axis not in p["axes"]]
        shape = [x.shape[axis] for axis in kept]
        rows = x.transpose(*kept, *p["axes"]).reshape(math.prod(shape), -1)
        return b.reduce(op, rows).reshape(shape)

    return rule


def _add_gradients(b: Builder, _: Any, x: Addresses, y: Addresses) -> Addresses:
    """The gradient of a slice is padded with zeros, which need no adding."""
    zero = b.constant(0)
    both, result = (x != zero) & (y != zero), np.where(x == zero, y, x)
    if both.any():
        result[both] = b.apply(Op.ADD, x[both], y[both])
    return result


def _power(b: Builder, x: Addresses, exponent: int) -> Addresses:
    if exponent < 0:
        return b.apply(Op.DIV, b.constant(1), _power(b, x, -exponent))
    if exponent < 2:
        return x if exponent else np.broadcast_to(b.constant(1), x.shape)
    half = _power(b, x, exponent // 2)
    square = b.apply(Op.MUL, half, half)
    return b.apply(Op.MUL, square, x) if exponent % 2 else square


def _round(b: Builder, p: Any, x: Addresses) -> Addresses:
    if p["rounding_method"].name != "TO_NEAREST_EVEN":
        raise UntranslatableError("rounds halves to even, but the cell rounds them away from zero")
    return b.apply(Op.ROUND, x)


def _select(b: Builder, _: Any, which: Addresses, *cases: Addresses) -> Addresses:
    return b.apply(Op.SELECT, which, cases[0], cases[-1])


_NAMESAKES = (
    "neg abs sign floor ceil sqrt rsqrt exp expm1 log log1p tanh logistic sin cos atan erf erfc "
    "add sub mul div max min pow rem eq ne lt le"
)

ARITHMETIC: dict[str, Rule] = {
    **{name: _simply(Op[name.upper()]) for name in _NAMESAKES.split()},
    "add_any": _add_gradients,
    "and": _simply(Op.MUL),
    "clamp": lambda b, _, low, x, high: b.apply(Op.MIN, b.apply(Op.MAX, low, x), high),
    "exp2": lambda b, _, x: b.apply(Op.EXP, b.apply(Op.MUL, b.constant(math.log(2)), x)),
    "ge": lambda b, _, x, y: b.apply(Op.LE, y, x),
    "gt": lambda b, _, x, y: b.apply(Op.LT, y, x),
    "integer_pow": lambda b, p, x: _power(b, x, p["y"]),
    "is_finite": lambda b, _, x: b.apply(Op.LT, b.apply(Op.ABS, x), b.constant(np.inf)),
    "not": lambda b, _, x: b.apply(Op.SUB, b.constant(1), x),
    "one_minus_square": lambda b, _, x: b.apply(
        Op.MUL, b.apply(Op.SUB, b.constant(1), x), b.apply(Op.ADD, b.constant(1), x)
    ),
    "or": _simply(Op.MAX),
    "reduce_and": _reduction(Op.MIN),
    "reduce_max": _reduction(Op.MAX),
    "reduce_min": _reduction(Op.MIN),
    "reduce_or": _reduction(Op.MAX),
    "reduce_sum": _reduction(Op.ADD),
    "round": _round,
    "select_n": _select,
    "square": lambda b, _, x: b.apply(Op.MUL, x, x),
    "xor": _simply(Op.NE),
}
