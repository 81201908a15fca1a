"""Saves and restores pytrees: ``trees`` names the arrays, and ``storage`` writes them to disk."""

from seqkit.checkpoint.manifests import CheckpointError, saves
from seqkit.checkpoint.trees import Checkpoint, restore, save

__all__ = ["Checkpoint", "CheckpointError", "restore", "save", "saves"]
