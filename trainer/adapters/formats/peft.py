"""PEFT's layout, for transformers, vLLM and their like."""

import json
from pathlib import Path

from trainer.adapters.adapter import Adapter, Provenance, write_tensors
from trainer.files import NEW_TOKENS_KEY


def write_peft(adapter: Adapter, origin: Provenance, folder: Path) -> list[Path]:
    [own_config] = adapter.configs.values()
    config = {
        "peft_type": adapter.peft_type,
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": origin.recipe.model.name,
        "revision": origin.revision,
        "bias": "none",
        "inference_mode": True,
        **own_config,
    }
    if adapter.peft_type != "LORA":
        del config["bias"]  # the other methods have no such option, and PEFT would warn of it at every load
    config_path = folder / "adapter_config.json"
    config_path.write_text(json.dumps(config, indent=2) + "\n")
    tokens = origin.recipe.lora.new_tokens
    about = {NEW_TOKENS_KEY: json.dumps(tokens)} if tokens else {}  # by which a later job knows whose the rows are
    return [write_tensors(folder / "adapter_model.safetensors", adapter.peft_tensors(), about), config_path]
