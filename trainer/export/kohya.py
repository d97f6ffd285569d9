"""kohya's layout, for ComfyUI and the web UIs. Each layer carries its alpha as a tensor."""

from collections.abc import Mapping
from pathlib import Path

import torch

from trainer.export.adapter import Adapter, Provenance, write_tensors


def kohya_name(path: str) -> str:
    return f"lora_unet_{path.replace('.', '_')}"


def write_kohya(adapter: Adapter, origin: Provenance, about_base: Mapping[str, str], folder: Path) -> Path:
    tensors: dict[str, torch.Tensor] = {}
    for path, pair in adapter.pairs.items():
        parts = {"lora_down.weight": pair.down, "lora_up.weight": pair.up, "alpha": torch.tensor(float(adapter.alpha))}
        tensors |= {f"{kohya_name(path)}.{part}": tensor for part, tensor in parts.items()}
    metadata = {
        "ss_network_module": "networks.lora",
        "ss_network_dim": str(adapter.rank),
        "ss_network_alpha": str(adapter.alpha),
        "ss_output_name": origin.job_id,
        "ss_sd_model_name": Path(origin.base_model).name,
        "ss_steps": str(origin.steps),
        **about_base,
    }
    return write_tensors(folder / f"{origin.job_id}.kohya.safetensors", tensors, metadata)
