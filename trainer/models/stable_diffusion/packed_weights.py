"""Frozen 3x3 convolutions on a CPU, without rearranging their weights for every call.

Deep in a UNet an image has few positions and a layer many weights, so that rearranging costs more than the products.
The packed copies are used only for shapes on which they give torch's own bits, so they never change an adapter.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainer.compat import onednn
from trainer.host.memory import usable_memory

LEAST_WEIGHTS = 1 << 16
MOST_POSITIONS = 512  # in a micro-batch; with more, the products take nearly all the time
MEMORY_SHARE = 0.1  # of the host's free memory, for the two packed copies of all layers
_PADDING = (1, 1)


class _Packed:
    """One layer's weight in the two layouts that suit an input of this shape."""

    def __init__(self, weight: Tensor, shape: torch.Size) -> None:
        self.shape = shape
        self._forward = onednn.pack_convolution(weight, _PADDING, shape)
        self._backward = onednn.pack_transposed(weight, _PADDING, [shape[0], len(weight), *shape[2:]])

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return onednn.packed_convolution(x, self._forward, bias, _PADDING)

    def backward(self, gradient: Tensor) -> Tensor:
        return onednn.packed_transposed(
            gradient.contiguous(memory_format=torch.channels_last), self._backward, _PADDING
        )


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, packed: _Packed, bias: Tensor | None) -> Tensor:
        context.packed = packed
        return packed.forward(x, bias)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return context.packed.backward(gradients[0]), None, None


@torch.no_grad()
def _keeps_bits(layer: nn.Conv2d, packed: _Packed, like: Tensor) -> bool:
    """Tries both passes on random values. Sums that are taken in another order round otherwise."""
    generator, ones = torch.Generator().manual_seed(0), (1, 1)
    x = torch.empty_like(like).uniform_(-1, 1, generator=generator)
    result = nn.Conv2d.forward(layer, x)
    gradient = torch.empty_like(result).uniform_(-1, 1, generator=generator)
    of_x, _, _ = torch.ops.aten.convolution_backward(
        gradient, x, layer.weight, None, ones, _PADDING, ones, False, (0, 0), 1, (True, False, False)
    )
    pairs = [(result, packed.forward(x, layer.bias)), (of_x, packed.backward(gradient))]
    is_same = all(stock.stride() == ours.stride() and torch.equal(stock, ours) for stock, ours in pairs)
    return is_same and bool(of_x.any())  # a weight of zeros proves nothing


class _PackedWeights:
    """Packs each layer of one model at its first suitable input, while there is room."""

    def __init__(self) -> None:
        self._room = MEMORY_SHARE * usable_memory()
        self._packed: dict[nn.Conv2d, _Packed] = {}
        self._verdicts: dict[tuple[object, ...], bool] = {}  # by all that the choice of a kernel depends on

    def forward(self, layer: nn.Conv2d, weight: Tensor, x: Tensor) -> Tensor:
        """`weight` is the one that the layer was loaded with. Sharding puts another in its place."""
        may_pack = not torch.compiler.is_compiling() and layer.weight is weight and _suits(weight, x)
        if may_pack and (packed := self._packed_for(layer, x)):
            return _Convolution.apply(x, packed, layer.bias)
        return nn.Conv2d.forward(layer, x)

    def _packed_for(self, layer: nn.Conv2d, x: Tensor) -> _Packed | None:
        packed, size = self._packed.get(layer), 2 * layer.weight.nbytes
        case = (layer.out_channels, layer.bias is None, x.shape, x.stride(), packed.shape if packed else x.shape)
        if self._verdicts.get(case) is False or (not packed and size > self._room):
            return None
        packed = packed or _Packed(layer.weight, x.shape)
        if case not in self._verdicts:
            self._verdicts[case] = _keeps_bits(layer, packed, x)
        if not self._verdicts[case]:
            return None
        if layer not in self._packed:
            self._packed[layer], self._room = packed, self._room - size
        return packed


def _suits(weight: Tensor, x: Tensor) -> bool:
    if not x.is_cpu or weight.requires_grad or torch.is_autocast_enabled("cpu"):
        return False
    is_small = x.numel() <= MOST_POSITIONS * x.shape[1]
    return is_small and x.dtype == weight.dtype == torch.float32 and x.is_contiguous(memory_format=torch.channels_last)


def keep_weights_packed(model: nn.Module) -> None:
    """For a model in channels-last form, whose convolutions' weights do not change from now on."""
    if not onednn.has_packed_convolution():
        return
    weights = _PackedWeights()
    for layer in model.modules():
        if type(layer) is nn.Conv2d and layer.weight.numel() >= LEAST_WEIGHTS:
            form = (layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups, layer.padding_mode)
            if form == ((3, 3), (1, 1), _PADDING, (1, 1), 1, "zeros"):
                layer.forward = partial(weights.forward, layer, layer.weight)  # type: ignore[method-assign]
