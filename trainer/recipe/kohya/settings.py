"""kohya's options for the model, the network, the captions and the loss."""

import math
import re
from pathlib import PureWindowsPath
from typing import Any

from trainer.recipe.kohya.translation import Translation, is_off, is_zero, refusal
from trainer.recipe.schema import MOST_RANK

# Option: our setting, and kohya's default where it is not ours.
_RENAMED: dict[str, tuple[str, Any]] = {
    "pretrained_model_name_or_path": ("model.name", None),
    "vae": ("model.vae", None),
    "ae": ("model.vae", None),
    "clip_l": ("model.text_encoder", None),
    "t5xxl": ("model.text_encoder_2", None),
    "network_dim": ("lora.rank", 4),
    "network_dropout": ("lora.dropout", None),
    "network_weights": ("lora.init_from", None),
    "flip_aug": ("data.flip", None),
    "shuffle_caption": ("data.shuffle_tags", None),
    "keep_tokens": ("data.keep_tags", None),
    "caption_dropout_rate": ("data.caption_dropout", None),
    "caption_tag_dropout_rate": ("data.tag_dropout", None),
    "caption_prefix": ("data.caption_prefix", None),
    "caption_suffix": ("data.caption_suffix", None),
    "validation_split": ("data.validation", None),
    "validate_every_n_steps": ("train.validation_steps", None),
    "seed": ("train.seed", None),
    "gradient_checkpointing": ("train.gradient_checkpointing", None),
    "output_dir": ("output", None),
}
_LORA_MODULES = ("networks.lora", "networks.lora_flux")
# What kohya reads for one kind of model only.
_OF_UNETS = (
    *("noise_offset", "noise_offset_type", "noise_offset_random_strength", "adaptive_noise_scale"),
    *("multires_noise_iterations", "min_snr_gamma", "debiased_estimation_loss", "v_pred_like_loss"),
    *("scale_v_pred_loss_like_noise_pred", "v_parameterization", "zero_terminal_snr", "min_timestep", "max_timestep"),
    *("max_token_length", "clip_skip"),
)
_OF_FLOW_MODELS = (
    *("timestep_sampling", "model_prediction_type", "discrete_flow_shift", "guidance_scale", "sigmoid_scale"),
    *("t5xxl_max_token_length", "apply_t5_attn_mask", "weighting_scheme"),
)


def require_network(job: Translation) -> None:
    """Call it with the options of a training config, before those of the dataset are added."""
    has_network = any(name.startswith("network_") and not is_off(value) for name, value in job.options.items())
    # A file without a rate is only a part of the options, and the network may be in the rest.
    is_whole = any(name.startswith(("learning_rate", "train_text_encoder", "token_string")) for name in job.options)
    if is_whole and not has_network and "lora.rank" not in job.overrides:
        raise refusal(
            "a full fine-tune or an embedding (it has no network_module)",
            "If kohya got the network on its command line, add it to the config, or pass --set lora.rank=N.",
        )


def translate_settings(job: Translation) -> None:
    module = str(job.take("network_module", "networks.lora"))
    is_flux = "flux" in module or not all(is_off(job.options.get(name)) for name in ("t5xxl", "flux1_checkbox"))
    is_chroma = job.options.get("model_type") == "chroma"
    is_flux = is_flux or is_chroma
    _translate_network(job, module, is_flux)
    if is_flux:
        _translate_flux(job)
    else:
        _translate_unet(job)
    if is_chroma:
        _translate_chroma(job)
    _translate_buckets(job)

    for option, (key, default) in _RENAMED.items():
        job.set(key, job.take(option, default))
    job.set("lora.alpha", job.settings["lora.rank"] if is_zero(job.options.get("network_alpha")) else 1)
    job.set("lora.alpha", job.take("network_alpha"))
    if dropout := job.settings.get("lora.dropout"):
        job.cannot_honour("network_dropout", dropout, "dropout is on the adapter's input, not between its halves")
    if job.settings.get("lora.method") == "lokr":
        _limit_ranks(job)
    if job.take("dim_from_weights") and "lora.init_from" in job.settings:
        for name in ("rank", "alpha", "conv_rank", "conv_alpha"):
            job.settings.pop(f"lora.{name}", None)
    if (precision := job.take("save_precision")) in ("fp16", "bf16"):
        job.set("lora.save_precision", precision)
    if name := job.take("output_name"):
        job.set("job_id", re.sub(r"[^A-Za-z0-9_-]+", "-", str(name)).strip("-_")[:128] or None)
    if repository := job.take("huggingface_repo_id"):
        job.cannot_honour("huggingface_repo_id", repository, "to upload the adapter, set hub.repo")
    job.set("train.precision", str(job.take("mixed_precision", "no")).replace("no", "fp32"))
    fp8_everywhere, fp8_in_unet = job.take("fp8_base"), job.take("fp8_base_unet")
    if fp8_everywhere or fp8_in_unet:
        job.set("train.quantize", "fp8")
    for option in ("max_grad_norm", "prior_loss_weight"):  # 0 means 0 here
        if (value := job.options.pop(option, None)) not in (None, "", 1, "1"):
            job.set(f"train.{option}", value)


