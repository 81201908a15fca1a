"""The command line: ``python -m seqkit RECIPE [options]``."""

import argparse
import os
import sys
from collections.abc import Sequence

from seqkit.checkpoint.storage import CheckpointError
from seqkit.recipes import catalogue, infer
from seqkit.recipes.errors import InputError
from seqkit.recipes.options import add_flags


def main(argv: Sequence[str] | None = None) -> int:
    """Trains or predicts, prints the result and returns the exit status."""
    given = vars(parser().parse_args(argv))
    recipe, predicting = given.pop("recipe"), given.pop("infer_only", False)
    try:
        (infer.run if predicting else _train)(recipe, given)
    except (InputError, CheckpointError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        saved = "out" in given and not predicting
        print("interrupted" + ". Go on with --resume." * saved, file=sys.stderr)
        return 130
    except BrokenPipeError:  # The reader, such as head, has all that it wants.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _train(recipe: str, given: dict[str, object]) -> None:
    infer.refuse_flags(given)
    metrics = catalogue.train(recipe, **given).metrics
    name = next(name for name in metrics if name.startswith("test_"))
    print(f"{name.replace('_', ' ')} {metrics[name]:.4f} (epoch {metrics['best_epoch']})")
    if "continuation" in metrics:
        print(metrics["continuation"])


def parser() -> argparse.ArgumentParser:
    """A parser whose result holds only the flags that were given."""
    whole = argparse.ArgumentParser(
        prog="python -m seqkit", description="Train a sequence model, or predict with a saved one."
    )
    commands = whole.add_subparsers(dest="recipe", required=True)
    for name, recipe in catalogue.RECIPES.items():
        command = commands.add_parser(
            name,
            help=recipe.__doc__,
            description=recipe.__doc__,
            argument_default=argparse.SUPPRESS,
        )
        add_flags(command, recipe.Options)
        infer.add_flags(command, name)
    return whole
