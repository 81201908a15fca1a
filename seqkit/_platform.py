"""Which kind of device the program being traced is for."""

import jax


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"
