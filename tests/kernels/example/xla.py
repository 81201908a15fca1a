import jax.numpy as jnp


def declines(call):
    return None


def run(call):
    return call.gain * jnp.where(call.x.mask, call.x.values, 0)
