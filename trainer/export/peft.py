"""PEFT's layout, for transformers, vLLM and their like."""

import json
from pathlib import Path

from trainer.export.adapter import Adapter, Provenance, write_tensors

PREFIX = "base_model.model."


def write_peft(adapter: Adapter, origin: Provenance, folder: Path) -> list[Path]:
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": origin.base_model,
        "revision": origin.revision,
        "bias": "none",
        "fan_in_fan_out": adapter.transposed,
        "inference_mode": True,
        **adapter.peft_settings(),
    }
    config_path = folder / "adapter_config.json"
    config_path.write_text(json.dumps(config, indent=2) + "\n")
    return [write_tensors(folder / "adapter_model.safetensors", adapter.peft_tensors(PREFIX), {}), config_path]
