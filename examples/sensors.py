"""Trains a model on a table of sensor readings to forecast each sensor's next reading.

Some sensors have more readings than fit in a row, so their states are carried from batch to batch.
Run it with ``python examples/sensors.py``.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import seqkit as sk

SHAPE = {"rows": 16, "time": 64, "num_segments": 32, "too_long": "split"}


def readings(seed: int, sensors: int) -> dict:
    """Returns a shuffled table of noisy sine waves, one for each sensor. A DataFrame works too."""
    rng = np.random.default_rng(seed)
    counts = rng.integers(10, 300, sensors)
    sensor = np.repeat(np.arange(sensors), counts)
    minute = np.concatenate([np.arange(count) for count in counts])
    rate, phase = rng.uniform([[0.2], [0]], [[1], [6]], (2, sensors))[:, sensor]
    table = {
        "sensor": np.char.add("pump ", sensor.astype(str)),
        "time": np.datetime64("2025-01-01T00:00") + minute,
        "now": np.sin(rate * minute + phase) + rng.normal(0, 0.05, len(minute)),
        "next": np.sin(rate * (minute + 1) + phase),
    }
    order = rng.permutation(len(minute))
    return {name: column[order] for name, column in table.items()}


def squared_errors(params: dict, state: jax.Array, batch: sk.Batch) -> tuple:
    # Keep the state only for a sequence that continues from the previous batch.
    state = jnp.where(batch.offset[:, None] > 0, state, 0)
    now, target = batch.data["now"], batch.data["next"]
    state, y = sk.dynamic_rnn(params["cell"], now.map(jnp.atleast_1d), initial_state=state)
    errors = y.map(lambda h, target: jnp.square(h @ params["output"] - target), target)
    return sk.pool(errors, "sum").sum(), state


def main(sensors: int = 2000, epochs: int = 4) -> float:
    _, train = sk.from_table(readings(0, sensors), by="sensor", order_by="time")
    _, test = sk.from_table(readings(1, 100), by="sensor", order_by="time")
    params = {"cell": sk.GRU.init(jax.random.key(0), 1, 32), "output": jnp.zeros(32)}
    optimizer = optax.adam(1e-2)

    @jax.jit
    def update(params: dict, opt_state: tuple, state: jax.Array, batch: sk.Batch) -> tuple:
        grads, state = jax.grad(squared_errors, has_aux=True)(params, state, batch)
        updates, opt_state = optimizer.update(grads, opt_state)
        return optax.apply_updates(params, updates), opt_state, state

    opt_state, state = optimizer.init(params), params["cell"].zero_state(SHAPE["num_segments"])
    for epoch in range(epochs):
        for batch in sk.stream(train, **SHAPE, seed=epoch):
            params, opt_state, state = update(params, opt_state, state, batch)

    total, score = 0.0, jax.jit(squared_errors)
    for batch in sk.stream(test, **SHAPE):
        errors, state = score(params, state, batch)
        total += float(errors)
    naive = sum(np.square(each["now"] - each["next"]).sum() for each in test)
    print(f"Squared error on new sensors: {total / naive:.1%} of the last-value baseline's")
    return total / naive


if __name__ == "__main__":
    main()
