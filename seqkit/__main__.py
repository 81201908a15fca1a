"""Runs the recipes: ``python -m seqkit --help``."""

import sys

from seqkit.recipes.cli import main
from seqkit.recipes.heap import keep_heap

if __name__ == "__main__":
    keep_heap()
    sys.exit(main())
