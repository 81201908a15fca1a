"""Loads Paddle's vectors, and checks a function against one."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from tests.helpers import assert_close


def cases(operator):
    loaded = json.loads((Path(__file__).parent / "vectors" / f"{operator}.json").read_text())
    return pytest.mark.parametrize("case", loaded, ids=[case["name"] for case in loaded])


def levels(values, lengths):
    with jax.ensure_compile_time_eval():
        return sk.nested_from_offsets(values, [np.cumsum([0, *level]) for level in lengths])


def ragged(values, lengths):
    """The innermost level."""
    return levels(values, lengths)[-1]


def flat(x):
    return x.to_offsets()[0]


def lod(nested):
    values, offsets = sk.nested_to_offsets(nested)
    return values, [np.diff(level).tolist() for level in offsets]


def verify(case, function, *, jit=True):
    """``function`` maps the case's inputs to a dict of outputs, which must cover the cotangents.

    One program compiles sooner than its operations would one by one. Pass ``jit=False`` if the
    function reads a layout that it has computed.
    """
    with jax.enable_x64():
        varied = {name: jnp.array(case["inputs"][name], float) for name in case.get("grads", {})}
        fixed = {k: v for k, v in case["inputs"].items() if k not in varied}

        def loss(varied):
            outputs = function(**fixed, **varied)
            pairs = case.get("cotangents", {}).items()
            return sum((outputs[k] * jnp.array(v, float)).sum() for k, v in pairs), outputs

        gradient = jax.grad(loss, has_aux=True)
        grads, outputs = (jax.jit(gradient) if jit else gradient)(varied)
        assert grads
        for got, want in ((outputs, case["outputs"]), (grads, case["grads"])):
            for name, value in got.items():
                expected = np.array(want[name], float)
                expected = expected if expected.size else expected.reshape(value.shape)
                assert_close(value, expected, case["tolerance"])
