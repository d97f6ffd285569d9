"""Refuses weights that would be loaded wrongly, as far as headers and configurations show it. It imports no torch."""

import math
from collections.abc import Collection, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from trainer.adapters.peft_rules import check_targets
from trainer.errors import JobError
from trainer.models.image.spec import ImageSpec
from trainer.models.spec import FamilySpec, ModelFiles
from trainer.recipe.schema import Recipe
from trainer.sources.single_file import (
    ABOUT_SCALING,
    DENOISER,
    WEIGHT_SCALES,
    Stored,
    components_in,
    declared_formats,
    is_harmless,
    names_of,
    read_header,
)

WIDENED = ("fp8", "mxfp4")  # the methods of quantising a language model that loading undoes
FP8_FORMATS = ("float8_e4m3fn", "float8_e5m2")
_FLOATS = ("F64", "F32", "F16", "BF16", "F8_E4M3", "F8_E5M2")
_ORDINARY_BASE = "Use the model in bf16 or fp16, and set train.quantize to save memory."
# How the names of weights begin, in the original layout and in diffusers'. The worker judges the classes not listed.
_TOP_LEVELS = {
    "UNet2DConditionModel": "input_blocks middle_block output_blocks time_embed label_emb out conv_in down_blocks "
    "mid_block up_blocks time_embedding add_embedding class_embedding conv_norm_out conv_out",
    "FluxTransformer2DModel": "double_blocks single_blocks img_in txt_in time_in vector_in guidance_in final_layer "
    "transformer_blocks single_transformer_blocks x_embedder context_embedder time_text_embed norm_out proj_out",
    "Flux2Transformer2DModel": "double_blocks single_blocks img_in txt_in time_in guidance_in final_layer "
    "double_stream_modulation_img double_stream_modulation_txt single_stream_modulation transformer_blocks "
    "single_transformer_blocks x_embedder context_embedder time_guidance_embed norm_out proj_out",
    "ChromaTransformer2DModel": "double_blocks single_blocks img_in txt_in final_layer distilled_guidance_layer "
    "transformer_blocks single_transformer_blocks x_embedder context_embedder proj_out",
    "QwenImageTransformer2DModel": "transformer_blocks img_in txt_in txt_norm time_text_embed norm_out proj_out",
    "ZImageTransformer2DModel": "layers noise_refiner context_refiner t_embedder cap_embedder x_embedder final_layer "
    "all_x_embedder all_final_layer x_pad_token cap_pad_token",
    "AutoencoderKL": "encoder decoder quant_conv post_quant_conv",
    "T5EncoderModel": "encoder shared",
    "Mistral3ForConditionalGeneration": "language_model vision_tower multi_modal_projector",
}
_WRAPPERS = (DENOISER, "first_stage_model.", "vae.", "text_encoders.t5xxl.transformer.")


class Weights(ModelFiles, Protocol):
    """A model, or a component of one."""

    @property
    def folder(self) -> Path | None: ...

    @property
    def file(self) -> Path | None: ...


def check_weights(family: FamilySpec, recipe: Recipe, models: Mapping[str, Weights]) -> None:
    """`models` are by their settings, such as `model.vae`."""
    main = models["model.name"]
    if not isinstance(family, ImageSpec):
        config = main.read_json(family.config_file) or {}
        _check_config(config, main.name, bool(recipe.train.quantize), WIDENED)
        check_targets(config, recipe.lora)
        return
    bundled = components_in(read_header(main.file, main.name)) if main.file else []
    for component, kind in family.components.items():
        holder = main if component in bundled else models.get("model.config", main)
        model = models.get(f"model.{component}", holder)
        if model.file:
            _check_file(model.file, model.name, component, kind.partition(":")[2])
        else:
            quantises = bool(recipe.train.quantize) and component == family.denoiser
            _check_folder(model, component, quantises, stands_alone=model is not holder)
    if main.file and "model.text_encoder" not in models:
        names = read_header(main.file, main.name)
        known = {name for part in bundled if part in family.components for name in names_of(part, names)}
        _refuse_ignored(main.name, [name for name in names if name not in known], "Give it as model.text_encoder.")


def quantisation_of(config: Mapping[str, Any]) -> str | None:
    """The method by which a model's files were quantised, if they were."""
    about = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    if not isinstance(about := about or config.get("quantization"), dict):
        return None
    if about.get("load_in_4bit") or about.get("load_in_8bit"):
        return "bitsandbytes"
    return str(about.get("quant_method") or "an unnamed method")


