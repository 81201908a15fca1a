"""Runs the code that is meant for accelerators on a CPU."""

import contextlib

import jax
import pytest

from seqkit._base import hardware

# This is part of jit's cache key, so that a trace made without the patches is not reused.
_installed = jax.make_user_context(None)


def as_accelerator(settings=None):
    """Patches that make the CPU pass for an accelerator, and set each dotted name to its value."""

    def install(monkeypatch):
        monkeypatch.setattr(hardware, "on_cpu", lambda: False)
        for name, value in (settings or {}).items():
            monkeypatch.setattr(name, value)

    return install


ACCELERATOR = as_accelerator()


@contextlib.contextmanager
def patched(install):
    """Applies ``install(monkeypatch)``, unless it is None.

    It must enclose a whole ``jax.grad``, which traces backward rules after the operation returns.
    """
    with pytest.MonkeyPatch.context() as monkeypatch, _installed(install):
        if install:
            install(monkeypatch)
        yield
