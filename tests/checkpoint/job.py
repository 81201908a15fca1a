"""One of the two processes that ``test_processes.py`` starts. Each has two devices.

Run as ``python -m tests.checkpoint.job PORT PROCESS FOLDER MODEL ACTION...``.
"""

import errno
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import seqkit as sk
from seqkit.checkpoint import checksums, manifests, shards

OPTIMIZER, STEPS = optax.adam(0.01), 6
TABLE = np.random.default_rng(0).normal(size=(64, 256)).astype(np.float32)


class Regression:
    """Two matrices, one divided along each axis of the mesh."""

    def init(self):
        weights = jax.sharding.reshard(
            (jnp.asarray(TABLE), jnp.asarray(TABLE.T)), (P("data", "tensor"), P("data", None))
        )
        return weights, OPTIMIZER.init(weights)

    def loss(self, weights, key):
        first, second = jax.sharding.reshard(weights, P())
        x = jax.random.normal(key, (4, 64))
        return jnp.square(jnp.tanh(x @ first) @ second - x).mean()


class Hybrid:
    """A language model with attention and Mamba-2, by FSDP and tensor parallelism."""

    def init(self):
        keys = jax.random.split(jax.random.key(0), 4)
        layers = (
            sk.Attention.init(keys[0], 32, heads=4),
            sk.Mamba2.init(keys[1], 32, head_size=16, state_size=8),
            sk.MLP.init(keys[2], 32, 64),
        )
        body = sk.Residual(layers)
        model = sk.CausalLM(0.1 * jax.random.normal(keys[3], (48, 32)), body)
        return sk.shard((model, OPTIMIZER.init(model)), fsdp="data", tensor="tensor")

    def loss(self, model, key):
        tokens = sk.pack([[0] * length for length in (8, 6, 5, 7)])
        tokens = tokens.with_values(jax.random.randint(key, (4, 8), 0, 48))
        return model.loss(sk.shard(tokens, fsdp="data")).mean()


class Job:
    def __init__(self, folder, model):
        self.folder, self.init = folder, jax.jit(model.init)

        @jax.jit
        def step(weights, opt_state, number):
            grads = jax.grad(model.loss)(weights, jax.random.key(number))
            updates, opt_state = OPTIMIZER.update(grads, opt_state)
            return optax.apply_updates(weights, updates), opt_state

        self.step = step

    def trained(self, state, start, stop):
        for number in range(start, stop):
            state = self.step(*state, number)
        return state

    def save(self, step):
        tree = {"state": self.trained(self.init(), 0, step), "step": step}
        sk.save(self.folder / "run", tree, overwrite=True)

    def begin(self):
        """Saves step 2. Every array that is held whole passes through ``crc32``."""
        with mock.patch.object(checksums, "crc32", wraps=checksums.crc32) as whole:
            self.save(2)
        assert all(call.args[0].ndim < 2 or call.args[0].size < 512 for call in whole.mock_calls)

    def kill_1_while_writing(self):
        """Process 0 has then written its shards, and process 1 only those of one array."""

        def partly(path, arrays, write=shards.write):
            write(path, dict([*arrays.items()][:1]))
            os.kill(os.getpid(), signal.SIGKILL)

        with only_in(1, shards, "write", partly):
            self.save(4)

    def kill_0_while_committing(self):
        with only_in(0, manifests, "next_save", lambda _: os.kill(os.getpid(), signal.SIGKILL)):
            self.save(4)

    def resume(self):
        with mock.patch.object(shards, "read", wraps=shards.read) as read:
            found = sk.restore(self.folder / "run", {"state": self.init.eval_shape(), "step": 0})
        assert found["step"] == 2
        assert any(read.call_args.args[1].values())
        got, want = self.trained(found["state"], 2, STEPS), self.trained(self.init(), 0, STEPS)
        for pair in zip(*map(jax.tree.leaves, (got, want)), strict=True):
            np.testing.assert_array_equal(*map(own_shards, pair))
        sk.save(self.folder / "run", {"state": got, "step": STEPS}, overwrite=True)

    def other_mesh(self):
        """Restores onto four devices in a row, in the opposite order."""
        sk.save(self.folder / "table", placed(TABLE, "data", "tensor"))
        row = jax.sharding.Mesh(jax.devices()[::-1], "all")
        like = jax.ShapeDtypeStruct(TABLE.shape, "f", sharding=NamedSharding(row, P(None, "all")))
        got = sk.Checkpoint(self.folder / "table").restore(like)
        assert got.sharding == like.sharding
        for shard in got.addressable_shards:
            np.testing.assert_array_equal(shard.data, TABLE[shard.index])

    def errors(self):
        """What goes wrong in one process is raised in both, and the job can go on."""
        folder, table = self.folder / "errors", placed(TABLE, "data")
        sk.save(folder, table)
        with pytest.raises(FileExistsError, match="overwrite=True"):
            sk.save(folder, table)
        full = mock.Mock(side_effect=OSError(errno.ENOSPC, "Full"))
        with only_in(1, shards, "write", full), pytest.raises(OSError, match="Full") as caught:
            sk.save(folder, -table, overwrite=True)
        assert caught.value.errno == errno.ENOSPC
        with pytest.raises(ValueError, match="tree differs between the processes"):
            sk.save(folder, {str(jax.process_index()): table}, overwrite=True)
        assert not (folder / "save-unfinished").exists() or jax.process_index()
        with pytest.raises(sk.CheckpointError, match="holds no checkpoint"):
            sk.restore(folder / "elsewhere" if jax.process_index() else folder, table)
        negated = -table
        misread = only_in(1, shards, "read", lambda *_: {"0": negated})
        with misread, pytest.raises(sk.CheckpointError, match="fails its checksum"):
            sk.restore(folder, table)
        np.testing.assert_array_equal(own_shards(sk.restore(folder, table)), own_shards(table))

    def separate_disks(self):
        with pytest.warns(UserWarning, match="Process 1 does not see"):
            sk.save(self.folder / f"disk{jax.process_index()}", placed(TABLE, "data"))


def placed(array, *spec):
    return jax.device_put(array, P(*spec))


def own_shards(array):
    return [np.asarray(shard.data) for shard in array.addressable_shards]


def only_in(process, module, name, replacement):
    chosen = replacement if jax.process_index() == process else getattr(module, name)
    return mock.patch.object(module, name, chosen)


def main(port, process, folder, model, *actions):
    address = f"127.0.0.1:{port}"
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address,
        2,
        int(process),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    jax.set_mesh(jax.make_mesh((2, 2), ("data", "tensor"), (AxisType.Explicit,) * 2))
    job = Job(Path(folder), {"regression": Regression, "hybrid": Hybrid}[model]())
    for action in actions:
        getattr(job, action)()


if __name__ == "__main__":
    main(*sys.argv[1:])
