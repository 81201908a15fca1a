"""The list of recipes, and the entry points that train one or load its saved model."""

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
"""Each module has a dataclass ``Options``, ``run(options)`` and ``restore(saved, options)``."""


def train(recipe: str, /, **options: object) -> Result:
    """Runs a recipe as the command line does, with a progress bar that also works in a notebook.

    Args:
        recipe: "sentiment", "lm" or "tag".
        **options: The recipe's command-line options, with underscores, as in ``hidden_dim=128``.
            With ``resume=True``, any that are left out are taken from the saved run.

    Returns:
        The trained model and its metrics.
    """
    chosen = _options(recipe, options)
    devices.connect(chosen)
    if (
        chosen.resume
        and chosen.out
        and (saved := runs.open_run(chosen.out, recipe, required=False))
    ):
        saved_options = as_saved(type(chosen), saved.metadata["options"])
        if options.get("train"):  # Explicit files, perhaps downloaded by hand, replace --data.
            saved_options.pop("data", None)
        chosen = _options(recipe, {**saved_options, **options})
    elif not hardware.on_cpu():
        gpu_defaults = getattr(RECIPES[recipe], "GPU_DEFAULTS", {})
        if not gpu_defaults.keys() & options.keys():
            chosen = _options(recipe, {**gpu_defaults, **options})
    kernels.check(chosen)
    with runs.locked_output(chosen), report.python_profile(chosen):
        return RECIPES[recipe].run(chosen)


def load(
    path: str | os.PathLike[str], **options: object
) -> sentiment.Classifier | lm.LanguageModel | tag.Tagger:
    """Loads the model that a recipe saved, with the weights of the best epoch so far.

    Args:
        path: The run's ``out`` folder.
        **options: Options that do not change the model, such as ``kernel`` or ``temperature``.
    """
    return load_as(None, Path(path).expanduser(), options)


def load_as(recipe: str | None, folder: Path, options: dict[str, object]) -> Any:
    """Like ``load``. If ``recipe`` is given, the saved run must be one of that recipe."""
    saved = runs.open_run(folder, recipe, required=True)
    assert saved is not None
    recipe = saved.metadata["recipe"]
    if not saved.metadata["history"]:
        raise InputError("has not finished an epoch yet. Train it further with --resume.", folder)
    saved_options = as_saved(RECIPES[recipe].Options, saved.metadata["options"])
    chosen = _options(recipe, {**saved_options, **options})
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
