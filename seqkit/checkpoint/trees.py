"""Saves and restores pytrees of weights, with no pickle."""

import dataclasses
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import multihost_utils
from jax.tree_util import KeyPath, keystr

from seqkit._base import folders
from seqkit._base.arrays import PyTree, is_concrete
from seqkit._base.summary import summary
from seqkit.checkpoint import migrations, storage
from seqkit.checkpoint.storage import CheckpointError


def save(
    path: str | os.PathLike[str], tree: PyTree, *, metadata: Any = None, overwrite: bool = False
) -> None:
    """Writes a pytree to the folder ``path``, with Orbax.

    The write is atomic: if the process is killed, the previous save is still intact. In a
    multi-process job, every process must call this. Process 0 writes, and the others wait.

    Args:
        path: A local folder. It is created if it does not exist.
        tree: Any pytree of arrays and numbers, such as layers, an ``opt_state`` or random keys.
        metadata: Anything that JSON can store, such as a vocabulary. Tuples come back as lists.
        overwrite: Whether to save even if the folder already holds a checkpoint.
    """
    if not is_concrete(tree):
        raise TypeError("tree is traced, but save runs on the host. Call it outside jit.")
    arrays = {keystr(at): _on_host(at, leaf) for at, leaf in jax.tree.leaves_with_path(tree)}
    _require_json(metadata)
    folder = _folder(path)
    contents = storage.Contents(options=dict(_options(tree)), metadata=metadata)
    try:
        if jax.process_index() == 0:
            _write(folder, arrays, contents, overwrite)
    finally:
        if jax.process_count() > 1:
            multihost_utils.sync_global_devices("seqkit.save")


