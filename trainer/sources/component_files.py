"""Where the files of a pipeline's components lie, and what older ones call their weights."""

import re
from pathlib import Path

# Those that are downloaded of a component, such as `model.vae`, that has a hub repository of its own.
COMPONENT_FILES = ["*.json", "model*.safetensors", "diffusion_pytorch_model.safetensors"]
FLAT_SIGN = "scheduler_config.json"  # at the top of a pipeline that has no folders, as diffusers first saved them

_RENAMED = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
_OLD_ATTENTION = re.compile(rf"(\.attentions\.\d+\.)({'|'.join(_RENAMED)})(?=\.)")


def folder_of(pipeline: Path, component: str) -> Path:
    is_flat = (pipeline / FLAT_SIGN).is_file() and not (pipeline / component).is_dir()
    return pipeline if is_flat else pipeline / component


def loaded_name(stored: str) -> str:
    """diffusers renames the attention layers of its earliest files as it loads them."""
    return _OLD_ATTENTION.sub(lambda match: match[1] + _RENAMED[match[2]], stored)
