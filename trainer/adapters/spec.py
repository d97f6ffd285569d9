"""What is known of an adapter method without torch."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from trainer.recipe.schema import Lora


class MethodSpec(ABC):
    """Which recipes a method serves, and how large its weights are."""

    implementation: ClassVar[str]  # its subclass of `AdapterMethod`, as `module:Class`; only the worker imports that

    @abstractmethod
    def is_chosen(self, settings: Lora) -> bool: ...

    @abstractmethod
    def parameter_shapes(self, weight: Sequence[int], settings: Lora) -> list[tuple[int, ...]]:
        """Of the tensors that it trains on a layer whose weight has this shape. A stack of experts has three sides."""


def is_wide(weight: Sequence[int]) -> bool:
    """Whether it is a convolution's that `lora.conv_rank` is for."""
    return any(side > 1 for side in weight[2:])


def layer_rank(weight: Sequence[int], settings: Lora) -> int:
    return settings.conv_rank if settings.conv_rank and is_wide(weight) else settings.rank
