"""Runs the recipes: ``python -m seqkit --help``."""

import sys

from seqkit.recipes.cli import main

if __name__ == "__main__":
    sys.exit(main())
