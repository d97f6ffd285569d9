"""A model without the values of its weights, and a sum by which such values are known again."""

import copy
import math

import torch
from torch import Tensor, nn


def can_outline(model: nn.Module) -> bool:
    """Not so with the weights of bitsandbytes, for one, which are more than their values."""
    return all(type(weight) is nn.Parameter and weight.is_cpu for weight in model.parameters())


def outline_of(model: nn.Module) -> nn.Module:
    """A copy that shares nothing with the model. Each weight is a blank of its shape and type, and takes no memory."""
    return copy.deepcopy(model, {id(weight): _blank(weight) for weight in model.parameters()})


def _blank(weight: nn.Parameter) -> nn.Parameter:
    value = torch.full((), math.nan if weight.is_floating_point() else 0, dtype=weight.dtype)
    blank = nn.Parameter(value.expand(weight.shape), weight.requires_grad)
    vars(blank).update(vars(weight))
    return blank


def checksum(tensor: Tensor) -> int:
    """Of its bytes, at the speed of memory and the same on any device. It finds accidents, and no forgery."""
    data = tensor.detach().contiguous().view(tensor.numel()).view(torch.uint8)
    if data.storage_offset() % 8:
        data = data.clone()
    whole = len(data) // 8 * 8
    return int(data[:whole].view(torch.int64).sum() + data[whole:].sum())
