"""Whether a recipe's model trains on clips, and at what rate and lengths. Data with a video in it is read by that."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import httpx

from trainer.datasets.clips.kind import Clips
from trainer.datasets.kind import Timing
from trainer.errors import JobError
from trainer.models.registry import FAMILIES, usual_config
from trainer.models.spec import FamilySpec
from trainer.recipe.paths import is_remote
from trainer.recipe.schema import Data, Recipe
from trainer.sources.base_models import BaseModel, find_model
from trainer.sources.guard import Guard
from trainer.sources.peek import peek
from trainer.sources.single_file import tensor_names


def timing_of(family: FamilySpec, data: Data, defaults: Mapping[str, Any]) -> Timing | None:
    if not isinstance(family.data_kind, Clips):
        return None
    return _timing(data.fps or defaults["data.fps"], data.frames or defaults["data.frames"])


def look_up_timing(recipe: Recipe, scratch: Path, guard: Guard | None) -> Timing | None:
    """From the model's configuration; no weights are downloaded. None also for a model that cannot be seen into."""
    if recipe.data.fps and recipe.data.frames:  # any other model refuses these
        return _timing(recipe.data.fps, recipe.data.frames)
    layout, marks = _glance_at(recipe.model.name, recipe.model.revision, scratch, guard)
    if marks:
        layout, _ = _glance_at(recipe.model.config or usual_config(marks, "model.name"), None, scratch, guard)
    for family in reversed(FAMILIES.values()):
        takes_clips = isinstance(family.data_kind, Clips)
        if takes_clips and layout and family.recognises(layout.read_json(family.config_file) or {}):
            return timing_of(family, recipe.data, family.defaults(layout, 1, marks))
    return None


def _glance_at(
    name: str, revision: str | None, scratch: Path, guard: Guard | None
) -> tuple[BaseModel | None, tuple[str, ...]]:
    """The model, and its tensors' names if it is a single file."""
    if not is_remote(name):
        model = find_model(name, revision, scratch, scratch, guard=guard)
        return model, tuple(tensor_names(model.file, model.name)) if model.file else ()
    try:
        glimpse = peek(name, guard)
    except (httpx.HTTPError, ValueError, JobError):  # downloading it will say what is wrong
        return None, ()
    return glimpse.folder, glimpse.tensor_names


def _timing(fps: float, frames: int | list[int]) -> Timing:
    return Timing(float(fps), tuple(sorted({frames} if isinstance(frames, int) else set(frames))))
