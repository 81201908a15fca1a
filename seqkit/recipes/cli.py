"""The command line: ``python -m seqkit RECIPE [options]``."""

import argparse
import contextlib
import errno
import sys
import warnings
from collections.abc import Iterator, Sequence

import jax

from seqkit.checkpoint import CheckpointError
from seqkit.recipes import catalogue, infer
from seqkit.recipes.errors import InputError, InputWarning
from seqkit.recipes.options import add_flags
from seqkit.recipes.training import report


def main(argv: Sequence[str] | None = None) -> int:
    """Trains or predicts, prints the result and returns the exit status."""
    given = vars(parser().parse_args(argv))
    recipe, predicting = given.pop("recipe"), given.pop("infer_only", False)
    try:
        with _warnings_in_one_line():
            (infer.run if predicting else _train)(recipe, given)
        sys.stdout.flush()
    except (InputError, CheckpointError) as error:
        report.say(f"error: {error}")
        return 1
    # JAX reports running out of memory as any of these.
    except (MemoryError, ValueError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "out of memory" not in str(error).lower():
            raise
        report.say("error: out of memory. Lower --hidden-dim, --batch-size or --seq-len.")
        return 1
    except KeyboardInterrupt:
        report.say(
            "interrupted" + ". Continue with --resume." * ("out" in given and not predicting)
        )
        return 130
    except BrokenPipeError:  # The work is done. The reader, such as head, closed the pipe.
        report.discard(sys.stdout)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        report.discard(sys.stdout)
        report.say(f"error: the output cannot be written ({error.strerror}). Free some space.")
        return 1
    return 0


@contextlib.contextmanager
def _warnings_in_one_line() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("default", InputWarning)
        warnings.showwarning = lambda message, *_, **__: report.say(f"warning: {message}")
        yield


def _train(recipe: str, given: dict[str, object]) -> None:
    infer.refuse_flags(given)
    metrics = catalogue.train(recipe, **given).metrics
    name = next(name for name in metrics if name.startswith("test_"))
    print(f"{name.replace('_', ' ')} {metrics[name]:.4f} (epoch {metrics['best_epoch']})")
    if "continuation" in metrics:
        print(metrics["continuation"])


def parser() -> argparse.ArgumentParser:
    """Builds the argument parser. Its result holds only the flags that were given."""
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
