"""Finds the model of `data.autocaption`, and refuses one that cannot caption. No weights are downloaded."""

from pathlib import Path

from trainer.errors import JobError
from trainer.models.vision_lm.architectures import PROCESSORS, is_multimodal
from trainer.recipe.paths import is_remote
from trainer.sources.base_models import BaseModel, find_model, is_hub_id
from trainer.sources.guard import Guard


def check_place(name: str, guard: Guard | None) -> None:
    """It reads nothing, so it can come before anything is stored."""
    if is_remote(name):
        raise JobError("recipe_invalid", "data.autocaption must be a model on the Hub or a folder, and not a URL")
    if guard and not is_hub_id(name):
        guard.check(name)


def find_captioner(name: str, scratch: Path) -> BaseModel:
    try:
        model = find_model(name, None, scratch, scratch)
        config = model.read_json("config.json") or {}
    except JobError as error:
        raise JobError(error.code, f"data.autocaption: {error.message}") from None
    if not (is_multimodal(config) and PROCESSORS[config["model_type"]]):
        known = ", ".join(kind for kind, processor in PROCESSORS.items() if processor)
        problem = f"data.autocaption needs a vision-language model, and {model.name} is none of these kinds: {known}"
        raise JobError("model_invalid", problem)
    return model
