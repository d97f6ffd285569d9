"""Reads an adapter file of any of the three layouts."""

import json
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors import safe_open

from trainer.export import diffusers, peft
from trainer.export.adapter import Pair
from trainer.export.kohya import kohya_name

_SIDES = ((".lora_A.weight", ".lora_B.weight"), (".lora_down.weight", ".lora_up.weight"))


def read_pairs(path: Path, layers: Iterable[str]) -> tuple[dict[str, Pair], list[str]]:
    """The file's pairs for `layers`, and the keys that belong to none of them."""
    with safe_open(path, "pt") as file:
        tensors = {key: file.get_tensor(key).float() for key in file.keys()}  # noqa: SIM118
        config = _settings(path, file.metadata() or {})
    pairs = {}
    for layer in layers:
        for stem in (f"{peft.PREFIX}{layer}", f"unet.{layer}", kohya_name(layer), layer):
            for down, up in _SIDES:
                if stem + down in tensors and stem + up in tensors:
                    rank = tensors[stem + down].shape[0]
                    alpha = float(tensors.pop(f"{stem}.alpha", _alpha(config, layer, rank)))
                    scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
                    pairs[layer] = Pair(tensors.pop(stem + down), tensors.pop(stem + up), scale)
    return pairs, sorted(tensors)


def _settings(path: Path, metadata: dict[str, str]) -> dict[str, Any]:
    if diffusers.METADATA_KEY in metadata:
        return {key.removeprefix("unet."): value for key, value in json.loads(metadata[diffusers.METADATA_KEY]).items()}
    config = path.with_name("adapter_config.json")
    return json.loads(config.read_bytes()) if config.exists() else {}


def _alpha(config: dict[str, Any], layer: str, rank: int) -> float:
    for pattern, alpha in (config.get("alpha_pattern") or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", layer):
            return alpha
    return config.get("lora_alpha", rank)
