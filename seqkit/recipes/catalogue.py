"""The recipes by name: training one, and loading what one saved."""

import dataclasses
import difflib
import importlib
import os
from pathlib import Path
from types import ModuleType
from typing import Any

from seqkit._base import hardware
from seqkit.recipes.errors import InputError
from seqkit.recipes.options import RunOptions, as_saved
from seqkit.recipes.tasks import lm, sentiment, tag
from seqkit.recipes.training import Result, devices, kernels, report, runs

RECIPES: dict[str, ModuleType] = {
    name: importlib.import_module(f"seqkit.recipes.tasks.{name}")
    for name in ("sentiment", "lm", "tag")
}
"""Each has a dataclass ``Options``, ``run(options)`` and ``restore(saved, options)``."""


def train(recipe: str, /, **options: object) -> Result:
    """Runs a recipe as the command line does, with a progress bar that also works in a notebook.

    Args:
        recipe: "sentiment", "lm" or "tag".
        **options: The recipe's flags, with underscores, as in ``hidden_dim=128``. With
            ``resume=True``, those that are left out are the saved run's.
    """
    chosen = _options(recipe, options)
    devices.connect(chosen)
    if (
        chosen.resume
        and chosen.out
        and (saved := runs.open_run(chosen.out, recipe, required=False))
    ):
        kept = as_saved(type(chosen), saved.metadata["options"])
        if options.get("train"):  # Files, perhaps fetched by hand, take the place of a download.
            kept.pop("data", None)
        chosen = _options(recipe, {**kept, **options})
    elif not hardware.on_cpu():
        suited = getattr(RECIPES[recipe], "GPU_DEFAULTS", {})
        if not suited.keys() & options.keys():
            chosen = _options(recipe, {**suited, **options})
    kernels.check(chosen)
    with runs.claimed(chosen), report.python_profile(chosen):
        return RECIPES[recipe].run(chosen)


def load(
    path: str | os.PathLike[str], **options: object
) -> sentiment.Classifier | lm.LanguageModel | tag.Tagger:
    """The model that a recipe saved in its ``out`` folder, with the best epoch's weights so far.

    Args:
        path: That folder.
        **options: Those that do not shape the model, such as ``kernel`` or ``temperature``.
    """
    return load_as(None, Path(path).expanduser(), options)


def load_as(recipe: str | None, folder: Path, options: dict[str, object]) -> Any:
    """``load``, which insists on a recipe if it is given one."""
    saved = runs.open_run(folder, recipe, required=True)
    assert saved is not None
    recipe = saved.metadata["recipe"]
    if not saved.metadata["history"]:
        raise InputError("has not finished an epoch yet. Train it further with --resume.", folder)
    kept = as_saved(RECIPES[recipe].Options, saved.metadata["options"])
    chosen = _options(recipe, {**kept, **options})
    runs.require_same_options(saved, chosen, folder, "Leave it out.")
    kernels.check(chosen)
    return RECIPES[recipe].restore(saved, chosen)


def _options(recipe: str, given: dict[str, object]) -> RunOptions:
    if recipe not in RECIPES:
        raise InputError(f"There is no recipe {recipe!r}. Pass one of {', '.join(RECIPES)}.")
    names = [field.name for field in dataclasses.fields(RECIPES[recipe].Options)]
    for name in given.keys() - set(names):
        near = difflib.get_close_matches(name, names, n=1)
        remedy = f"Did you mean {near[0]}?" if near else f"It has {', '.join(names)}."
        raise InputError(f"{recipe} has no option {name}. {remedy}")
    return RECIPES[recipe].Options(**given)
