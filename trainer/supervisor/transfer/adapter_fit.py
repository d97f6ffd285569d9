"""Tells from headers alone that an adapter's file is for another model. What they do not show, the worker judges."""

import re

from trainer.models.image.spec import ImageSpec
from trainer.models.spec import FamilySpec, Shapes
from trainer.recipe.schema import Recipe
from trainer.sources.adapter_headers import Contents
from trainer.sources.base_models import BaseModel

_DENOISERS = ("unet", "transformer", "transformer_2")  # as diffusers' files begin their names


def misfit(file: Contents, recipe: Recipe, family: FamilySpec, layout: BaseModel) -> str | None:
    """The rest of a sentence about the file. A language model may rename its layers as it loads, so it passes."""
    if not isinstance(family, ImageSpec):
        return None
    mains = {part.name: part.stem for part in family.parts(recipe) if part.role == "main"}
    if len(mains) > 1 and not all(layer.stem.partition(".")[0] in mains for layer in file.layers):
        problem = "does not say which of the model's two experts its layers are for"
        return f"{problem}. Give a file that holds both, such as a job's pytorch_lora_weights.safetensors."
    layers = stored_layers(layout, mains[family.denoiser])
    spelt = {path.replace(".", "_"): path for path in layers}
    for layer in file.layers:
        model, _, path = layer.stem.partition(".")
        if model not in _DENOISERS:
            path = spelt.get(spelling(layer.stem), "")
        elif model not in mains or (layers and path not in layers):
            return f"is for another model: {layout.name} has no layer {layer.stem}"
        if layer.inputs and path in layers and layer.inputs != layers[path][1]:
            return f"is for another model: its {path} has {layer.inputs} inputs, and not {layers[path][1]}"
    return None


def stored_layers(layout: BaseModel, stem: str) -> Shapes:
    """The shapes of a model's matrices and kernels, by their layers' paths."""
    try:
        shapes = layout.shapes(stem).items()
    except OSError:  # a single file's configuration has no weights
        return {}
    return {key.removesuffix(".weight"): shape for key, shape in shapes if key.endswith(".weight") and len(shape) > 1}


def spelling(stem: str) -> str:
    """A layer's name in kohya's, LyCORIS's or ai-toolkit's file, without its prefix and with no dots."""
    return re.sub(r"^(lora_unet|lycoris|diffusion_model)_", "", stem.replace(".", "_"))
