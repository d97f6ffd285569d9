"""kohya's options on their way to settings, and which of those that are left over need no mention."""

import math
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from trainer.errors import JobError

# These leave the adapter as it is.
_WITHOUT_EFFECT = re.compile(
    # Speed and memory, which are handled here without being asked.
    r".*cache.*|xformers|sdpa|mem_eff_.*|.*data_loader.*|.*no_half_vae|(high|low)v?ram|.*blocks_to_swap|full_(fp|bf)16"
    r"|vae_batch_size|text_encoder_batch_size|disable_mmap.*|cpu_offload_checkpointing|fused_backward_pass|dynamo_.*"
    # Launching.
    r"|num_cpu_threads_per_process|main_process_port|multi_gpu|gpu_ids|num_machines|extra_accelerate_launch_args|ddp_.*"
    # Logs, notes and kept files.
    r"|(console_)?log(ging)?_.*|wandb_.*|metadata_.*|no_metadata|training_comment|huggingface_.*|async_upload"
    r"|save_(state.*|last_n_.*|as_bool)|sample_(at_first|sampler)|show_timesteps.*"
    # The kind of model, which is read from its files.
    r"|sdxl|v2|model_list|flux1_checkbox"
    # kohya's LoRA trainers do not read the first. The others tune an option that is named itself, if it is on.
    r"|stop_text_encoder_training|huber_.*|multires_noise_discount|ip_noise_gamma_random_strength|token_warmup_min"
    r"|logit_(mean|std)|mode_scale"
)
_DEFAULTS = {
    "loss_type": "l2",
    "caption_separator": ",",
    "save_model_as": "safetensors",
    "train_blocks": "all",
    "weighting_scheme": "uniform",
    "sigmoid_scale": 1,
    "model_type": "flux",
    "network_multiplier": 1,
}
_OTHER_NAMES = {
    "optimizer": "optimizer_type",
    "max_resolution": "resolution",
    "stop_text_encoder_training_pct": "stop_text_encoder_training",
    "batch_size": "train_batch_size",
    "dataset_repeats": "num_repeats",
    "lora_network_weights": "network_weights",
    "in_json": "metadata_file",
}


def is_off(value: Any) -> bool:
    return not value or (isinstance(value, str) and value.strip().lower() in ("", "0", "0.0", "none", "false"))


def is_zero(value: Any) -> bool:
    """A written 0, as opposed to a blank."""
    return value in (0, "0", "0.0")


def normalise(options: Mapping[str, Any]) -> dict[str, Any]:
    """The GUI and dataset files have their own names for some flags. Under two names, the one that is set counts."""
    named: dict[str, Any] = {}
    for name, value in options.items():
        name = _OTHER_NAMES.get(name, name)
        if is_off(named.get(name)):
            named[name] = value
    return named


def split_words(name: str, text: Any) -> list[str]:
    """As a shell would, but a backslash is a Windows path's."""
    try:
        return shlex.split(text.replace("\\", "\\\\")) if isinstance(text, str) else [str(item) for item in text]
    except (ValueError, TypeError):
        raise JobError("recipe_invalid", f"{name} must be a list of words, with its quotes closed") from None


def refusal(what: str, advice: str) -> JobError:
    return JobError("recipe_invalid", f"The config asks for {what}, which train-lora lacks. {advice}")


@dataclass
class Translation:
    """Reading an option removes it, so those that are left at the end are not honoured."""

    options: dict[str, Any]
    overrides: dict[str, Any]  # the user's own settings, which win
    settings: dict[str, Any] = field(default_factory=dict)
    unhonoured: list[str] = field(default_factory=list)

    def take(self, name: str, default: Any = None) -> Any:
        value = self.options.pop(name, None)
        return default if is_off(value) else value

    def drop(self, *names: str) -> None:
        """For options that kohya would not read either."""
        for name in names:
            self.options.pop(name, None)

    def number(self, name: str, default: float = 0) -> float:
        try:
            if math.isfinite(value := float(self.take(name, default))):
                return int(value) if value == int(value) else value
        except (TypeError, ValueError):
            pass
        raise JobError("recipe_invalid", f"{name} must be a number")

    def arguments(self, name: str) -> dict[str, Any]:
        """An option that holds a list of `name=value`."""
        pairs = (word.partition("=") for word in split_words(name, self.take(name, [])))
        return {key.strip(): value.strip() for key, _, value in pairs}

    def set(self, key: str, value: Any) -> None:
        if value is not None:
            self.settings[key] = value

    def cannot_honour(self, name: str, value: Any, instead: str = "not supported") -> None:
        shown = "..." if re.search("token$|_key$", name) else repr(value)
        self.unhonoured.append(f"{name} = {shown[:200]}: {instead}")

    def cannot_honour_arguments(self, name: str, arguments: Mapping[str, Any]) -> None:
        for key, value in arguments.items():
            self.cannot_honour(f"{name}: {key}", value)

    def finish(self) -> None:
        for name, value in self.options.items():
            if not (is_off(value) or _WITHOUT_EFFECT.fullmatch(name) or _DEFAULTS.get(name) == value):
                self.cannot_honour(name, value)
