"""A layer with its adapter. It computes what PEFT's layers do, in fewer passes over memory."""

from typing import Any

import torch
from torch import Tensor, nn

from trainer.adapters.lora.fused_linear import FrozenLinear, product
from trainer.adapters.wrapper import Draws, Wrapper, apply_weight, is_transposed, weight_shape
from trainer.datasets.order import derive_seed

_PLAIN = (nn.Linear, FrozenLinear, nn.Conv2d)


class SlotDropout(nn.Module):
    """Dropout whose mask for a sample depends only on that sample's seed and on the layer.

    So the mask is the same in any micro-batch, after a resume, and when gradient checkpointing computes it again.
    """

    def __init__(self, rate: float, path: str, draws: Draws) -> None:
        super().__init__()
        self.rate, self.path, self.draws = rate, path, draws

    @torch.compiler.disable  # the seeds change at every step
    def forward(self, x: Tensor) -> Tensor:
        if not self.draws:
            return x
        noise = torch.ones(x.shape, device=x.device)
        for (seed, _), part in zip(self.draws, self._by_sample(noise), strict=False):
            part.uniform_(generator=torch.Generator(x.device).manual_seed(derive_seed(seed, self.path)))
        return x * (noise >= self.rate) / (1 - self.rate)

    def _by_sample(self, noise: Tensor) -> list[Tensor]:
        lengths = [length for _, length in self.draws]
        if len(noise) == len(lengths) and (noise.dim() > 2 or lengths[0] is None):
            return [row[:length] for row, length in zip(noise, lengths, strict=True)]
        if noise.dim() > 2 and noise.shape[:2] == (1, sum(filter(None, lengths))):  # packed into one row
            return list(noise[0].split(lengths))
        return [noise]  # layers that see samples merged, such as experts and the head, get one mask for all


class AdaptedLayer(Wrapper):
    """A frozen linear or convolution layer, and the low-rank change to it."""

    def __init__(self, base: Any, rank: int, alpha: float, dora: bool, dropout: SlotDropout | None) -> None:
        super().__init__(base)
        self.dropout = dropout
        self.rank, self.alpha, self.scale = rank, alpha, alpha / rank
        self._is_convolution = isinstance(base, nn.Conv2d)
        shape = weight_shape(base)
        self.down = nn.Parameter(torch.zeros(rank, *shape[1:]))
        self.up = nn.Parameter(torch.zeros(shape[0], rank, *[1] * (len(shape) - 2)))
        self.magnitude = nn.Parameter(self._norms(self._weight).cpu()) if dora else None
        self._is_pointwise = (
            self._is_convolution and base.kernel_size == base.stride == (1, 1) and not any(base.padding)
        )

    def forward(self, x: Tensor) -> Tensor:
        if not self.is_enabled:
            return self.base_layer(x)
        base, dropped = self.base_layer, x if self.dropout is None else self.dropout(x)
        if dropped is x and self.magnitude is None and (type(base) in _PLAIN or is_transposed(base)):
            if not self._is_convolution:
                return product(x, self._weight, base.bias, self.down, self.up, self.scale)
            if self._is_pointwise:
                weight, down, up = (tensor.flatten(1) for tensor in (base.weight, self.down, self.up))
                return product(x.movedim(1, -1), weight, base.bias, down, up, self.scale).movedim(-1, 1)
        result = base(x)
        change = self._branch(dropped)
        if self.magnitude is None:
            return result.add(change, alpha=self.scale).to(result.dtype)
        frozen = result if dropped is x else base(dropped)
        return (result + self._rescaled(self.magnitude, frozen, change)).to(result.dtype)

    @property
    def _weight(self) -> Tensor:
        return self.base_layer.weight.T if is_transposed(self.base_layer) else self.base_layer.weight

    def _branch(self, x: Tensor) -> Tensor:
        low = apply_weight(self.base_layer, x, self.down)
        return nn.functional.conv2d(low, self.up) if self._is_convolution else nn.functional.linear(low, self.up)

    def _rescaled(self, magnitude: Tensor, frozen: Tensor, change: Tensor) -> Tensor:
        """DoRA: what giving each output of the merged weight its learned magnitude adds to the frozen layer's."""
        with torch.no_grad(), torch.autocast(frozen.device.type, enabled=False):
            norms = self._norms(self._weight.flatten(1) + self.scale * self.up.flatten(1) @ self.down.flatten(1))
        if (bias := self.base_layer.bias) is not None:
            frozen = frozen - bias.view(norms.shape)
        ratio = magnitude / norms
        return (ratio - 1) * frozen + ratio * self.scale * change

    def _norms(self, weight: Tensor) -> Tensor:
        norms = weight.detach().float().flatten(1).norm(dim=1)
        return norms.view(1, -1, 1, 1) if self._is_convolution else norms
