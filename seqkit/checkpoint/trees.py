"""Saves and restores pytrees of weights, with no pickle."""

import dataclasses
import functools
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AbstractMesh, NamedSharding
from jax.tree_util import KeyPath, keystr

from seqkit._base import folders
from seqkit._base.arrays import AnyArray, PyTree, is_concrete
from seqkit._base.narrowing import narrowed
from seqkit._base.summary import summary
from seqkit.checkpoint import migrations, storage
from seqkit.checkpoint.manifests import CheckpointError, Contents

_Found = tuple[storage.Save, dict[str, AnyArray]]


def save(
    path: str | os.PathLike[str], tree: PyTree, *, metadata: Any = None, overwrite: bool = False
) -> None:
    """Writes a pytree to the folder ``path``, with Orbax.

    The write is atomic: if any process is killed, the previous save is still intact. In a
    multi-process job, every process must call this. Each writes its own shards, and process 0
    writes the arrays that are not sharded. An error in one process is raised in all.

    Args:
        path: A local or mounted folder. It is created if it does not exist.
        tree: Any pytree of arrays and numbers, such as layers, an ``opt_state`` or random keys.
        metadata: Anything that JSON can store, such as a vocabulary. Tuples come back as lists.
        overwrite: Whether to save even if the folder already holds a checkpoint.
    """
    if not is_concrete(tree):
        raise TypeError("tree is traced, but save runs on the host. Call it outside jit.")
    arrays = {keystr(at): _as_array(at, leaf) for at, leaf in jax.tree.leaves_with_path(tree)}
    _require_json(metadata)
    contents = Contents(options=dict(_options(tree)), metadata=metadata, arrays=[])
    storage.write(_folder(path), arrays, contents, overwrite)


