"""diffusers' layout, which keeps alpha in the file's header."""

import json
from pathlib import Path

from trainer.adapters.adapter import Adapter, write_tensors
from trainer.files import DIFFUSERS_CONFIG_KEY


def write_diffusers(adapter: Adapter, folder: Path) -> Path:
    settings = {f"{name}.{key}": value for name, config in adapter.configs.items() for key, value in config.items()}
    path = folder / "pytorch_lora_weights.safetensors"
    return write_tensors(path, adapter.peft_tensors(), {DIFFUSERS_CONFIG_KEY: json.dumps(settings)})
