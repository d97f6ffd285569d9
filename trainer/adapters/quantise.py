"""Frozen linear layers kept in 8 or 4 bits, and widened only while they are multiplied."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

FP8 = torch.float8_e4m3fn
NF4_BLOCK = 64  # weights that share a scale
PARTS = ("packed", "scale")  # the parameters that take the place of a weight


class QuantisedLinear(nn.Module):
    """Stands in for a frozen linear layer, with its weight in fp8 or NF4."""

    def __init__(self, layer: Any, kind: str, device: torch.device, known: Mapping[str, Tensor] | None = None) -> None:
        """Converts on `device`, one layer at a time, so that the whole model never has to fit there.

        With the `PARTS` that are `known` from an earlier conversion, the layer's weight is not read.
        """
        super().__init__()
        is_transposed = not isinstance(layer, nn.Linear)  # as GPT-2's are
        self.out_features, self.in_features = (layer.weight.T if is_transposed else layer.weight).shape
        self.bias, self._kind, self._dtype = layer.bias, kind, layer.weight.dtype
        if known:
            parts = tuple(known[part] for part in PARTS)
        else:
            weight = layer.weight.detach().to(device)
            parts = _convert(weight.T.contiguous() if is_transposed else weight, kind)
        # Parameters, so that they are offloaded and sharded as other weights are.
        self.packed, self.scale = (nn.Parameter(part, requires_grad=False) for part in parts)

    @property
    def weight(self) -> Tensor:
        if self._kind == "fp8":
            return self.packed.view(FP8).to(self._dtype) * self.scale.to(self._dtype)
        from bitsandbytes.functional import QuantState, dequantize_4bit

        shape = torch.Size((self.out_features, self.in_features))
        state = QuantState(self.scale.flatten(), shape, blocksize=NF4_BLOCK, quant_type="nf4", dtype=self._dtype)
        return dequantize_4bit(self.packed.view(torch.uint8), state).reshape(shape)

    def forward(self, x: Tensor) -> Tensor:
        return _Multiply.apply(x, self)


def _convert(weight: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    if kind == "fp8":
        scale = weight.abs().amax(1, keepdim=True).float().clamp(min=1e-12) / torch.finfo(FP8).max
        return (weight / scale).to(FP8).view(torch.uint8), scale
    from bitsandbytes.functional import quantize_4bit

    packed, state = quantize_4bit(weight, blocksize=NF4_BLOCK, quant_type="nf4")
    return packed, state.absmax[:, None]


class _Multiply(torch.autograd.Function):
    """The product with a quantised layer. It widens the weight again for the backward pass, rather than keep it."""

    @staticmethod
    def forward(context: Any, x: Tensor, layer: QuantisedLinear) -> Tensor:
        context.layer = layer
        return nn.functional.linear(x, layer.weight, layer.bias)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0] @ context.layer.weight.to(gradients[0].dtype), None
