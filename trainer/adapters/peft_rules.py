"""Which layers of a language model stock PEFT can adapt. Nothing here imports torch."""

import re
from collections.abc import Mapping
from typing import Any

from trainer.errors import JobError
from trainer.recipe.schema import Lora

# Mamba's fused kernels read the weight of `out_proj` directly, so PEFT refuses an adapter for it on these.
REFUSING_OUT_PROJ = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
# These never call `dt_proj` on a whole row, so an adapter on it would learn nothing.
_BYPASSING_DT_PROJ = ("falcon_mamba", "jamba", "mamba")
_OF_CONV1D = ("gpt2", "openai-gpt")  # whose linear layers, but for the head, are stored transposed
HEAD_WITH_TOKENS = "PEFT cannot load lora.new_tokens beside an adapter on the head. Leave that out of lora.targets."


def takes_adapter(model_type: str | None, path: str) -> bool:
    name = path.rpartition(".")[2]
    if name == "out_proj":
        return model_type not in REFUSING_OUT_PROJ
    return name != "dt_proj" or model_type not in _BYPASSING_DT_PROJ


def check_targets(config: Mapping[str, Any], lora: Lora) -> None:
    """Refuses, from the model's configuration alone, an adapter that PEFT could not load."""
    model_type = config.get("model_type")
    if lora.method != "lora" and model_type in _OF_CONV1D and lora.targets != ["lm_head"]:
        problem = f"PEFT has no {lora.method} for the Conv1D layers of a {model_type} model"
        raise JobError("recipe_invalid", f"{problem}. Use lora.method: lora.")
    for target in () if lora.targets == "auto" else lora.targets:
        if lora.new_tokens and target in ("lm_head", "embed_out"):
            raise JobError("recipe_invalid", HEAD_WITH_TOKENS)
        if re.search(r"(^|\.)experts\.\w+_proj$", target):
            check_method_on_experts(lora)
        if not takes_adapter(model_type, target):
            problem = f"PEFT cannot apply an adapter to {target} of a {model_type} model"
            raise JobError("recipe_invalid", f"lora.targets: {problem}. Leave it out.")


def check_method_on_experts(settings: Lora) -> None:
    if settings.method != "lora":
        problem = f"PEFT has no {settings.method} for fused experts"
        raise JobError("recipe_invalid", f"{problem}. Use lora.method: lora, or leave them out of lora.targets.")
    if settings.dora:
        problem = "PEFT cannot load DoRA on fused experts"
        raise JobError("recipe_invalid", f"{problem}. Turn lora.dora off, or leave them out of lora.targets.")
