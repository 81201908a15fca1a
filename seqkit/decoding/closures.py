"""Notices when a user's function inside a model would compute something else than before.

``jit`` identifies a function by its object. It therefore keeps running the old program after a
global or closed-over value that the function reads has changed. The decoders apply ``jit`` without
being asked to, so they must not let that show: they add a fingerprint to its cache key.
"""

import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from seqkit._base.arrays import PyTree, is_concrete

_NUMBERS = itertools.count()


def fingerprint(function: Callable[..., object], model: PyTree, *arguments: PyTree) -> str | None:
    """Identifies what ``function(model, *arguments)`` computes, as a static argument for ``jit``.

    If the model holds any code of the user's, this traces the call again, and hashes the program
    and its constants. A model that is all seqkit's and JAX's reads no outside value, and is not
    traced.

    Returns:
        A string, or None if the call must not go through ``jit``: either the model has a leaf that
        is not an array, or its code closes over a traced value.
    """
    if not all(isinstance(leaf, Array | np.ndarray) for leaf in jax.tree.leaves(model)):
        return None
    if not any(map(_has_users_code, jax.tree.leaves(model, is_leaf=_has_users_code))):
        return ""
    # A new function object each time, since make_jaxpr caches as jit does.
    program = jax.make_jaxpr(lambda *given: function(*given))(model, *arguments)
    constants = list(_constants(program))
    if not is_concrete(constants):
        return None
    digest = hashlib.sha256(str(program).encode())
    for constant in constants:
        is_key = jax.dtypes.issubdtype(jax.typeof(constant).dtype, jax.dtypes.prng_key)
        with jax.ensure_compile_time_eval():
            digest.update(
                np.asarray(jax.random.key_data(constant) if is_key else constant).tobytes()
            )
    return digest.hexdigest()


def _has_users_code(node: object) -> bool:
    """Whether a node of a pytree is of a user's class, or holds a user's function."""
    if node is None or type(node) in (tuple, list, dict) or isinstance(node, Array | np.ndarray):
        return False
    if isinstance(node, jax.tree_util.Partial):
        return not _is_library_code(node.func)
    functions = filter(callable, getattr(node, "__dict__", {}).values())
    return not all(map(_is_library_code, [type(node), *functions]))


def _is_library_code(code: object) -> bool:
    return str(getattr(code, "__module__", None)).partition(".")[0] in ("seqkit", "jax")


def _constants(program: Any) -> Iterator[Any]:
    """The constants, literals and callbacks of a jaxpr, and of all the jaxprs nested in it."""
    yield from getattr(program, "consts", ())
    jaxpr = getattr(program, "jaxpr", program)
    operands = [*jaxpr.outvars, *(var for equation in jaxpr.eqns for var in equation.invars)]
    yield from (operand.val for operand in operands if hasattr(operand, "val"))
    for equation in jaxpr.eqns:
        if "callback" in equation.params:
            yield _number_of(equation.params["callback"])
        for parameter in equation.params.values():
            for part in parameter if isinstance(parameter, tuple) else [parameter]:
                if hasattr(part, "eqns"):
                    yield from _constants(part)


@functools.lru_cache(256)
def _number_of(callback: Callable[..., object]) -> int:
    """Tells apart host callbacks, which print alike whatever values they close over."""
    return next(_NUMBERS)
