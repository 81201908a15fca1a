"""Runs the recipes: ``python -m seqkit --help``."""

import io
import sys

from seqkit.recipes.cli import main
from seqkit.recipes.training.heap import keep_heap

if __name__ == "__main__":
    keep_heap()
    if isinstance(sys.stdout, io.TextIOWrapper):  # Results hold text in any script.
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    sys.exit(main())
