"""LoKr and LoHa, as the supervisor knows them."""

import math
from collections.abc import Sequence

from trainer.adapters.spec import MethodSpec, layer_rank
from trainer.recipe.schema import Lora


class LokrSpec(MethodSpec):
    """The Kronecker product of a small matrix with a larger one, which is of low rank unless that saves nothing."""

    implementation = "trainer.adapters.lycoris.method:LycorisMethod"

    def is_chosen(self, settings: Lora) -> bool:
        return settings.method == "lokr"

    def parameter_shapes(self, weight: Sequence[int], settings: Lora) -> list[tuple[int, ...]]:
        rank, kernel = layer_rank(weight, settings), weight[2:]
        (few_outputs, outputs), (few_inputs, inputs) = (split_side(side, settings.factor) for side in weight[:2])
        if rank >= max(outputs, inputs) / 2:
            return [(few_outputs, few_inputs), (outputs, inputs, *kernel)]
        return [(few_outputs, few_inputs), (outputs, rank), (rank, inputs * math.prod(kernel))]


class LohaSpec(MethodSpec):
    """The element-wise product of two matrices of low rank."""

    implementation = "trainer.adapters.lycoris.method:LycorisMethod"

    def is_chosen(self, settings: Lora) -> bool:
        return settings.method == "loha"

    def parameter_shapes(self, weight: Sequence[int], settings: Lora) -> list[tuple[int, ...]]:
        rank = layer_rank(weight, settings)
        return [(weight[0], rank), (rank, math.prod(weight[1:]))] * 2


def split_side(side: int, factor: int | None) -> tuple[int, int]:
    """Two numbers whose product is `side`, as PEFT chooses them."""
    if factor and side % factor == 0:
        return factor, side // factor
    first = max(number for number in range(1, min(factor or side, math.isqrt(side)) + 1) if side % number == 0)
    return first, side // first
