"""The command line: ``python -m seqkit RECIPE [options]``."""

import argparse
import dataclasses
import sys
from collections.abc import Sequence

from seqkit.recipes import lm, report, sentiment, tag
from seqkit.recipes.errors import InputError
from seqkit.recipes.options import add_flags

RECIPES = {"sentiment": sentiment, "lm": lm, "tag": tag}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a recipe, prints its test score and returns the exit status."""
    arguments = _parser().parse_args(argv)
    recipe = RECIPES[arguments.recipe]
    try:
        names = (field.name for field in dataclasses.fields(recipe.Options))
        options = recipe.Options(**{name: getattr(arguments, name) for name in names})
        with report.python_profile(options):
            metrics = recipe.run(options).metrics
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    name = next(name for name in metrics if name.startswith("test_"))
    print(f"{name.replace('_', ' ')} {metrics[name]:.4f} (epoch {metrics['best_epoch']})")
    if "continuation" in metrics:
        print(metrics["continuation"])
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m seqkit", description="Train a sequence model.")
    commands = parser.add_subparsers(dest="recipe", required=True)
    for name, recipe in RECIPES.items():
        summary = recipe.__doc__
        add_flags(commands.add_parser(name, help=summary, description=summary), recipe.Options)
    return parser
