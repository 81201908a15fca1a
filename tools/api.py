"""Rewrites the page of flags and the snapshot of public signatures: ``make api``."""

import argparse
from pathlib import Path

from seqkit.recipes.cli import parser
from tools import signatures

FLAGS = Path(__file__).parents[1] / "docs" / "flags.md"


def flags() -> str:
    """A table of the flags that all recipes have, and one of each recipe's own."""
    (commands,) = parser()._subparsers._group_actions  # type: ignore[union-attr]
    rows = {
        recipe: [_flag_row(action) for action in command._actions if action.dest != "help"]
        for recipe, command in commands.choices.items()
    }
    shared = [row for row in rows["lm"] if all(row in table for table in rows.values())]
    tables = {"Every recipe": shared}
    tables |= {recipe: [row for row in rows[recipe] if row not in shared] for recipe in rows}
    parts = [
        "# The recipes' flags",
        "`make api` builds this page from each recipe's `--help`.",
    ]
    for title, table in tables.items():
        parts += [f"## {title}", "\n".join(["| Flag | Meaning |", "| --- | --- |", *table])]
    return "\n\n".join(parts) + "\n"


def _flag_row(action: argparse.Action) -> str:
    value = action.metavar or ",".join(action.choices or ())
    return f"| `{f'{action.option_strings[0]} {value}'.strip()}` | {action.help} |"


if __name__ == "__main__":
    FLAGS.write_text(flags(), encoding="utf-8")
    signatures.update()
