"""`model.assistant_adapter`: a frozen LoRA that is added while a distilled model trains.

It is never merged, so switching it off gives the base model's exact bits, quantised or not.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainer.adapters.adapter import KohyaNames
from trainer.adapters.lora.pairs import Pair
from trainer.adapters.lora.read import read_pairs
from trainer.adapters.wrapper import Wrapper, apply_weight, weight_shape
from trainer.errors import JobError


class AssistedLayer(Wrapper):
    """It stands outside the layer's own adapter. Its weights are offloaded and sharded as the base's are."""

    def __init__(self, base: Any, pair: Pair) -> None:
        super().__init__(base)
        # Not `down` and `up`, which a wrapper would find on the LoRA within it.
        self.narrowing, self.widening = (nn.Parameter(side, requires_grad=False) for side in (pair.down, pair.up))
        self.scale = pair.scale

    def forward(self, x: Tensor) -> Tensor:
        result = self.base_layer(x)
        if not self.is_enabled:
            return result
        low, up = apply_weight(self.base_layer, x, self.narrowing), self.widening
        change = torch.conv2d(low, up) if up.dim() == 4 else nn.functional.linear(low, up)
        return result.add(change, alpha=self.scale).to(result.dtype)


def read_assistant(path: Path, layers: Mapping[str, Any], names: KohyaNames, dtype: torch.dtype) -> dict[str, Pair]:
    """Its pairs, fitted to those of the frozen `layers` that it changes."""
    pairs, others = read_pairs(path, dict.fromkeys(layers, 0), names)
    if others:
        raise _refusal(f"has {len(others)} tensors for no layer of this model, such as {others[0]}")
    fitted = {}
    for name, pair in pairs.items():
        if pair.magnitude is not None:
            raise _refusal("is a DoRA")
        if not pair.up.any():
            continue
        outputs, inputs, *kernel = weight_shape(layers[name])
        down, up = pair.down.to(dtype, copy=True), pair.up.to(dtype, copy=True)
        fits = len(up) == outputs and down.shape[:2] == (pair.rank, inputs)
        if not (fits and down.isfinite().all() and up.isfinite().all()):
            raise _refusal(f"has another shape, or holds NaN, at {name}")
        down, up = down.reshape(-1, inputs, *kernel), up.reshape(outputs, -1, *[1] * len(kernel))
        fitted[name] = Pair(down, up, pair.alpha)
    if not fitted:
        raise _refusal("changes no layer")
    return fitted


def _refusal(problem: str) -> JobError:
    return JobError("model_invalid", f"model.assistant_adapter {problem}. It must be a plain LoRA for model.name.")
