"""The names that Flux and its descendants give their layers in their own code, and so in kohya's files."""

from collections.abc import Mapping
from typing import Any

from trainer.errors import JobError

# By diffusers' list of blocks: its original name, and the layers that diffusers splits each original one into.
Blocks = Mapping[str, tuple[str, Mapping[str, tuple[str, ...]]]]

FLUX_BLOCKS: Blocks = {
    "transformer_blocks": (
        "double_blocks",
        {
            "img_attn.qkv": ("attn.to_q", "attn.to_k", "attn.to_v"),
            "txt_attn.qkv": ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"),
            "img_attn.proj": ("attn.to_out.0",),
            "txt_attn.proj": ("attn.to_add_out",),
            "img_mlp.0": ("ff.net.0.proj",),
            "img_mlp.2": ("ff.net.2",),
            "txt_mlp.0": ("ff_context.net.0.proj",),
            "txt_mlp.2": ("ff_context.net.2",),
            "img_mod.lin": ("norm1.linear",),
            "txt_mod.lin": ("norm1_context.linear",),
        },
    ),
    "single_transformer_blocks": (
        "single_blocks",
        {
            "linear1": ("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"),
            "linear2": ("proj_out",),
            "modulation.lin": ("norm.linear",),
        },
    ),
}


def find_original(denoiser: Any, path: str, blocks: Blocks, family: str) -> tuple[str, dict[str, int]]:
    """As `ImageFamily.original_layer` returns it."""
    kind, _, within = path.partition(".")
    if kind not in blocks:
        problem = f"lora.targets selects {path}; on {family} only the blocks' layers are trained"
        raise JobError("recipe_invalid", problem)
    index, _, layer = within.partition(".")
    original, layers = blocks[kind]
    name, members = next(item for item in layers.items() if layer in item[1])
    paths = [f"{kind}.{index}.{member}" for member in members]
    return f"{original}.{index}.{name}", {path: denoiser.get_submodule(path).out_features for path in paths}
