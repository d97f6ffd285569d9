"""Tables to which each file of a folder adds its own entries."""

import importlib
import pkgutil


def gathered(package, table):
    """The union of the dictionaries named `table` in the modules of `package`."""
    entries = {}
    for found in pkgutil.iter_modules(importlib.import_module(package).__path__):
        entries |= getattr(importlib.import_module(f"{package}.{found.name}"), table)
    return entries
