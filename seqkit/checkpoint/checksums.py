"""An array's CRC-32, computed from its shards however it was cut.

A CRC is linear: that of a message is the XOR of those of its parts, each with zeros in place of the
rest. Following a part with ``n`` zero bytes multiplies its CRC by ``x ** (8 * n)``, modulo the
CRC's polynomial, as in zlib's ``crc32_combine``. So no shard needs to see another.
"""

import functools
import math
import operator
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np

# Polynomials over GF(2) are written as zlib writes them, with x ** 0 in the highest bit.
_POLYNOMIAL, _ONE, _ALL_BITS = 0xEDB88320, 1 << 31, 0xFFFFFFFF


def crc32(array: np.ndarray) -> int:
    """The CRC-32 of a whole array's bytes, in row-major order."""
    return zlib.crc32(_as_bytes(array).data)


def term(shard: np.ndarray, index: tuple[slice, ...], shape: tuple[int, ...]) -> int:
    """What the non-empty ``shard`` at ``index`` adds to the CRC-32 of an array of this shape."""
    strides = [shard.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    # From the last axis that was cut onwards, the shard's bytes are contiguous in the array too.
    cut = max((axis for axis, size in enumerate(shape) if shard.shape[axis] < size), default=0)
    runs = _as_bytes(shard).reshape(math.prod(shard.shape[:cut]), -1)
    # This undoes the inversions with which zlib begins and ends, since they are not linear.
    terms = np.fromiter((zlib.crc32(run, _ALL_BITS) ^ _ALL_BITS for run in runs), np.uint32)
    terms = terms.reshape(shard.shape[:cut])
    for stride in reversed(strides[:cut]):
        terms = _joined(terms, stride)
    rest = (size - part.indices(size)[1] for size, part in zip(shape, index, strict=True))
    return _times(int(terms), _zeros(sum(map(operator.mul, rest, strides))))


def combined(terms: Iterable[int], size: int) -> int:
    """The CRC-32 of an array of ``size`` bytes, from the terms of shards that cover it once."""
    return functools.reduce(operator.xor, terms, _times(_ALL_BITS, _zeros(size)) ^ _ALL_BITS)


def _joined(terms: np.ndarray, stride: int) -> np.ndarray:
    """Joins in pairs, along the last axis, the terms of runs that end ``stride`` bytes apart."""
    while terms.shape[-1] > 1:
        if terms.shape[-1] % 2:
            terms = np.insert(terms, 0, 0, axis=-1)
        terms, stride = _times(terms[..., ::2], _zeros(stride)) ^ terms[..., 1::2], 2 * stride
    return terms[..., 0]


@functools.lru_cache(4096)
def _zeros(count: int) -> int:
    """``x ** (8 * count)``: the factor by which so many zero bytes change a term."""
    if count == 0:
        return _ONE
    half = _zeros(count // 2)
    return _times(_times(half, half), _ONE >> 8 * (count % 2))


def _times(a: Any, b: int) -> Any:
    """The product of two polynomials, modulo the CRC's. ``a`` may be an array of them."""
    product = 0
    for bit in reversed(range(32)):
        product ^= (a >> bit & 1) * b
        b = (b >> 1) ^ (b & 1) * _POLYNOMIAL
    return product


def _as_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
