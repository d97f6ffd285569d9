"""What every module that holds a part of the adapter has in common."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

Draws = list[tuple[int, int | None]]  # the seed and unpadded length of each sample in the forward pass


class Wrapper(nn.Module):
    """It stands in the place of a frozen layer. Unless it `is_enabled`, it computes what that does."""

    def __init__(self, base: Any) -> None:
        super().__init__()
        self.base_layer = base
        self.is_enabled = True

    def __getattr__(self, name: str) -> Any:
        """Models read `weight` and the like off their layers."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("base_layer"), name)


@contextmanager
def switched_off(wrappers: Collection[Wrapper]) -> Iterator[None]:
    enabled = [wrapper for wrapper in wrappers if wrapper.is_enabled]
    for wrapper in enabled:
        wrapper.is_enabled = False
    try:
        yield
    finally:
        for wrapper in enabled:
            wrapper.is_enabled = True


def is_transposed(layer: nn.Module) -> bool:
    """Whether it keeps its weight as (inputs, outputs), as GPT-2's linear layers do."""
    return type(layer).__name__ == "Conv1D"


def weight_shape(layer: Any) -> tuple[int, ...]:
    """Outputs first. A linear layer that came quantised may keep its weight in any form."""
    if isinstance(layer, nn.Linear):
        return layer.out_features, layer.in_features
    return tuple(layer.weight.T.shape if is_transposed(layer) else layer.weight.shape)


def apply_weight(layer: Any, x: Tensor, weight: Tensor) -> Tensor:
    """What a linear or convolution layer would compute with another weight, and without its bias."""
    if not torch.is_autocast_enabled(x.device.type):
        x = x.to(weight.dtype)
    if weight.dim() == 2:
        return nn.functional.linear(x, weight)
    return nn.functional.conv2d(x, weight, None, layer.stride, layer.padding, layer.dilation)
