"""LoRA and DoRA, as the supervisor knows them."""

import math
from collections.abc import Sequence

from trainer.adapters.spec import MethodSpec, layer_rank
from trainer.recipe.schema import Lora


class LoraSpec(MethodSpec):
    """The method of every recipe that asks for no other."""

    implementation = "trainer.adapters.lora.method:LoraMethod"

    def is_chosen(self, settings: Lora) -> bool:
        return True

    def parameter_shapes(self, weight: Sequence[int], settings: Lora) -> list[tuple[int, ...]]:
        if len(weight) == 3:
            experts, outputs, inputs = weight
            return [(experts, settings.rank, inputs), (experts, outputs, settings.rank)]
        outputs, inputs, *kernel = weight
        rank = layer_rank(weight, settings)
        pair: list[tuple[int, ...]] = [(rank, inputs, *kernel), (outputs, rank, *[1 for _ in kernel])]
        return [*pair, (outputs,)] if settings.dora else pair


def plain_alpha(alpha: float, rank: int, settings: Lora) -> float:
    """The alpha that gives the recipe's scale in a loader that knows only alpha / rank."""
    return alpha * math.sqrt(rank) if settings.rslora else alpha