def _translate_network(job: Translation, module: str, is_flux: bool) -> None:
    given = job.arguments("network_args")
    if module == "lycoris.kohya":
        if (method := given.pop("algo", "lora").lower()) not in ("lora", "locon", "lokr", "loha"):
            raise refusal(f"the LyCORIS method {method}", "LoRA, LoCon, DoRA, LoKr and LoHa can be imported.")
        preset = given.pop("preset", None) or given.pop("LyCORIS_preset", "full")
        job.cannot_honour("network_args: preset", preset, "the layers are those of kohya's own LoRA, not LyCORIS's")
        if method in ("lokr", "loha"):
            job.set("lora.method", method)
        else:
            job.set("lora.dora", None if is_off(given.pop("dora_wd", None)) else True)
        if method == "lokr":
            job.set("lora.factor", None if (factor := given.pop("factor", "-1")) in ("-1", "0") else factor)
            if not is_off(given.pop("full_matrix", None)):
                job.options["network_dim"] = given["conv_dim"] = MOST_RANK
        given = {"conv_dim": job.options.get("network_dim"), "conv_alpha": job.options.get("network_alpha")} | given
    elif module not in _LORA_MODULES:
        raise refusal(f"the network {module}", f"The modules {' and '.join(_LORA_MODULES)} can be imported.")
    rank, alpha = given.pop("conv_dim", None), given.pop("conv_alpha", None)
    if not (is_off(rank) or is_flux):
        job.set("lora.conv_rank", rank)
        job.set("lora.conv_alpha", alpha or 1)
    job.cannot_honour_arguments("network_args", {name: value for name, value in given.items() if not is_off(value)})


def _limit_ranks(job: Translation) -> None:
    """A huge rank is the usual way to ask LoKr for whole matrices, to which alpha does not apply."""
    for kind in ("lora.", "lora.conv_"):
        if (rank := str(job.settings.get(f"{kind}rank"))).isdecimal() and int(rank) >= MOST_RANK:
            job.settings |= {f"{kind}rank": MOST_RANK, f"{kind}alpha": MOST_RANK}


def _translate_chroma(job: Translation) -> None:
    """It has no CLIP and takes no guidance, and T5's padding is always masked."""
    job.drop("model_type", "clip_l", "apply_t5_attn_mask")
    job.set("model.text_encoder", job.take("t5xxl"))
    job.options["network_train_unet_only"] = True
    del job.settings["train.guidance"]


