"""diffusers' layout, which keeps alpha in the file's header."""

import json
from pathlib import Path

from trainer.export.adapter import Adapter, write_tensors

METADATA_KEY = "lora_adapter_metadata"


def write_diffusers(adapter: Adapter, component: str, folder: Path) -> Path:
    settings = {f"{component}.{key}": value for key, value in adapter.peft_settings().items()}
    path = folder / "pytorch_lora_weights.safetensors"
    return write_tensors(path, adapter.peft_tensors(f"{component}."), {METADATA_KEY: json.dumps(settings)})
