"""Makes a recipe's local paths absolute, so that a stored job means the same from any folder."""

import os
from collections.abc import Container, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

from trainer.recipe.schema import Recipe

INPUT_KEYS = ("model.name", "data.source", "data.validation", "lora.init_from")


def is_remote(location: str) -> bool:
    return "://" in location and not location.startswith("file://")


def value_at(recipe: Recipe, key: str) -> Any:
    return reduce(getattr, key.split("."), recipe)


def with_values(recipe: Recipe, values: Mapping[str, Any]) -> Recipe:
    """A copy with trusted values put in, unchecked."""
    for key, value in values.items():
        section, _, name = key.partition(".")
        replacement = getattr(recipe, section).model_copy(update={name: value}) if name else value
        recipe = recipe.model_copy(update={section: replacement})
    return recipe


def anchor_paths(
    recipe: Recipe, folder: Path, typed: Container[str] = (), only: Container[str] | None = None
) -> Recipe:
    """Paths are relative to `folder`. Those `typed` on the command line are relative to the current folder,
    unless they name an input that exists only beside the recipe."""
    values = {}
    for key in (*INPUT_KEYS, "store", "output"):
        location = value_at(recipe, key)
        if not isinstance(location, str) or is_remote(location) or (only is not None and key not in only):
            continue
        location = location.removeprefix("file://")
        bases = [Path.cwd(), folder] if key in typed else [folder]
        # A recipe written on Windows separates folders with backslashes.
        spellings = (location.replace("\\", "/"), location)
        candidates = [os.path.normpath(base / Path(text).expanduser()) for base in bases for text in spellings]
        existing = list(filter(os.path.exists, candidates)) if key in INPUT_KEYS else []
        is_hub_id = key == "model.name" and not existing and not location.startswith((".", "/", "~"))
        values[key] = location if is_hub_id else (existing or candidates)[0]
    return with_values(recipe, values)
