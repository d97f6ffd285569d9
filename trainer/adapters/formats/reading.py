"""An adapter's file of any layout, and the names under which it may hold a layer."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open

from trainer.adapters.formats.kohya import plain_name
from trainer.files import DIFFUSERS_CONFIG_KEY

_ORIGINAL = "diffusion_model."


class AdapterFile:
    """Readers take what they know out of `tensors`, so that the rest has no known use."""

    def __init__(self, path: Path) -> None:
        with safe_open(path, "pt") as file:
            self.tensors = {key: file.get_tensor(key).float() for key in file.keys()}  # noqa: SIM118
            self._header = json.loads((file.metadata() or {}).get(DIFFUSERS_CONFIG_KEY, "{}"))
        self.shared_config = {} if self._header else config_beside(path)
        stems = {re.sub(r"\.(lora|lokr|hada)[_.].*", "", key) for key in self.tensors if key.startswith(_ORIGINAL)}
        self._dotted = {plain_name("lora_unet", stem.removeprefix(_ORIGINAL)): stem for stem in stems}

    def spelling_of(self, kohya_name: str) -> str:
        """ai-toolkit writes the same names with dots, behind another prefix."""
        return self._dotted.get(kohya_name, kohya_name)

    def stems(self, layer: str) -> list[str]:
        """Those that are made of the layer's own path."""
        model, _, inner = layer.partition(".")
        dotted = [layer, f"{model}.text_model.{inner}", f"base_model.model.{inner}", _ORIGINAL + inner]
        return [*dotted, plain_name("lora_unet", inner), plain_name("lycoris", inner), inner]

    def config_of(self, layer: str) -> Mapping[str, Any]:
        """PEFT's, for the layer's model."""
        start = layer.partition(".")[0] + "."
        own = {key.removeprefix(start): value for key, value in self._header.items() if key.startswith(start)}
        return own or self.shared_config


def config_beside(path: Path) -> dict[str, Any]:
    beside = path.with_name("adapter_config.json")
    return json.loads(beside.read_bytes()) if beside.exists() else {}


def stated_for(layer: str, patterns: Mapping[str, Any] | None, usual: Any) -> Any:
    """What PEFT's `rank_pattern` or `alpha_pattern` gives a layer."""
    if patterns and (inner := layer.partition(".")[2]) in patterns:  # there may be one for each of a thousand layers
        return patterns[inner]
    stated = (value for pattern, value in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({pattern})", layer))
    return next(stated, usual)
