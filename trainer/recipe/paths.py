"""Makes a recipe's local paths absolute, so that a stored job means the same from any folder."""

import os
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

from trainer.recipe.schema import Recipe
from trainer.redact import unsigned

MODEL_KEYS = ("model.name", "model.config", "model.vae", "model.text_encoder", "model.text_encoder_2")
INPUT_KEYS = (*MODEL_KEYS, "data.source", "data.validation", "data.regularisation", "data.masks", "lora.init_from")
OUTPUT_KEYS = ("store", "output", "tracking.tensorboard")


def inputs_of(recipe: Recipe) -> dict[str, str]:
    """The location of everything that the job reads, by its dotted key."""
    subsets = [f"data.subsets.{at}.{name}" for at in range(len(recipe.data.subsets)) for name in ("source", "masks")]
    found = {key: value_at(recipe, key) for key in (*INPUT_KEYS, *subsets)}
    return {k: v for k, v in found.items() if isinstance(v, str) and not (k.endswith(".masks") and v == "alpha")}


def shown_inputs(recipe: Recipe) -> dict[str, str]:
    """Without signatures, which differ each time that the same file is sent."""
    return {key: unsigned(location) for key, location in inputs_of(recipe).items()}


def is_remote(location: str) -> bool:
    return "://" in location and not location.startswith("file://")


def value_at(recipe: Any, key: str) -> Any:
    for name in key.split("."):
        recipe = recipe[int(name)] if name.isdigit() else getattr(recipe, name)
    return recipe


def with_values(recipe: Recipe, values: Mapping[str, Any]) -> Recipe:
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


def anchor_paths(
    recipe: Recipe, folder: Path, typed: Container[str] = (), only: Container[str] | None = None
) -> Recipe:
    """Paths are relative to `folder`. Those `typed` on the command line are relative to the current folder,
    unless they name an input that exists only beside the recipe."""
    values = {}
    inputs = inputs_of(recipe)
    for key, location in (inputs | {key: value_at(recipe, key) for key in OUTPUT_KEYS}).items():
        setting = ".".join(key.split(".")[:2])
        if location is None or is_remote(location) or (only is not None and setting not in only):
            continue
        location = location.removeprefix("file://")
        bases = [Path.cwd(), folder] if setting in typed else [folder]
        # A recipe written on Windows separates folders with backslashes.
        spellings = (location.replace("\\", "/"), location)
        candidates = [os.path.normpath(base / Path(text).expanduser()) for base in bases for text in spellings]
        existing = list(filter(os.path.exists, candidates)) if key in inputs else []
        is_path = existing or location.startswith((".", "/", "~")) or location.endswith((".safetensors", ".ckpt"))
        is_hub_id = key in MODEL_KEYS and not is_path
        values[key] = location if is_hub_id else (existing or candidates)[0]
    return with_values(recipe, values)