class Checkpoint:
    """A checkpoint that ``sk.save`` wrote.

    It opens the newest save in the folder ``path``. For the previous one, pass ``path/save-N``.
    Opening it reads and verifies the arrays that were saved whole. Those that were sharded are read
    and verified when they are asked for.

    Attributes:
        metadata: The metadata that was passed to ``sk.save``.

    Raises:
        sk.CheckpointError: If the checkpoint is missing or damaged, or a newer seqkit wrote it.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        def opened(save: storage.Save) -> _Found:
            whole = (entry["name"] for entry in save.contents["arrays"] if "sharded" not in entry)
            return save, storage.read(save, dict.fromkeys(whole))

        self._save, self._read = storage.with_newest(_folder(path), opened)
        self.metadata: Any = self._save.contents["metadata"]

    def __repr__(self) -> str:
        return f"Checkpoint({summary(_types(self._save))})"

    @functools.cached_property
    def arrays(self) -> dict[str, np.ndarray]:
        """Every leaf as a whole NumPy array, keyed by its path in the tree."""
        names = _types(self._save)
        self._read |= storage.read(self._save, dict.fromkeys(names.keys() - self._read.keys()))
        return {name: np.asarray(self._read[name]) for name in names}

    def restore(self, like: PyTree, *, item: str | None = None) -> PyTree:
        """Returns a tree with the structure and the shardings of ``like``, and the saved values.

        The structure, shapes, dtypes and static options of ``like`` must match what was saved. The
        mesh may differ. If ``like`` is sharded over several processes, every one must call this.

        Args:
            like: A freshly initialised version of the saved tree, or its ``jax.eval_shape``. It
                supplies the classes and functions, which a checkpoint never stores.
            item: If a dict was saved, the key of the one entry to restore.
        """
        root = "" if item is None else f"[{item!r}]"
        return _restored(like, lambda: _read_like(self._save, like, root, self._read))


def restore(path: str | os.PathLike[str], like: PyTree) -> PyTree:
    """Reads what ``sk.save`` wrote, as ``sk.Checkpoint(path).restore(like)`` does.

    Where ``like`` is sharded, each process reads only its own shards, however the tree was saved.
    """
    read = functools.partial(_read_like, like=like, root="", known={})
    return _restored(like, functools.partial(storage.with_newest, _folder(path), read))


def _restored(like: PyTree, read: Callable[[], _Found]) -> PyTree:
    leaves, structure = jax.tree.flatten(like)
    spread = any(storage.spans_processes(_sharding(leaf)) for leaf in leaves)
    arrays = storage.read_together(read) if spread else read()[1]
    return jax.tree.unflatten(structure, map(_as_leaf, arrays, arrays.values(), leaves))


def _read_like(save: storage.Save, like: PyTree, root: str, known: dict[str, AnyArray]) -> _Found:
    """Checks ``like`` against the manifest, and reads its leaves in order, unless ``known``."""

    def mismatch(problem: str) -> CheckpointError:
        return CheckpointError(
            f"{save.path}: {problem}. Build `like` the same way as the saved tree."
        )

    def saved_name(name: str) -> str:
        old = migrations.dotted_nnx_path(name)
        return old if name not in types and old in types else name

    types, options = _types(save), save.contents["options"]
    wanted = {saved_name(root + keystr(at)): leaf for at, leaf in jax.tree.leaves_with_path(like)}
    if odd := sorted({name for name in types if name.startswith(root)} ^ set(wanted)):
        here, there = ("like", "the checkpoint")[:: 1 if odd[0] in wanted else -1]
        raise mismatch(f"{here} has {odd[0] or 'one array'}, but {there} does not")
    for name, value in _options(like, root):
        if options.get(name, value) != value:
            raise mismatch(f"{name} was saved as {options[name]}, not {value}")
    for name, leaf in wanted.items():
        expected = jax.eval_shape(jax.random.key_data, leaf) if _is_key(leaf) else leaf
        if not _is_number(types[name], leaf) and summary(types[name]) != summary(expected):
            raise mismatch(f"{name} was saved as {summary(types[name])}, not {summary(expected)}")
    split = {name: _read_as(name, types[name], leaf) for name, leaf in wanted.items()}
    arrays = known | storage.read(save, {n: s for n, s in split.items() if n not in known})
    return save, {name: arrays[name] for name in wanted}


def _read_as(name: str, saved: np.ndarray, like: object) -> NamedSharding | None:
    """The sharding to read a leaf with, or None to read it whole.

    A read that fails counts as damage, so it must not be asked for what cannot be done.
    """
    if (sharding := _sharding(like)) is None or sharding.is_fully_replicated:
        return None
    try:
        sharding.shard_shape(saved.shape)
    except (ValueError, IndexError, AssertionError):
        raise ValueError(
            f"like{name} has shape {saved.shape}, which {sharding.spec} does not divide on a mesh "
            f"of {dict(sharding.mesh.shape)}. Replicate it, or use another mesh."
        ) from None
    return sharding if jax.dtypes.canonicalize_dtype(saved.dtype) == saved.dtype else None


def _types(save: storage.Save) -> dict[str, np.ndarray]:
    """For each saved array, one of its shape and dtype that takes no memory."""
    listed = save.contents["arrays"]
    return {e["name"]: np.broadcast_to(np.zeros((), e["dtype"]), e["shape"]) for e in listed}


def _sharding(like: object) -> NamedSharding | None:
    """Where a leaf goes. ``eval_shape`` may leave out the devices, which are then the current."""
    sharding = getattr(like, "sharding", None)
    if not isinstance(sharding, NamedSharding) or sharding.mesh.empty:
        return None
    if not isinstance(sharding.mesh, AbstractMesh):
        return sharding
    if (mesh := jax.sharding.get_mesh()).shape_tuple != sharding.mesh.shape_tuple:
        raise ValueError(
            f"like is sharded over {sharding.mesh}, which names no devices. "
            "Restore it inside `with jax.set_mesh(mesh)`, for a mesh with those axes."
        )
    return NamedSharding(mesh, sharding.spec)


def _as_leaf(name: str, saved: AnyArray, like: Any) -> Any:
    if _is_number(saved, like):
        return jnp.asarray(saved.item()) if isinstance(like, jax.Array) else saved.item()
    if isinstance(like, np.ndarray | np.generic):
        return saved
    if isinstance(saved, np.ndarray):
        saved = narrowed(f"The saved tree{name}", saved)
        if sharding := _sharding(like):
            saved = jax.make_array_from_callback(saved.shape, sharding, saved.__getitem__)
        else:
            saved = jnp.asarray(saved, saved.dtype)
    return jax.random.wrap_key_data(saved, dtype=like.dtype) if _is_key(like) else saved


def _folder(path: str | os.PathLike[str]) -> Path:
    if folders.is_url(path):
        raise ValueError(f"path is the URL {path}. Pass a local or mounted folder.")
    return Path(path).expanduser()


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


def _is_number(saved: AnyArray, like: Any) -> bool:
    """Whether a leaf is or came from a Python number, in which case its precision may differ."""
    if type(like) in (bool, int, float):
        return saved.ndim == 0
    is_weak = getattr(like, "weak_type", False) and like.shape == ()
    return is_weak and (saved.shape, saved.dtype.kind) == ((), like.dtype.kind)


def _as_array(at: KeyPath, leaf: Array) -> AnyArray:
    leaf = jax.random.key_data(leaf) if _is_key(leaf) else leaf
    array = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
    if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
        raise TypeError(
            f"tree{keystr(at)} is a {type(leaf).__name__}, not numbers. Put text in metadata, "
            "and register a class of your own with jax.tree_util.register_dataclass."
        )
    return array if array.size else np.empty(array.shape, array.dtype)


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
