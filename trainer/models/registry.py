"""The model families, and how a model's is found. Nothing here imports torch."""

from collections.abc import Collection, Mapping
from typing import Any

from trainer.datasets.kind import DataKind
from trainer.errors import JobError, listing
from trainer.models.causal_lm.spec import CausalLMSpec
from trainer.models.chroma.spec import ChromaSpec
from trainer.models.flux.spec import FluxSpec
from trainer.models.flux2.spec import Flux2DevSpec, Flux2KleinSpec
from trainer.models.flux_kontext.spec import FluxKontextSpec
from trainer.models.pixel_diffusion.spec import PixelDiffusionSpec
from trainer.models.qwen_image.spec import QwenImageSpec
from trainer.models.qwen_image_edit.spec import QwenImageEditPlusSpec, QwenImageEditSpec
from trainer.models.sdxl.spec import StableDiffusionXLSpec
from trainer.models.spec import FamilySpec, ModelFiles
from trainer.models.stable_diffusion.spec import StableDiffusionSpec
from trainer.models.vision_lm.spec import VisionLMSpec
from trainer.models.wan.spec import WAN_SPECS
from trainer.models.z_image.spec import ZImageSpec
from trainer.recipe.rules import given_settings
from trainer.recipe.schema import Recipe

# Detection asks the last first, since a newer family often bears the marks of an older one too.
_SPECS: list[FamilySpec] = [
    CausalLMSpec(),
    StableDiffusionSpec(),
    StableDiffusionXLSpec(),
    FluxSpec(),
    QwenImageSpec(),
    ZImageSpec(),
    FluxKontextSpec(),
    QwenImageEditSpec(),
    QwenImageEditPlusSpec(),
    VisionLMSpec(),
    ChromaSpec(),
    Flux2DevSpec(),
    Flux2KleinSpec(),
    PixelDiffusionSpec(),
    *WAN_SPECS,
]
FAMILIES = {spec.name: spec for spec in _SPECS}

# One template for several families may hold these, as it may those under `samples`, so they only cause a warning.
_TOLERATED = ("data.caption", "data.resolution", "data.max_length")


def detect_family(model: ModelFiles, data_kind: DataKind) -> FamilySpec:
    specs = list(reversed(FAMILIES.values()))
    likely = [spec for spec in specs if spec.data_kind.includes(data_kind)]
    # The likelier file is read first: each one that a hub model turns out not to have costs a request.
    files = dict.fromkeys(spec.config_file for spec in [*likely, *specs])
    config: dict[str, Any] = next(filter(None, map(model.read_json, files)), {})
    for spec in likely:
        if spec.recognises(config):
            return spec
    for spec in specs:
        if spec.recognises(config):
            problem = f"{model.name} trains on {spec.data_kind.name}, and the data holds {data_kind.name}"
            raise JobError("data_invalid", problem)
    supported = f"The supported families are {', '.join(FAMILIES)}."
    raise JobError("model_invalid", f"{model.name} is a {_architecture(config)}. {supported}")


def usual_config(tensor_names: Collection[str], shown: str, edits: bool = False) -> str:
    """The hub repository that has the configurations and tokenizers which a single-file checkpoint lacks.

    An editing model's tensors may be those of a plain one, so `edits` says whether the job has control images.
    """
    if any("lora_" in name for name in tensor_names):
        raise JobError("model_invalid", f"{shown} is an adapter, not a base model. It belongs in lora.init_from.")
    for spec in reversed(FAMILIES.values()):
        if (edits or not spec.needs_controls) and (repository := spec.usual_config(tensor_names)):
            return repository
    raise JobError("model_invalid", f"{shown} is no image model that is known here. Give the model's folder.")


def check_settings(family: FamilySpec, recipe: Recipe) -> list[str]:
    """Refuses the settings that would do nothing for this family, or returns a warning for those that are tolerated.

    Only a job that is not frozen yet is checked, so a stricter rule never keeps a stored job from resuming.
    """
    of_others = {key for spec in FAMILIES.values() for key in spec.settings} - family.settings
    idle = [key for key in given_settings(recipe) if key in of_others]
    if refused := [key for key in idle if key not in _TOLERATED and not key.startswith("samples.")]:
        raise JobError("recipe_invalid", listing(f"These settings do not apply to a {family.name} model", refused))
    return [f"{key} does nothing for a {family.name} model" for key in idle]


def _architecture(config: Mapping[str, Any]) -> str:
    return config.get("_class_name") or ", ".join(config.get("architectures") or ["model of unknown kind"])
