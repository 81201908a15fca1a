"""The training loop that every recipe shares, its devices, its log and its folder."""

from seqkit._base.arrays import PyTree
from seqkit.recipes.training.task import Result, Tally, Task, adam, training_step

__all__ = ["PyTree", "Result", "Tally", "Task", "adam", "training_step"]
