"""What `train-lora check` says of a mixture of experts."""

import math
from typing import Any

from trainer.adapters.peft_rules import check_method_on_experts
from trainer.planning.footprint import Footprint


def describe_experts(footprint: Footprint) -> tuple[dict[str, Any], list[str]]:
    """The plan's `experts`, if the model has any, and warnings."""
    subject = footprint.subject
    if not (stacks := subject.expert_stacks):
        return {}, []
    trained = [path for path in stacks if path in footprint.adapted]
    if trained:
        check_method_on_experts(subject.recipe.lora)
    weights = sum(map(math.prod, stacks.values()))
    share = weights / sum(math.prod(header.shape) for header in subject.main.tensors.values())
    about = {
        "per_layer": max(shape[0] for shape in stacks.values()),
        "share_of_weights": round(share, 3),
        "trained": bool(trained),
        "quantised": bool(subject.recipe.train.quantize and subject.can_change_experts),
    }
    if subject.recipe.lora.targets != "auto" or not subject.can_change_experts:
        return {"experts": about}, []
    names = " and ".join(sorted({path[path.rindex("experts.") :] for path in stacks}, reverse=True))
    problem = f"The experts, which are {share:.0%} of the model's weights, get no adapter"
    return {"experts": about}, [f"{problem}. To train them, list {names} in lora.targets beside the other layers."]
