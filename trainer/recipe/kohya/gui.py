"""Turns the file that kohya's GUI saves into the options that the GUI would run kohya with.

The file holds every field of every tab, those that the chosen model and method do not read included.
"""

import re
from typing import Any

from trainer.recipe.kohya.translation import is_off, is_zero, normalise, refusal, split_words

_OTHER_MODELS = ("sd3", "hunyuan_image", "anima", "lumina")
_OF_OTHER_MODELS = re.compile(
    r"(sd3|hunyuan|anima|lumina)_.*|clip_g.*|save_(clip|t5xxl)|pos_emb_random_crop_rate|t5xxl_(device|dtype)"
    r"|weighting_scheme"
)
_OF_FLUX = ("ae", "clip_l", "t5xxl", "t5xxl_lr", "split_mode", "fp8_base_unet", "model_type")
_DROPOUTS = ("rank_dropout", "module_dropout")
_BLOCKWISE = (
    *("down_lr_weight", "mid_lr_weight", "up_lr_weight", "block_lr_zero_threshold"),
    *("block_dims", "block_alphas", "conv_block_dims", "conv_block_alphas"),
)
_CONVOLUTIONS = ("conv_dim", "conv_alpha")
_LYCORIS = ("LyCORIS_preset", "use_tucker", "use_scalar", "dora_wd", "train_norm")
_FLUX_LAYERS = (
    *("img_attn_dim", "img_mlp_dim", "img_mod_dim", "txt_attn_dim", "txt_mlp_dim", "txt_mod_dim", "in_dims"),
    *("single_dim", "single_mod_dim", "train_double_block_indices", "train_single_block_indices"),
    *("train_t5xxl", "train_lora_ggpo"),
)
# Each type's module, and the fields that become its `network_args`.
_TYPES = {
    "Standard": ("networks.lora", (*_BLOCKWISE, *_DROPOUTS)),
    "Kohya LoCon": ("networks.lora", (*_CONVOLUTIONS, *_BLOCKWISE, *_DROPOUTS)),
    "LoCon": ("lycoris.kohya", (*_CONVOLUTIONS, *_LYCORIS, *_DROPOUTS)),
    "LyCORIS/LoCon": ("lycoris.kohya", (*_CONVOLUTIONS, *_LYCORIS, *_DROPOUTS)),
    "LyCORIS/LoHa": ("lycoris.kohya", (*_CONVOLUTIONS, *_LYCORIS, *_DROPOUTS)),
    "LyCORIS/LoKr": ("lycoris.kohya", (*_CONVOLUTIONS, *_LYCORIS, *_DROPOUTS, "factor", "use_cp", "decompose_both")),
    "Flux1": ("networks.lora_flux", (*_FLUX_LAYERS, *_DROPOUTS)),
}
_NETWORK_FIELDS = {
    *(name for _, names in _TYPES.values() for name in names),
    *("factor", "unit", "rescaled", "constrain", "decompose_both", "use_cp", "train_on_input", "bypass_mode"),
    *("rank_dropout_scale", "enable_all_linear", "split_qkv", "train_blocks", "ggpo_beta", "ggpo_sigma"),
    *("conv_dims", "conv_alphas"),
}


def from_gui(fields: dict[str, Any]) -> dict[str, Any]:
    """Options that are not the GUI's own pass through, so this suits a TOML file too."""
    # The presets hold an instruction in the place of each path.
    options = {
        name: value
        for name, value in fields.items()
        if not re.match(r"put (the full path|your image folder)", str(value))
    }
    if (kind := options.pop("LoRA_type", None)) is not None:
        options = _for_type(str(kind), options)
    return options | normalise(_flags(options.get("additional_parameters") or ""))


def _for_type(kind: str, fields: dict[str, Any]) -> dict[str, Any]:
    for model in _OTHER_MODELS:
        if not is_off(fields.get(f"{model}_checkbox")):
            raise refusal(f"the model family {model}", "docs/models.md lists the families.")
    if kind not in _TYPES:
        raise refusal(f"the method {kind}", "Choose the LoRA type Standard, Flux1, LoCon, LoKr or LoHa.")
    module, own_fields = _TYPES[kind]
    is_flux = kind == "Flux1" or not is_off(fields.get("flux1_checkbox"))
    options = {
        name: value
        for name, value in fields.items()
        if name not in _NETWORK_FIELDS and not _OF_OTHER_MODELS.fullmatch(name) and (is_flux or name not in _OF_FLUX)
    }
    arguments = [f"{name}={fields[name]}" for name in own_fields if not is_off(fields.get(name))]
    arguments += [f"algo={kind.removeprefix('LyCORIS/')}"] if kind.startswith("LyCORIS/") else []
    options |= {"network_module": module, "network_args": arguments}
    if options.get("lr_scheduler_num_cycles") == "":
        options["lr_scheduler_num_cycles"] = options.get("epoch")
    if is_zero(options.get("unet_lr")) and is_off(options.get("text_encoder_lr")):  # both then have the general rate
        options |= {"unet_lr": None, "text_encoder_lr": None}
    return options


def _flags(line: Any) -> dict[str, Any]:
    """`additional_parameters`, which win over the fields."""
    given: dict[str, list[str]] = {}
    values = given["additional_parameters"] = []  # what stands before the first flag
    for word in split_words("additional_parameters", line):
        if word.startswith("--"):
            name, equals, value = word.removeprefix("--").partition("=")
            values = given[name] = [value] if equals else []
        else:
            values.append(word)
    flags: dict[str, Any] = {"additional_parameters": given.pop("additional_parameters")}
    for name, values in given.items():
        if len(values) > 1 or name.endswith("_args"):
            flags[name] = values
        else:
            flags[name] = values[0] if values else True
    return flags
