"""Which settings decide the adapter, and so may not change under one job id."""

from typing import Any

from trainer.recipe.load import setting_keys
from trainer.recipe.paths import INPUT_KEYS, value_at
from trainer.recipe.schema import Recipe

_OPERATIONAL = (
    "train.micro_batch_size",
    "train.gradient_checkpointing",
    "train.deterministic",
    "train.compile",
    "train.validation_steps",
    "train.processes",
    "train.nodes",
    "train.rendezvous",
)
# Inputs are compared by content, not by where they are.
TRAINING_KEYS = tuple(
    key
    for key in setting_keys()
    if key.startswith(("data.", "lora.", "train.")) and key not in (*_OPERATIONAL, *INPUT_KEYS, "data.subsets")
)
DEFAULTS = Recipe.model_validate({"model": {"name": "-"}, "data": {"source": "-"}})


def training_settings(recipe: Recipe) -> dict[str, Any]:
    """Only what differs from the defaults, so that a setting added by a later release changes no job's id."""
    given = given_settings(recipe)
    return {key: value_at(recipe, key) for key in _training_keys(recipe) if key in given}


def given_settings(recipe: Recipe) -> list[str]:
    return [key for key in setting_keys() if value_at(recipe, key) != value_at(DEFAULTS, key)]


def data_shape(recipe: Recipe) -> list[object]:
    """The settings that decide the frozen dataset and are no training settings of their own."""
    data = recipe.data
    held_out = data.validation if isinstance(data.validation, float) else None
    return [held_out, [(s.repeats, s.caption, s.regularisation, s.masks == "alpha") for s in data.all_subsets]]


def _training_keys(recipe: Recipe) -> tuple[str, ...]:
    return (*TRAINING_KEYS, "train.validation_steps") if recipe.train.patience else TRAINING_KEYS


def changed_settings(asked: Recipe, stored: Recipe, resolved: dict[str, Any]) -> list[str]:
    """Spelling out a default that the stored job resolved for itself is no change."""
    changes = []
    for key in _training_keys(stored):
        before, now = value_at(stored, key), value_at(asked, key)
        if now != before and now != resolved.get(key, before):
            changes.append(f"{key} was {resolved.get(key, before)!r}, now {'unset' if now is None else repr(now)}")
    return changes
