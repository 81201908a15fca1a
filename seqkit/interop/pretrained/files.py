"""Reading a model's safetensors files, and writing a model's folder atomically."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from seqkit._base import folders
from seqkit.interop.pretrained.config import DAMAGED, read_json
from seqkit.interop.pretrained.source import Source, library

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER_CONFIG, _ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_EXPLICIT = "transformers_weights"  # The option that names another file of weights.
_FLOATS = ("F64", "F32", "F16", "BF16")
_SCRATCH = ".seqkit-draft"


def read_config(source: Source) -> dict[str, Any]:
    return read_json(_required(source, "config.json")[0])


class Tensors:
    """A model's tensors. Only the files' headers are read until a tensor is asked for."""

    def __init__(self, source: Source, config: dict[str, Any]) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._paths: dict[str, Path] = {}
        for path in _weight_files(source, config):
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118  # It is not a dict.
                    tensor = file.get_slice(name)
                    self.shapes[name], self._paths[name] = tuple(tensor.get_shape()), path

    def read(self, name: str) -> np.ndarray:
        # A file that stayed open would keep everything that was read from it in memory.
        with _open(self._paths[name]) as file:
            if (dtype := file.get_slice(name).get_dtype()) not in _FLOATS:
                raise ValueError(f"{name} is quantised, as {dtype}. Load the model in floats.")
            return file.get_tensor(name)


def _weight_files(source: Source, config: dict[str, Any]) -> list[Path]:
    """Picks the files as ``transformers`` does: the named one, the single one, or the shards."""
    name = config.get(_EXPLICIT)
    if name is None:
        single, index = source.fetch([_WEIGHTS, _INDEX])
        name = _INDEX if index.exists() and not single.exists() else _WEIGHTS
    if not str(name).endswith((".safetensors", ".safetensors.index.json")):
        raise ValueError(f"The model has {_EXPLICIT}={name!r}, and seqkit reads only safetensors.")
    (path,) = _required(source, name)
    if path.suffix == ".safetensors":
        return [path]
    if not isinstance(shards := read_json(path).get("weight_map"), dict):
        raise ValueError(DAMAGED.format(path=path, error="it has no weight_map"))
    return _required(source, *sorted(set(map(str, shards.values()))))


def _required(source: Source, *names: str) -> list[Path]:
    paths = source.fetch(names)
    for name, path in zip(names, paths, strict=True):
        if not path.is_file():
            raise FileNotFoundError(
                f"{source.name} has no {name}. Download it again, or have transformers save it "
                "as safetensors: seqkit does not read pickles."
            )
    return paths


def _open(path: Path) -> Any:
    safetensors = library("safetensors")
    try:
        return safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(DAMAGED.format(path=path, error=error)) from None


def new_folder(folder: str | os.PathLike[str]) -> Path:
    target = Path(folder).expanduser().resolve()
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise FileExistsError(f"{folder} is not an empty folder. Remove it, or name a new one.")
    return target


def write(
    folder: Path, source: Source, config: dict[str, Any], tensors: dict[str, np.ndarray]
) -> None:
    """Writes a model, with the tokenizer of ``source``. The folder appears only when complete."""
    companions = source.companions()
    config = {name: value for name, value in config.items() if name != _EXPLICIT}
    with _draft_of(folder) as draft:
        for path in companions:
            copy = draft / path.relative_to(source.folder)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
        _write_pair(folder, draft / "config.json", config, draft / _WEIGHTS, tensors)


def write_adapter(folder: Path, config: dict[str, Any], tensors: dict[str, np.ndarray]) -> None:
    with _draft_of(folder) as draft:
        _write_pair(folder, draft / ADAPTER_CONFIG, config, draft / _ADAPTER_WEIGHTS, tensors)


def read_adapter(source: Source) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    config, path = _required(source, ADAPTER_CONFIG, _ADAPTER_WEIGHTS)
    with _open(path) as file:
        return read_json(config), {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def _write_pair(
    folder: Path,
    config_path: Path,
    config: dict[str, Any],
    tensors_path: Path,
    tensors: dict[str, np.ndarray],
) -> None:
    config_path.write_text(json.dumps(config, indent=2) + "\n")
    try:
        library("safetensors.numpy").save_file(tensors, tensors_path, {"format": "pt"})
    except library("safetensors").SafetensorError as error:
        raise OSError(
            f"The weights could not be written to {folder}: {error}. "
            "Check the free space and the limit on a file's size."
        ) from error
    shutil.copymode(config_path, tensors_path)


@contextlib.contextmanager
def _draft_of(folder: Path) -> Iterator[Path]:
    """A hidden, locked folder that is renamed to ``folder`` if the block succeeds."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_drafts(folder.parent)
    scratch = Path(tempfile.mkdtemp(_SCRATCH, f".{folder.name}-", folder.parent))
    try:
        with folders.locked(scratch, wait=True):
            (draft := scratch / "draft").mkdir()
            yield draft
            draft.replace(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _remove_abandoned_drafts(parent: Path) -> None:
    """A running save holds its draft's lock, so a draft that can be locked was abandoned."""
    import filelock  # It imports asyncio, which would slow down importing seqkit.

    for draft in list(parent.glob(f".*{_SCRATCH}/draft")):
        # OSError covers a lock that is held, and a file system that has no locks.
        with (
            contextlib.suppress(OSError),
            filelock.FileLock(draft.parent / ".lock", blocking=False),
        ):
            shutil.rmtree(draft.parent)
