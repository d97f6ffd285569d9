"""Reads and replaces settings by dotted key, and makes local paths absolute so that they hold from any folder."""

import os
import re
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any, TypeVar

from trainer.recipe.kinds import Kind, Section, settings_of
from trainer.redact import unsigned

S = TypeVar("S", bound=Section)

_HUB_FILE = re.compile(r"\w[\w.-]*/[\w.-]+/.+\.safetensors")


def inputs_of(recipe: Section) -> dict[str, str]:
    """The location of everything that the job reads, by its dotted key."""
    return _locations(recipe, Kind.INPUT, Kind.MODEL)


def shown_inputs(recipe: Section) -> dict[str, str]:
    """`inputs_of` without the signatures of URLs, which differ each time that the same file is sent."""
    return {key: unsigned(location) for key, location in inputs_of(recipe).items()}


def _locations(recipe: Section, *kinds: Kind) -> dict[str, str]:
    found = {}
    for key, kind, value in settings_of(recipe):
        is_alpha_channel = key.endswith(".masks") and value == "alpha"
        if kind in kinds and isinstance(value, str) and not is_alpha_channel:
            found[key] = value
        elif kind in kinds and isinstance(value, list):
            found |= {f"{key}.{index}": location for index, location in enumerate(value)}
    return found


def is_remote(location: str) -> bool:
    return "://" in location and not location.startswith("file://")


def value_at(recipe: Any, key: str) -> Any:
    for name in key.split("."):
        recipe = recipe[int(name)] if name.isdigit() else getattr(recipe, name)
    return recipe


def with_values(recipe: S, values: Mapping[str, Any]) -> S:
    """A copy with trusted values put in, unchecked."""
    for key, value in values.items():
        recipe = _replaced(recipe, key, value)
    return recipe


def _replaced(holder: Any, key: str, value: Any) -> Any:
    name, _, rest = key.partition(".")
    value = _replaced(value_at(holder, name), rest, value) if rest else value
    if isinstance(holder, list):
        return [value if at == int(name) else item for at, item in enumerate(holder)]
    return holder.model_copy(update={name: value})


def anchor_paths(recipe: S, folder: Path, typed: Container[str] = (), only: Container[str] | None = None) -> S:
    """Paths are relative to `folder`. Those `typed` on the command line are relative to the current folder,
    unless they name an input that exists only beside the recipe. `only` limits this to some settings."""
    values = {}
    inputs, models = inputs_of(recipe), _locations(recipe, Kind.MODEL)
    # This model is read only until the captions are frozen, so it is no input of the job.
    captioner = {key: value for key, _, value in settings_of(recipe) if key == "data.autocaption" and value}
    inputs, models = inputs | captioner, models | captioner
    for key, location in (inputs | _locations(recipe, Kind.OUTPUT)).items():
        setting = ".".join(key.split(".")[:2])
        if is_remote(location) or (only is not None and setting not in only):
            continue
        location = location.removeprefix("file://")
        bases = [Path.cwd(), folder] if setting in typed else [folder]
        # A recipe written on Windows separates folders with backslashes.
        spellings = (location.replace("\\", "/"), location)
        candidates = [os.path.normpath(base / Path(text).expanduser()) for base in bases for text in spellings]
        existing = list(filter(os.path.exists, candidates)) if key in inputs else []
        is_path = existing or location.startswith((".", "/", "~")) or location.endswith((".safetensors", ".ckpt"))
        is_hub_file = key == "model.assistant_adapter" and not existing and _HUB_FILE.fullmatch(location)
        is_hub_id = is_hub_file or (key in models and not is_path)
        values[key] = location if is_hub_id else (existing or candidates)[0]
    return with_values(recipe, values)
