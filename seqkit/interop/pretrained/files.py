"""A model's files: fetching them, reading their tensors one by one, and writing a whole folder."""

import importlib
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from seqkit.interop.pretrained.config import read_json

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FLOATS = ("F64", "F32", "F16", "BF16")
# What goes with the weights: the tokenizer's files, settings, and the licence.
_COMPANIONS = ["tokenizer*", "vocab.*", "merges.txt", "*token*.json", "chat_template.*"]
_COMPANIONS += ["*_config.json", "LICENSE*", "NOTICE*"]


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        remedy = "In seqkit's folder, run: pip install '.[pretrained]'"
        raise ImportError(f"Pretrained models need {error.name}. {remedy}") from error


class Files:
    """Those of a folder, or of a name on the hub, from which only what is needed is fetched."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name = os.fspath(name)
        self.config = read_json(self._required(self._folder(["config.json"]) / "config.json"))
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._paths: dict[str, Path] = {}

    def fetch_weights(self) -> None:
        folder, shards = self._folder(["model*.safetensors*"]), [_WEIGHTS]
        if (folder / _INDEX).exists() and not (folder / _WEIGHTS).exists():
            shards = sorted({*read_json(folder / _INDEX).get("weight_map", {}).values()})
        for shard in shards:
            path = self._required(folder / Path(shard).name)
            with self._open(path) as file:
                for name in file.keys():  # noqa: SIM118  # It is no dict.
                    tensor = file.get_slice(name)
                    self.shapes[name], self._paths[name] = tuple(tensor.get_shape()), path

    def tensor(self, name: str) -> np.ndarray:
        # A file that stayed open would keep in memory all that was read from it.
        with self._open(self._paths[name]) as file:
            if (dtype := file.get_slice(name).get_dtype()) not in _FLOATS:
                raise ValueError(f"{name} is quantised, as {dtype}. Load the model in floats.")
            return file.get_tensor(name)

    def write(self, folder: Path, config: dict[str, Any], tensors: dict[str, np.ndarray]) -> None:
        """The folder appears only when it is whole."""
        source = self._folder(_COMPANIONS)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{folder.name}-", dir=folder.parent) as scratch:
            (draft := Path(scratch, "draft")).mkdir()
            for path in {path for pattern in _COMPANIONS for path in source.glob(pattern)}:
                if path.is_file():
                    shutil.copyfile(path, draft / path.name)
            (draft / "config.json").write_text(json.dumps(config, indent=2) + "\n")
            _library("safetensors.numpy").save_file(tensors, draft / _WEIGHTS, {"format": "pt"})
            shutil.copymode(draft / "config.json", draft / _WEIGHTS)
            draft.replace(folder)

    def _folder(self, patterns: list[str]) -> Path:
        if (path := Path(self.name).expanduser()).is_dir():
            return path
        hub = _library("huggingface_hub")
        try:
            return Path(hub.snapshot_download(self.name, allow_patterns=patterns))
        except (OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise FileNotFoundError(
                f"{self.name} is not a folder, and the hub did not give it: {cause} Check the "
                "name, the network, and for a gated model HF_TOKEN."
            ) from error

    def _required(self, path: Path) -> Path:
        if not path.is_file():
            raise FileNotFoundError(
                f"{self.name} has no {path.name}. Fetch it again, or have transformers save it "
                "as safetensors: seqkit does not read pickles."
            )
        return path

    @staticmethod
    def _open(path: Path) -> Any:
        safetensors = _library("safetensors")
        try:
            return safetensors.safe_open(path, "numpy")
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is damaged or cut short: {error}. Fetch it again.") from None
