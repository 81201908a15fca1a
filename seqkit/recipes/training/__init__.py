"""The training loop that all recipes share, with its devices, logging and output folder."""

from seqkit._base.arrays import PyTree
from seqkit.recipes.training.task import Result, Tally, Task, adam, training_step

__all__ = ["PyTree", "Result", "Tally", "Task", "adam", "training_step"]