def _translate_unet(job: Translation) -> None:
    job.drop(*_OF_FLOW_MODELS)
    # The GUI has one kind of noise at a time.
    kind_of_noise = job.take("noise_offset_type")
    if kind_of_noise == "Original":
        job.drop("multires_noise_iterations")
    if kind_of_noise == "Multires" or is_off(job.options.get("noise_offset")):
        job.drop("noise_offset", "noise_offset_random_strength", "adaptive_noise_scale")
    for option in ("noise_offset", "min_snr_gamma", "zero_terminal_snr"):
        job.set(f"train.{option}", job.take(option))
    if job.take("v_parameterization"):
        job.set("train.prediction", "v_prediction")
    if (steps := [job.number("min_timestep"), job.number("max_timestep", 1000)]) != [0, 1000]:
        job.set("train.timestep_range", steps)
    job.set("data.caption_tokens", tokens if (tokens := job.number("max_token_length")) > 75 else None)

    model = job.overrides.get("model.name") or job.options.get("pretrained_model_name_or_path")
    is_xl = job.take("sdxl") or re.search("xl|pony|illustrious|noob", PureWindowsPath(str(model)).name, re.IGNORECASE)
    skip = job.number("clip_skip", 1)
    job.set("data.clip_skip", skip if skip > 1 and not is_xl else None)  # kohya ignores it for SDXL


def _translate_flux(job: Translation) -> None:
    job.drop(*_OF_UNETS)
    sampling, shift = job.take("timestep_sampling", "sigma"), job.number("discrete_flow_shift", 3)
    if sampling not in ("sigma", "uniform", "sigmoid", "shift", "flux_shift"):
        job.cannot_honour("timestep_sampling", sampling)
    job.set("train.timestep_sampling", "uniform" if sampling in ("sigma", "uniform") else None)
    job.set("train.flow_shift", {"sigma": shift, "shift": shift, "uniform": 1, "sigmoid": 1}.get(str(sampling)))
    job.set("train.guidance", job.number("guidance_scale", 0 if is_zero(job.options.get("guidance_scale")) else 3.5))
    job.set("data.caption_tokens", job.take("t5xxl_max_token_length"))
    if (prediction := job.take("model_prediction_type", "sigma_scaled")) != "raw":
        job.cannot_honour("model_prediction_type", prediction, "the loss is on the raw velocity")


def _translate_buckets(job: Translation) -> None:
    has_buckets = job.take("enable_bucket")
    resolutions = set()
    for given in job.take("resolutions") or [job.take("resolution")]:
        if sides := [int(side) for side in re.findall(r"\d+", str(given or ""))[:2]]:
            resolutions.add(round(math.sqrt(sides[0] * sides[-1])))
            if sides[0] != sides[-1] and not has_buckets:
                job.cannot_honour("resolution", given, "a square of the same area is used")
    job.drop("resolution")
    job.set("data.resolution", sorted(resolutions) if len(resolutions) > 1 else max(resolutions, default=None))
    limits = [job.number("min_bucket_reso", 256), job.number("max_bucket_reso", 1024)]
    step, own_size = job.number("bucket_reso_steps", 64), job.take("bucket_no_upscale")
    if not has_buckets:
        job.set("data.buckets", False)
        return
    if step % 16:
        job.cannot_honour("bucket_reso_steps", step, "it is rounded up to a multiple of 16")
    job.set("data.bucket_step", math.ceil(step / 16) * 16)
    if own_size:
        job.set("data.upscale", False)
    else:
        job.set("data.bucket_sides", limits)


def translate_prompts(job: Translation, lines: list[str]) -> None:
    """Each line may carry options. Ours hold for all prompts, so the first line's are used."""
    rows = [re.split(r"\s+--(?=[a-z]+\s)", line.strip()) for line in lines if line.strip() and line[0] != "#"]
    if not rows:
        return
    job.set("samples.prompts", [row[0] for row in rows])
    # `d` is a seed, which means nothing to another sampler.
    of_lines = [[part for part in row[1:] if not part.startswith("d ")] for row in rows]
    if any(sorted(parts) != sorted(of_lines[0]) for parts in of_lines):
        job.cannot_honour("sample_prompts", "options that differ by line", "the first line's are used for all")
    options = {name: value.strip() for name, _, value in (part.partition(" ") for part in of_lines[0])}
    if "w" in options and "h" in options:
        job.set("samples.size", [options.pop("w"), options.pop("h")])
    for name, key in {"n": "negative_prompt", "s": "inference_steps", "l": "guidance", "g": "guidance"}.items():
        job.set(f"samples.{key}", options.pop(name, None))
    job.cannot_honour_arguments("sample_prompts", options)