class Checkpoint:
    """A checkpoint that ``sk.save`` wrote. Opening it reads and verifies all of its arrays.

    It opens the newest save in the folder ``path``. For the previous one, pass ``path/save-N``.

    Attributes:
        metadata: The metadata that was passed to ``sk.save``.
        arrays: Every leaf as a NumPy array, keyed by its path in the tree.

    Raises:
        sk.CheckpointError: If the checkpoint is missing or damaged, or a newer seqkit wrote it.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._save, contents, self.arrays = storage.read(_folder(path))
        self._options: dict[str, str] = contents["options"]
        self.metadata: Any = contents["metadata"]

    def __repr__(self) -> str:
        return f"Checkpoint({summary(self.arrays)})"

    def restore(self, like: PyTree, *, item: str | None = None) -> PyTree:
        """Returns a tree with the structure of ``like`` and the saved values.

        The structure, shapes, dtypes and static options of ``like`` must match what was saved.

        Args:
            like: A freshly initialised version of the saved tree, or its ``jax.eval_shape``. It
                supplies the classes and functions, which a checkpoint never stores.
            item: If a dict was saved, the key of the one entry to restore.
        """
        root = "" if item is None else f"[{item!r}]"
        leaves = jax.tree.leaves_with_path(like)
        wanted = {self._saved_name(root + keystr(at)): leaf for at, leaf in leaves}
        if odd := sorted({name for name in self.arrays if name.startswith(root)} ^ set(wanted)):
            here, there = ("like", "the checkpoint")[:: 1 if odd[0] in wanted else -1]
            raise self._mismatch(f"{here} has {odd[0] or 'one array'}, but {there} does not")
        for name, value in _options(like, root):
            if self._options.get(name, value) != value:
                raise self._mismatch(f"{name} was saved as {self._options[name]}, not {value}")
        return jax.tree.unflatten(
            jax.tree.structure(like), map(self._leaf, wanted, wanted.values())
        )

    def _saved_name(self, name: str) -> str:
        if name in self.arrays or (old := migrations.dotted_nnx_path(name)) not in self.arrays:
            return name
        return old

    def _leaf(self, name: str, like: Any) -> Any:
        saved = self.arrays[name]
        if type(like) in (bool, int, float) and saved.ndim == 0:
            return saved.item()
        if _is_weak_scalar(like) and (saved.shape, saved.dtype.kind) == ((), like.dtype.kind):
            return jnp.asarray(saved.item()) if isinstance(like, jax.Array) else saved.item()
        expected = jax.eval_shape(jax.random.key_data, like) if _is_key(like) else like
        if summary(saved) != summary(expected):
            raise self._mismatch(f"{name} was saved as {summary(saved)}, not {summary(expected)}")
        if _is_key(like):
            return jax.random.wrap_key_data(jnp.asarray(saved), dtype=like.dtype)
        if isinstance(like, np.ndarray | np.generic):
            return saved
        sharding = getattr(like, "sharding", None)
        if isinstance(sharding, jax.sharding.NamedSharding):
            return jax.make_array_from_callback(saved.shape, sharding, saved.__getitem__)
        return jnp.asarray(saved, saved.dtype)

    def _mismatch(self, problem: str) -> CheckpointError:
        return CheckpointError(
            f"{self._save}: {problem}. Build `like` the same way as the saved tree."
        )


def restore(path: str | os.PathLike[str], like: PyTree) -> PyTree:
    """Reads what ``sk.save`` wrote. It is short for ``sk.Checkpoint(path).restore(like)``."""
    return Checkpoint(path).restore(like)


def _folder(path: str | os.PathLike[str]) -> Path:
    if folders.is_url(path):
        raise ValueError(f"path is the URL {path}. Pass a local or mounted folder.")
    return Path(path).expanduser()


def _write(
    folder: Path, arrays: dict[str, np.ndarray], contents: storage.Contents, overwrite: bool
) -> None:
    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file, but a checkpoint is a folder. Pass another.")
    with folders.locked(folder, wait=True):
        if not overwrite and storage.saves(folder):
            raise FileExistsError(
                f"{folder} holds a checkpoint. Pass overwrite=True to replace it."
            )
        storage.write(folder, arrays, contents)


def _require_json(metadata: object) -> None:
    def check_keys(node: object) -> None:
        for key in node if isinstance(node, dict) else ():
            if not isinstance(key, str):
                raise TypeError(
                    f"metadata has the key {key!r}, which JSON would turn into a string. "
                    "Use strings as keys, or a list."
                )
        if isinstance(node, dict | list | tuple):
            for child in node.values() if isinstance(node, dict) else node:
                check_keys(child)

    try:
        json.dumps(metadata)
    except (TypeError, ValueError) as error:
        raise TypeError(f"metadata is not JSON ({error}). Put arrays in the tree.") from None
    check_keys(metadata)


def _is_key(leaf: object) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _is_weak_scalar(leaf: Array) -> bool:
    """Whether a leaf came from a Python number, in which case its precision may differ."""
    return getattr(leaf, "weak_type", False) and leaf.shape == ()


def _on_host(at: KeyPath, leaf: Array) -> np.ndarray:
    leaf = jax.random.key_data(leaf) if _is_key(leaf) else leaf
    if isinstance(leaf, jax.Array) and not (leaf.is_fully_addressable or leaf.is_fully_replicated):
        leaf = multihost_utils.process_allgather(leaf, tiled=True)
    array = np.asarray(leaf)
    if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
        raise TypeError(
            f"tree{keystr(at)} is a {type(leaf).__name__}, not numbers. Put text in metadata, "
            "and register a class of your own with jax.tree_util.register_dataclass."
        )
    return array


def _options(node: Any, at: str = "") -> Iterator[tuple[str, str]]:
    """Yields the static fields of every dataclass in a tree, by path. Functions go by name."""
    below = jax.tree.leaves_with_path(node, is_leaf=lambda other: other is not node)
    children = [(path, child) for path, child in below if path]
    if dataclasses.is_dataclass(node):
        dynamic = {keystr(path) for path, _ in children}
        for field in dataclasses.fields(node):
            if f".{field.name}" not in dynamic:
                text = summary(getattr(node, field.name))
                yield f"{at}.{field.name}", re.sub(r" at 0x\w+", "", text)
    for path, child in children:
        yield from _options(child, at + keystr(path))
