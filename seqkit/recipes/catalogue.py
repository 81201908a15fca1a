"""The recipes by name: training one, and loading what one saved."""

import dataclasses
import difflib
import os
from pathlib import Path
from typing import Any

from seqkit.recipes import devices, kernels, lm, report, runs, sentiment, tag
from seqkit.recipes.errors import InputError
from seqkit.recipes.training import Result

RECIPES: dict[str, Any] = {"sentiment": sentiment, "lm": lm, "tag": tag}


def train(recipe: str, /, **options: Any) -> Result:
    """Runs a recipe as the command line does, with a progress bar that also works in a notebook.

    Args:
        recipe: "sentiment", "lm" or "tag".
        **options: The recipe's flags, with underscores, as in ``hidden_dim=128``. With
            ``resume=True``, those that are left out are the saved run's.
    """
    chosen = _options(recipe, options)
    devices.connect(chosen)
    if chosen.resume and (saved := runs.open_run(chosen.out, recipe, required=False)):
        kept = dict(saved.metadata["options"])
        if options.get("train"):  # Files, perhaps fetched by hand, take the place of a download.
            kept.pop("data", None)
        chosen = _options(recipe, {**kept, **options})
    kernels.check(chosen)
    with runs.claimed(chosen), report.python_profile(chosen):
        return RECIPES[recipe].run(chosen)


def load(
    path: str | os.PathLike[str], **options: Any
) -> sentiment.Classifier | lm.LanguageModel | tag.Tagger:
    """The model that a recipe saved in its ``out`` folder, with the best epoch's weights so far.

    Args:
        path: That folder.
        **options: Any that do not shape the model, such as ``kernel`` or ``temperature``.
    """
    return load_as(None, Path(path).expanduser(), options)


def load_as(recipe: str | None, folder: Path, options: dict[str, Any]) -> Any:
    """``load``, which insists on a recipe if it is given one."""
    saved = runs.open_run(folder, recipe, required=True)
    assert saved is not None
    recipe = saved.metadata["recipe"]
    if not saved.metadata["history"]:
        raise InputError("has not finished an epoch yet. Train it further with --resume.", folder)
    chosen = _options(recipe, {**saved.metadata["options"], **options})
    runs.require_same_options(saved, chosen, folder, "Leave it out.")
    kernels.check(chosen)
    return RECIPES[recipe].restore(saved, chosen)


def _options(recipe: str, given: dict[str, Any]) -> Any:
    if recipe not in RECIPES:
        raise InputError(f"There is no recipe {recipe!r}. Pass one of {', '.join(RECIPES)}.")
    names = [field.name for field in dataclasses.fields(RECIPES[recipe].Options)]
    for name in given.keys() - set(names):
        near = difflib.get_close_matches(name, names, n=1)
        remedy = f"Did you mean {near[0]}?" if near else f"It has {', '.join(names)}."
        raise InputError(f"{recipe} has no option {name}. {remedy}")
    return RECIPES[recipe].Options(**given)
