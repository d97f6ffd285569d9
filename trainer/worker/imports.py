"""Imports the large libraries."""

import gc
import importlib
from typing import Any


def import_quickly(name: str) -> Any:
    """They make a million objects that all live on, and collecting garbage among them would take seconds."""
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()
