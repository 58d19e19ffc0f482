"""Import a part of the package on first use, so that a command pays only for the libraries that it needs."""

from __future__ import annotations

import gc
import importlib
import sys
from typing import Any


def imported(module: str) -> Any:
    """A module of this package. Imports make many objects and little garbage, so the collector skips them."""
    name = f"sql_source.{module}"
    if name in sys.modules or not gc.isenabled():
        return importlib.import_module(name)
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        if not gc.get_freeze_count():  # this pair moves every object to the oldest generation, unvisited
            gc.freeze()
            gc.unfreeze()
        gc.enable()