def _check_config(config: Mapping[str, Any], shown: str, quantises: bool, widened: Collection[str] = ()) -> None:
    method = quantisation_of(config)
    if method is None or method in widened:
        return
    if method != "bitsandbytes":
        raise JobError(
            "model_invalid", f"{shown} is already quantised ({method}), which cannot be trained. {_ORDINARY_BASE}"
        )
    if quantises:
        advice = "Leave train.quantize out, or use the model in bf16 or fp16."
        raise JobError("model_invalid", f"{shown} is already quantised (bitsandbytes). {advice}")
    if not find_spec("bitsandbytes"):
        raise JobError("setup_invalid", f"{shown} needs bitsandbytes: install train-lora's `optimizers` extra")


def _check_folder(model: Weights, component: str, quantises: bool, stands_alone: bool) -> None:
    config, inside = model.read_json("config.json") if stands_alone else None, ""
    if config is None:
        config, inside = model.read_json(f"{component}/config.json"), component
    _check_config(config or {}, f"The {component} of {model.name}", quantises)
    for path in sorted((model.folder / inside).glob("*.safetensors")) if model.folder else ():
        if path.name.startswith(("model", "diffusion_pytorch_model")):
            scales = [name for name in read_header(path, path.name) if name.rpartition(".")[2] in WEIGHT_SCALES]
            setting = "name" if component in ("unet", "transformer") else component
            advice = f"Scales are applied to a single file: give it as model.{setting}."
            _refuse_ignored(f"{component}/{path.name} of {model.name}", scales, advice)


def _check_file(path: Path, shown: str, component: str, kind: str) -> None:
    whole = read_header(path, shown)
    header = {name: whole[name] for name in names_of(component, whole)}
    if problem := _quantisation_problem(header, declared_formats(path, shown)):
        advice = "Use a file in bf16, fp16, fp8 or ComfyUI's scaled fp8."
        raise JobError("model_invalid", f"{shown} is quantised in a way that is not read: {problem}. {advice}")
    weights = [name for name in header if name.rpartition(".")[2] not in (*WEIGHT_SCALES, *ABOUT_SCALING)]
    foreign = [name for name in weights if math.prod(header[name].shape) and _is_foreign(name, kind)]
    if len(foreign) == len(weights):
        raise JobError("model_invalid", f"{shown} lacks the weights of the {component}, a {kind}")
    _refuse_ignored(shown, foreign, f"They are no part of a {kind}.")


def _quantisation_problem(header: Mapping[str, Stored], formats: Mapping[str, Mapping[str, Any]]) -> str | None:
    scaled = set()
    for name, (_, shape) in header.items():
        layer, _, last = name.rpartition(".")
        if last in ("weight_scale_2", "pre_quant_scale", "weight_scale_inv", "qweight", "absmax", "SCB"):
            return f"it has {name}"
        if last not in WEIGHT_SCALES:
            continue
        if layer in scaled or (weight := header.get(f"{layer}.weight")) is None:
            return f"{name} is the scale of no weight"
        if header[name].dtype not in _FLOATS or (math.prod(shape) != 1 and not _is_by_row(shape, weight.shape)):
            return f"{name} is neither one number nor one for each row"
        scaled.add(layer)
    for name, (dtype, _) in header.items():
        if not name.endswith(".weight"):
            continue
        declared = format_of(layer := name.removesuffix(".weight"), formats)
        if declared and not str(declared.get("format")).startswith(FP8_FORMATS):
            return f"{layer} is in {declared.get('format')}"
        if dtype not in _FLOATS and not (dtype == "U8" and declared and layer in scaled):
            return f"{name} is stored as {dtype}"
    return None


def format_of(layer: str, formats: Mapping[str, Mapping[str, Any]]) -> Mapping[str, Any]:
    """The metadata may name a layer without the checkpoint's prefix."""
    return formats.get(layer) or formats.get(layer.removeprefix(DENOISER)) or {}


def _is_by_row(scale: list[int], weight: list[int]) -> bool:
    return scale[:1] == weight[:1] and math.prod(scale[1:]) == 1


def _is_foreign(name: str, kind: str) -> bool:
    if kind not in _TOP_LEVELS:
        return False
    inner = next((name.removeprefix(start) for start in _WRAPPERS if name.startswith(start)), name)
    top, last = inner.partition(".")[0], inner.rpartition(".")[2]
    return top not in _TOP_LEVELS[kind].split() or last not in (top, "weight", "bias", "scale") or "lora_" in inner


def _refuse_ignored(shown: str, names: Collection[str], advice: str) -> None:
    if ignored := sorted(name for name in names if not is_harmless(name)):
        some = ", ".join(ignored[:3])
        raise JobError(
            "model_invalid", f"{shown} has {len(ignored)} tensors that would be ignored, such as {some}. {advice}"
        )
