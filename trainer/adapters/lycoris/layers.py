"""A layer with a LoKr or a LoHa. PEFT shapes the factors and builds the change of the weight from them."""

import math
from typing import Any

import torch
from peft import LoHaConfig, LoKrConfig
from peft.tuners import loha, lokr
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from trainer.adapters.lora.layers import SlotDropout
from trainer.adapters.wrapper import Wrapper, apply_weight, weight_shape
from trainer.recipe.schema import Lora

_NAME = "default"  # PEFT's layers hold several adapters, by name
_LOHA_SPREADS = {"hada_w1_a": 0.1, "hada_w1_b": 1.0, "hada_w2_b": 1.0}
_START_AT_ZERO = ("lokr_w2", "lokr_w2_b", "hada_w2_a")


class LycorisLayer(Wrapper):
    """A frozen linear or convolution layer, and the change to it. Scale and first values are LyCORIS's, not PEFT's."""

    def __init__(self, base: Any, settings: Lora, rank: int, alpha: float, dropout: SlotDropout | None) -> None:
        super().__init__(base)
        self.dropout, self.peft = dropout, _peft_layer(weight_shape(base), settings, rank, alpha)
        self.rank, self.alpha = rank, rank if "lokr_w2" in self.factors else alpha  # two whole factors are not scaled
        self.peft.scaling[_NAME] = self.scale = self.alpha / rank

    @property
    def factors(self) -> dict[str, nn.Parameter]:
        """By the names that files give them."""
        return {name.removesuffix(f".{_NAME}"): factor for name, factor in self.peft.named_parameters()}

    def draw_factors(self, generator: torch.Generator) -> None:
        """PEFT's LoHa starts hundreds of times smaller, and would not learn at the rates that are usual for it."""
        for name, factor in self.factors.items():
            if name in _START_AT_ZERO:
                factor.data.zero_()
            elif name in _LOHA_SPREADS:
                factor.data.normal_(0, _LOHA_SPREADS[name], generator=generator)
            else:
                bound = 1 / math.sqrt(factor.size(1))
                factor.data.uniform_(-bound, bound, generator=generator)

    def forward(self, x: Tensor) -> Tensor:
        result = self.base_layer(x)
        if not self.is_enabled:
            return result
        dropped = x if self.dropout is None else self.dropout(x)
        # The change is as large as the frozen weight, so the backward pass builds it again rather than keep it.
        change = checkpoint(self._branch, dropped, use_reentrant=False, preserve_rng_state=False)
        return (result + change).to(result.dtype)

    def _branch(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            weight = self.peft.get_delta_weight(_NAME)
        return apply_weight(self.base_layer, x, weight)


def _peft_layer(shape: tuple[int, ...], settings: Lora, rank: int, alpha: float) -> Any:
    """On a stand-in that takes no memory, since the real weight may be quantised, offloaded or in 16 bits."""
    outputs, inputs, *kernel = shape
    stand_in: Any
    if kernel:
        stand_in = nn.Conv2d(inputs, outputs, (kernel[0], kernel[1]), bias=False, device="meta")
    else:
        stand_in = nn.Linear(inputs, outputs, bias=False, device="meta")
    del stand_in.weight
    stand_in.weight = torch.zeros(()).expand(shape)
    if settings.method == "lokr":
        kind, config = lokr.Conv2d if kernel else lokr.Linear, LoKrConfig(decompose_factor=settings.factor or -1)
        return kind(stand_in, _NAME, config, r=rank, alpha=alpha)
    return (loha.Conv2d if kernel else loha.Linear)(stand_in, _NAME, LoHaConfig(), r=rank, alpha=alpha)
