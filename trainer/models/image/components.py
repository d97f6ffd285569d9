"""Loads one component of an image model: from a diffusers folder, a file of its own, or a single-file checkpoint."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import torch
from safetensors.torch import load_file

from trainer.compat import clip_from_original, t5_from_original, vae_from_original
from trainer.contracts.editions import EDITION, FIRST_EDITION
from trainer.errors import JobError
from trainer.models.base import loading, require_all, weights_variant
from trainer.models.stored_weights import keep_gradients, left_over, read_component, refuse_unused, sizes_of
from trainer.sources.single_file import DENOISER, is_harmless

_AROUND_CLIP = re.compile(r"^(conditioner\.embedders\.0|cond_stage_model)\.transformer\.")
_AROUND_VAE_LAYERS = re.compile(r"^(vae\.|first_stage_model\.)?((en|de)coder\.(?=(post_)?quant_conv))?")


class _Loaded(NamedTuple):
    """A model, with the names of the weights that its files lack and of the tensors that it did not take."""

    model: Any
    missing: Collection[str]
    unused: Collection[str]


def load_component(
    kind: Any, name: str, folder: Path, source: Path | None, dtype: torch.dtype, edition: int = EDITION
) -> Any:
    """`folder` holds the configurations that a bare file lacks."""
    with loading(name):
        if source and source.is_file():
            model, missing, unused = _from_file(kind, name, folder, source, dtype, edition)
        else:
            place = source if source and not (source / name).is_dir() else (source or folder) / name
            model, missing, unused = _pretrained(
                kind, place, dtype=dtype, variant=weights_variant(place), use_safetensors=True
            )
    require_all([*missing, *(key for key, value in model.named_parameters() if value.is_meta)], name)
    refuse_unused(unused, name, edition)
    keep_gradients(model, edition)
    return model.requires_grad_(False).eval()


def _from_file(kind: Any, name: str, folder: Path, path: Path, dtype: torch.dtype, edition: int) -> _Loaded:
    tensors = load_file(path) if edition == FIRST_EDITION else read_component(path, name, dtype)
    if name == "transformer":  # diffusers takes the prefix off for some classes only
        tensors = {key.removeprefix(DENOISER): tensor for key, tensor in tensors.items()}
    if kind.__name__ == "AutoencoderKLFlux2":
        return _flux2_vae(kind, kind.load_config(folder / name), tensors)
    place = {"config": str(folder), "subfolder": name, "local_files_only": True}
    is_diffusers = issubclass(kind, diffusers.ModelMixin)
    if is_diffusers and edition > FIRST_EDITION:  # with any extra, it takes its own layout for the original one
        tensors = {key: tensor for key, tensor in tensors.items() if not is_harmless(key)}
    offered = sizes_of(tensors)
    try:
        if is_diffusers:
            model = kind.from_single_file(tensors, dtype=dtype, **place)
        else:
            model = clip_from_original(kind, tensors, torch_dtype=dtype, **place) if "CLIP" in kind.__name__ else None
    except (NotImplementedError, IndexError) as error:  # it moves a weight that it never filled, or finds no blocks
        problem = f"The file of {name} lacks weights that its configuration calls for. Check model.config."
        raise JobError("model_invalid", problem) from error
    if model is not None:
        return _Loaded(model, [], left_over(offered, model) if edition > FIRST_EDITION else [])
    if "T5" in kind.__name__:
        tensors = t5_from_original(tensors)
    else:
        tensors = {_AROUND_CLIP.sub("", key): tensor for key, tensor in tensors.items()}
    config = kind.config_class.from_pretrained(folder / name)
    return _pretrained(kind, None, config=config, state_dict=tensors, dtype=dtype)


def _flux2_vae(kind: Any, config: dict[str, Any], tensors: dict[str, torch.Tensor]) -> _Loaded:
    """In fp32. diffusers reads no single file of it, whose original layout has `quant_conv` within the encoder."""
    tensors = {_AROUND_VAE_LAYERS.sub("", key): tensor for key, tensor in tensors.items()}
    offered, model = sizes_of(tensors), kind.from_config(config)
    if any(key.startswith("encoder.down.") for key in tensors):
        statistics = {key: tensor for key, tensor in tensors.items() if key.startswith("bn.")}
        tensors = vae_from_original(tensors, config) | statistics
    report = model.load_state_dict(tensors, strict=False)
    return _Loaded(model, report.missing_keys, report.unexpected_keys or left_over(offered, model))


def _pretrained(kind: Any, place: Path | None, **options: Any) -> _Loaded:
    model, report = kind.from_pretrained(place, output_loading_info=True, **options)
    return _Loaded(model, report["missing_keys"], report["unexpected_keys"])
