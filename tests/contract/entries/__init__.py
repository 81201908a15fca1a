"""Every entry of the contract suite: those of ``operations.py``, and of each file in this folder.

A file here defines ``OPERATIONS``, and may define ``VARIANTS``, from a variant's name to that of
the entry whose code it runs.
"""

import importlib
import pkgutil

from tests.contract import operations, variants

OPERATIONS, VARIANTS = dict(operations.OPERATIONS), dict(variants.VARIANTS)
IN_THIS_FOLDER = set()
for _file in pkgutil.iter_modules(__path__):
    _module = importlib.import_module(f"{__name__}.{_file.name}")
    assert not OPERATIONS.keys() & _module.OPERATIONS.keys()
    OPERATIONS |= _module.OPERATIONS
    VARIANTS |= getattr(_module, "VARIANTS", {})
    IN_THIS_FOLDER |= _module.OPERATIONS.keys()
