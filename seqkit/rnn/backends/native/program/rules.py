"""The lowering rule of each JAX primitive that the kernel supports, and what each rule accepts.

A rule lists its operands' dtypes, its results' dtypes and its parameters. An equation with
anything else, such as a parameter that a later JAX adds, is refused, and the step runs on the scan.
The tests are generated from ``RULES``.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from jax import lax

from seqkit.rnn.backends.graph import Equation
from seqkit.rnn.backends.native.program.builder import Addresses, Builder
from seqkit.rnn.backends.native.program.ir import Op

Dtypes: TypeAlias = tuple[str, ...]
Check: TypeAlias = Callable[[Any], bool]

# The kernel holds all of these as float32, with 1 for true and 0 for false.
FLOAT, BOOL = ("float32", "bfloat16"), ("bool",)
DTYPES = FLOAT + BOOL


@dataclasses.dataclass(frozen=True)
class Rule:
    """How to lower a primitive, and which of its equations that is right for.

    Attributes:
        lower: ``(builder, params, *operands)`` to the result, or to a list of results. It is None
            for the primitives that ``lowering.py`` handles itself.
        operands: The dtypes that each operand may have.
        results: The dtypes that a result may have.
        params: A check for each parameter that an equation may have.
        variadic: Whether the last operand may be repeated.
        rounds: Whether a bfloat16 result must be rounded, since the kernel computes in float32.
    """

    lower: Callable[..., Addresses | Sequence[Addresses]] | None
    operands: Sequence[Dtypes]
    results: Dtypes
    params: Mapping[str, Check] = dataclasses.field(default_factory=dict)
    variadic: bool = False
    rounds: bool = True


def unsupported(equation: Equation) -> str | None:
    """What no rule covers in an equation, such as "sort" or "dot_general of bool"."""
    name, count = equation.name, len(equation.operands)
    if (rule := RULES.get(name)) is None:
        return name
    if count < len(rule.operands) or (count > len(rule.operands) and not rule.variadic):
        return f"{name} with {count} operands"
    for i, operand in enumerate(equation.operands):
        if operand.type.dtype.name not in rule.operands[min(i, len(rule.operands) - 1)]:
            return f"{name} of {operand.type.dtype.name}"
    for result in equation.results():
        if result.type.dtype.name not in rule.results:
            return f"{name} to {result.type.dtype.name}"
    for key, value in equation.params.items():
        if key not in rule.params or not rule.params[key](value):
            return f"{name} with {key}={getattr(value, 'name', value)}"
    return None


def _anything(value: object) -> bool:
    return True


def _unset(value: object) -> bool:
    return value is None


def _increasing(axes: Sequence[int]) -> bool:
    return list(axes) == sorted(axes)


def _unsharded(sharding: Any) -> bool:
    return sharding is None or not any(sharding.spec)


def _is_plain_precision(precision: object) -> bool:
    """A CPU multiplies in float32 at every ``Precision``, but a ``DotAlgorithm`` can round."""
    pair = precision if type(precision) is tuple else (precision,)
    return all(each is None or isinstance(each, lax.Precision) for each in pair)


# Data movement, which only rearranges addresses.


def _movement(
    lower: Any, *params: str, arity: int = 1, variadic: bool = False, **checks: Check
) -> Rule:
    """``params`` may have any value, and the parameters in ``checks`` only some."""
    checks |= dict.fromkeys(params, _anything)
    return Rule(lower, [DTYPES] * arity, DTYPES, checks, variadic, rounds=False)


def _broadcast(_: Builder, p: Any, x: Addresses) -> Addresses:
    added = [axis for axis in range(len(p["shape"])) if axis not in p["broadcast_dimensions"]]
    return np.broadcast_to(np.expand_dims(x, added), p["shape"])


def _reshape(_: Builder, p: Any, x: Addresses) -> Addresses:
    return (x if p["dimensions"] is None else x.transpose(p["dimensions"])).reshape(p["new_sizes"])


def _slice(_: Builder, p: Any, x: Addresses) -> Addresses:
    strides = p["strides"] or [1] * x.ndim
    return x[tuple(map(slice, p["start_indices"], p["limit_indices"], strides))]


def _split(_: Builder, p: Any, x: Addresses) -> list[Addresses]:
    return np.split(x, np.cumsum(p["sizes"])[:-1], p["axis"])


def _pad(_: Builder, p: Any, x: Addresses, filler: Addresses) -> Addresses:
    for axis, (low, high, interior) in enumerate(p["padding_config"]):
        places = low + (interior + 1) * np.arange(x.shape[axis])
        size = places[-1] + 1 + high
        kept = (places >= 0) & (places < size)
        x = np.moveaxis(x, axis, 0)
        padded = np.full((size, *x.shape[1:]), filler)
        padded[places[kept]] = x[kept]
        x = np.moveaxis(padded, 0, axis)
    return x


# Lowering comes after differentiation, so a gradient is already stopped.
IDENTITIES = {
    "copy": _movement(None),
    "name": _movement(None, "name"),
    "pvary": _movement(None, "axes"),
    "stop_gradient": _movement(None),
}

MOVEMENTS = {
    "broadcast_in_dim": _movement(
        _broadcast, "shape", broadcast_dimensions=_increasing, sharding=_unsharded
    ),
    "concatenate": _movement(
        lambda _, p, *xs: np.concatenate(xs, p["dimension"]), "dimension", variadic=True
    ),
    "optimization_barrier": Rule(lambda _, p, *xs: xs, [FLOAT], FLOAT, variadic=True, rounds=False),
    "pad": _movement(_pad, "padding_config", arity=2),
    "reshape": _movement(_reshape, "new_sizes", "dimensions", sharding=_unsharded),
    "rev": _movement(lambda _, p, x: np.flip(x, p["dimensions"]), "dimensions"),
    "slice": _movement(_slice, "start_indices", "limit_indices", "strides"),
    "split": _movement(_split, "sizes", "axis"),
    "squeeze": _movement(lambda _, p, x: x.squeeze(p["dimensions"]), "dimensions"),
    "stack": _movement(lambda _, p, *xs: np.stack(xs, p["axis"]), "axis", variadic=True),
    "tile": _movement(lambda _, p, x: np.tile(x, p["reps"]), "reps"),
    "transpose": _movement(lambda _, p, x: x.transpose(p["permutation"]), "permutation"),
    "unstack": _movement(lambda _, p, x: list(np.moveaxis(x, p["axis"], 0)), "axis"),
}

# Arithmetic.


def _instruction(op: Op) -> Callable[..., Addresses]:
    return lambda b, _, *operands: b.apply(op, *operands)


def _same_name(names: str, *signature: Any, **options: Any) -> dict[str, Rule]:
    """The rules of primitives that have an instruction of the same name."""
    return {n: Rule(_instruction(Op[n.upper()]), *signature, **options) for n in names.split()}


def _reduction(op: Op, dtypes: Dtypes) -> Rule:
    def lower(b: Builder, p: Any, x: Addresses) -> Addresses:
        kept = [axis for axis in range(x.ndim) if axis not in p["axes"]]
        shape = [x.shape[axis] for axis in kept]
        rows = x.transpose([*kept, *p["axes"]]).reshape(math.prod(shape), -1)
        return b.reduce(op, rows).reshape(shape)

    params = {"axes": _anything, "out_sharding": _unsharded}
    return Rule(lower, [dtypes], dtypes, params, rounds=op is Op.ADD)


def _add_cotangents(b: Builder, _: Any, x: Addresses, y: Addresses) -> Addresses:
    """Folds ``x + 0``, since the cotangent of a slice is padded with zeros."""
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


def _select(b: Builder, _: Any, which: Addresses, *cases: Addresses) -> Addresses:
    if len(cases) == 2:
        return b.apply(Op.SELECT, which, *cases)
    result = cases[0]
    for i, case in enumerate(cases[1:], 1):
        result = b.apply(Op.SELECT, b.apply(Op.LE, b.constant(i), which), result, case)
    return result


def _convert(b: Builder, p: Any, x: Addresses) -> Addresses:
    return b.apply(Op.NE, x, b.constant(0)) if p["new_dtype"] == np.bool_ else x


def _clamp(b: Builder, _: Any, low: Addresses, x: Addresses, high: Addresses) -> Addresses:
    return b.apply(Op.MIN, b.apply(Op.MAX, low, x), high)


def _exp2(b: Builder, _: Any, x: Addresses) -> Addresses:
    return b.apply(Op.EXP, b.apply(Op.MUL, b.constant(math.log(2)), x))


def _is_finite(b: Builder, _: Any, x: Addresses) -> Addresses:
    return b.apply(Op.LT, b.apply(Op.ABS, x), b.constant(np.inf))


def _one_minus_square(b: Builder, _: Any, x: Addresses) -> Addresses:
    return b.apply(Op.MUL, b.apply(Op.SUB, b.constant(1), x), b.apply(Op.ADD, b.constant(1), x))


_UNARY, _BINARY = ([FLOAT], FLOAT), ([FLOAT, FLOAT], FLOAT)
_COMPARISON, _LOGICAL = ([DTYPES, DTYPES], BOOL), ([BOOL, BOOL], BOOL)
_ACCURACY = {"accuracy": _unset}
_TO_EVEN = {"rounding_method": lambda method: method == lax.RoundingMethod.TO_NEAREST_EVEN}
_CONVERSION = {"new_dtype": _anything, "weak_type": _anything, "sharding": _unsharded}
_DOT = {
    "dimension_numbers": _anything,
    "precision": _is_plain_precision,
    "preferred_element_type": _anything,  # It is the result's dtype.
    "out_sharding": _unsharded,
}

ARITHMETIC = {
    **_same_name("neg abs sign floor ceil", *_UNARY, rounds=False),
    **_same_name("sqrt rsqrt exp expm1 log log1p tanh logistic sin cos erfc", *_UNARY, _ACCURACY),
    **_same_name("atan erf", *_UNARY),
    **_same_name("round", *_UNARY, _TO_EVEN, rounds=False),
    **_same_name("add sub div pow rem", *_BINARY),
    **_same_name("mul", *_BINARY, {"out_dtype": _unset}),
    **_same_name("max min", [DTYPES, DTYPES], DTYPES, rounds=False),
    **_same_name("eq ne lt le", *_COMPARISON),
    "ge": Rule(lambda b, _, x, y: b.apply(Op.LE, y, x), *_COMPARISON),
    "gt": Rule(lambda b, _, x, y: b.apply(Op.LT, y, x), *_COMPARISON),
    "and": Rule(_instruction(Op.MUL), *_LOGICAL),
    "or": Rule(_instruction(Op.MAX), *_LOGICAL),
    "xor": Rule(_instruction(Op.NE), *_LOGICAL),
    "not": Rule(lambda b, _, x: b.apply(Op.SUB, b.constant(1), x), [BOOL], BOOL),
    # JAX leaves open how cotangents add up, so they stay in float32.
    "add_any": Rule(_add_cotangents, *_BINARY, rounds=False),
    "clamp": Rule(_clamp, [FLOAT] * 3, FLOAT, rounds=False),
    "convert_element_type": Rule(_convert, [DTYPES], DTYPES, _CONVERSION),
    "dot_general": Rule(None, *_BINARY, _DOT),
    "exp2": Rule(_exp2, *_UNARY, _ACCURACY),
    "integer_pow": Rule(lambda b, p, x: _power(b, x, p["y"]), *_UNARY, {"y": _anything}),
    "is_finite": Rule(_is_finite, [FLOAT], BOOL),
    "one_minus_square": Rule(_one_minus_square, *_UNARY),
    "reduce_and": _reduction(Op.MIN, BOOL),
    "reduce_max": _reduction(Op.MAX, DTYPES),
    "reduce_min": _reduction(Op.MIN, DTYPES),
    "reduce_or": _reduction(Op.MAX, BOOL),
    "reduce_sum": _reduction(Op.ADD, FLOAT),
    # An integer index can only be a constant, since no rule has an integer result.
    "select_n": Rule(_select, [(*BOOL, "int32"), DTYPES], DTYPES, variadic=True, rounds=False),
    "square": Rule(lambda b, _, x: b.apply(Op.MUL, x, x), *_UNARY),
}

RULES = IDENTITIES | MOVEMENTS | ARITHMETIC
