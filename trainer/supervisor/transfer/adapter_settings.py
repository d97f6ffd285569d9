"""The settings that `lora.init_from` decides, and what is said of a job's adapters before it starts."""

import logging
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.adapters.lycoris.spec import split_side
from trainer.adapters.targets import shortest_endings
from trainer.errors import JobError, describe
from trainer.files import ASSISTANT
from trainer.models.spec import FamilySpec
from trainer.recipe.paths import value_at
from trainer.recipe.schema import Lora, Recipe
from trainer.sources.adapter_headers import Contents, hub_contents, is_of_experts, read_contents
from trainer.sources.base_models import BaseModel
from trainer.sources.hub import split_file
from trainer.sources.starting_adapters import staged_contents, starting_rank
from trainer.supervisor.transfer.adapter_fit import misfit, spelling, stored_layers

_OF_TEXT_ENCODERS = ("text_encoder", "lora_te")

log = logging.getLogger(__name__)


def check_adapters(recipe: Recipe, family: FamilySpec, layout: BaseModel, models: Mapping[str, BaseModel]) -> list[str]:
    """Returns warnings. `models` are by their settings."""
    warnings, name, lora = [], models["model.name"].name, recipe.lora
    if assistant := models.get(f"model.{ASSISTANT}"):
        _check_assistant(assistant, recipe, family, layout)
    elif family.is_distilled(layout, name):
        warnings.append(
            f"{name} is distilled to a few steps, and training undoes that, so its pictures will blur. "
            "Set model.assistant_adapter, or train on the undistilled model."
        )
    is_of_text = family.predicts == "tokens"
    if lora.dora and is_of_text:
        warnings.append("vLLM refuses a DoRA adapter. To serve this one there, `train-lora merge` it first.")
    elif lora.dora:
        warnings.append("A1111 applies a DoRA file wrongly, since it scales a weight's inputs and not its outputs.")
    if lora.method != "lora" and is_of_text:
        warnings.append(f"vLLM and llama.cpp load no {lora.method} adapter. For them, `train-lora merge` it first.")
    return warnings


def settings_from_file(folder: Path, recipe: Recipe, family: FamilySpec, layout: BaseModel) -> dict[str, Any]:
    """Those that the recipe leaves open. A file that fits the recipe as it stands decides nothing."""
    file, lora = staged_contents(folder), recipe.lora
    if problem := misfit(file, recipe, family, layout):
        raise JobError("recipe_invalid", f"lora.init_from {problem}")
    rank = starting_rank(file, lora)
    found: dict[str, Any] = {"lora.rank": rank} if rank != lora.rank else {}
    if lora.leaves_to_file("text_encoder") and any(it.stem.startswith(_OF_TEXT_ENCODERS) for it in file.layers):
        found |= {"lora.text_encoder": True} if "lora.text_encoder" in family.settings else {}
    if lora.method == "lokr" and not lora.factor and (factor := _factor(file)):
        found["lora.factor"] = factor
    if lora.targets == "auto":
        has_wide = any(layer.is_wide for layer in file.layers) and "lora.conv_rank" in family.settings
        if has_wide and not lora.conv_rank:
            whole = max(rank, file.whole_rank(wide=True))
            found["lora.conv_rank"] = conv_rank = min(file.ranks(wide=True), default=whole)
            found |= {"lora.conv_alpha": _alpha(file.scale(wide=True), conv_rank, lora)}
        found |= _targets(file, recipe, family, layout, has_wide or bool(lora.conv_rank), must_differ=not found)
    if found:
        found["lora.alpha"] = _alpha(file.scale(wide=False), rank, lora)
    return {key: value for key, value in found.items() if not (key.endswith("alpha") and value_at(recipe, key))}


def _check_assistant(model: BaseModel, recipe: Recipe, family: FamilySpec, layout: BaseModel) -> None:
    if model.file:
        file = read_contents(model.file, {})
    elif on_the_hub := split_file(model.name):
        try:
            file = hub_contents(*on_the_hub, model.identity)
        except Exception as error:  # the worker, whose download outlasts an outage, judges the file in any case
            log.warning("The start of %s cannot be read, so it is checked later: %s", model.name, describe(error))
            return
    else:
        advice = "On the hub, that is owner/repo/file.safetensors."
        raise JobError("model_invalid", f"model.assistant_adapter must be one .safetensors file. {advice}")
    if file.method != "lora":
        raise JobError("model_invalid", f"model.assistant_adapter ({model.name}) holds no LoRA")
    if problem := misfit(file, recipe, family, layout):
        raise JobError("model_invalid", f"model.assistant_adapter {problem}")


def _alpha(scale: float, rank: int, lora: Lora) -> float:
    """The one that gives the file's scale."""
    if not 0 < scale < math.inf:
        raise JobError("recipe_invalid", "The alpha of lora.init_from is no positive number")
    return round(scale * (math.sqrt(rank) if lora.rslora else rank), 9)


def _factor(file: Contents) -> int | None:
    """The `lora.factor` that splits the layers as the file does."""
    splits = set()
    for stem in (layer.stem for layer in file.layers if not layer.is_wide):
        second = file.shapes.get(f"{stem}.lokr_w2") or file.shapes.get(f"{stem}.lokr_w2_a", [0])[:1]
        splits |= set(zip(file.shapes.get(f"{stem}.lokr_w1", ()), second, strict=False))
    factors = [None, *sorted({first for first, _ in splits})]
    return next((it for it in factors if all(split_side(a * b, it) == (a, b) for a, b in splits)), None)


def _targets(
    file: Contents, recipe: Recipe, family: FamilySpec, layout: BaseModel, convolutions: bool, must_differ: bool
) -> dict[str, list[str]]:
    """With `must_differ`, only a file that has a layer beyond the default ones decides them."""
    main, stem = next(iter(family.adapted_models(recipe).items()))
    stems = [layer.stem for layer in file.layers if not layer.stem.startswith(_OF_TEXT_ENCODERS)]
    experts = list(file.config.get("target_parameters") or ()) if any(map(is_of_experts, stems)) else []
    stems = [name for name in stems if not is_of_experts(name)]
    own = [match[1] for name in stems if (match := re.fullmatch(rf"(?:base_model\.model|{main}(?:_2)?)\.(.+)", name))]
    if must_differ and not experts and all(family.is_default_target(f"{main}.{path}", convolutions) for path in own):
        return {}
    layers = list(stored_layers(layout, stem))
    spelt = {path.replace(".", "_"): path for path in layers}
    paths = own or [spelt.get(spelling(name), "") for name in stems]
    usual = {path for path in layers if family.is_default_target(f"{main}.{path}", convolutions)}
    if not all(paths) or not (paths or experts) or (set(paths) == usual and not experts):
        return {}  # only the worker knows the names of a model's original code
    # A path that the model's files spell otherwise is given whole.
    endings = shortest_endings(paths, layers) if set(paths) <= set(layers) else sorted(set(paths))
    return {"lora.targets": [*endings, *experts]}
