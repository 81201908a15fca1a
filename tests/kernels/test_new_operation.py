"""A kernel for any operation is one new folder on each side, and changes no file."""

import functools
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from tests.helpers import assert_close, lay_out, layout_ids
from tests.kernels.example import BACKENDS, Asked, Call

pytestmark = pytest.mark.exhaustive

HERE = Path(__file__).parent
X = lay_out([np.float32([1, 2]), np.float32([3])], layout_ids("left", (2, 1), 2, 3), padding=np.nan)


@pytest.fixture(scope="module", autouse=True)
def _built(compiler, tmp_path_factory):
    source, build = tmp_path_factory.mktemp("native"), tmp_path_factory.mktemp("build")
    shutil.copytree(HERE.parents[1] / "native", source, dirs_exist_ok=True)
    shutil.copytree(HERE / "example/native", source / "example")
    configure = ["cmake", "-S", source, "-B", build, f"-DPython_EXECUTABLE={sys.executable}"]
    subprocess.run(configure, check=True)
    subprocess.run(["cmake", "--build", build, "--target", "example_portable"], check=True)
    with pytest.MonkeyPatch.context() as patch, jax.default_device(jax.devices("cpu")[0]):
        patch.setattr(sk.kernels, "__path__", [*sk.kernels.__path__, str(build)])
        yield


def loss(kernel, gain, values):
    return jnp.sin(BACKENDS.run(kernel, Call(gain, X.with_values(values), Asked(kernel)))).sum()


def mapped(function, axes):
    def run(*point):
        pairs = zip(point, axes, strict=True)
        both = (a if axis is None else jnp.stack([a, 2 * a]) for a, axis in pairs)
        return jax.vmap(function, axes)(*both).sum()

    return jax.grad(run, (0, 1))


def test_auto_takes_it_and_every_transform_gives_the_definitions_result():
    def transformed(f, *point):
        first = jax.value_and_grad(f, (0, 1))(*point), jax.jvp(f, point, point)
        return first, jax.hessian(f)(*point), [mapped(f, a)(*point) for a in ((None, 0), (0, None))]

    point = jnp.float32(0.7), X.values
    ours, plain = (
        jax.jit(functools.partial(transformed, functools.partial(loss, kernel)))
        for kernel in ("auto", "xla")
    )
    assert "seqkit_backward_portable_example" in ours.lower(*point).as_text()
    assert_close(ours(*point), plain(*point))
    assert_close(jax.export.export(ours)(*point).call(*point), plain(*point))

    half = Call(jnp.float16(1), X.with_values(X.values.astype(jnp.float16)), Asked("auto"))
    assert BACKENDS.choose("auto", half) == ("xla", {"native": "needs float32. Cast it"})
    with pytest.raises(ValueError, match=r'needs float32\. Cast it, or pass kernel="xla"'):
        BACKENDS.run("native", half)
