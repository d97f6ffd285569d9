"""oneDNN's convolutions of stride 1, on weights that are already in its own layout."""

from collections.abc import Sequence

import torch
from torch import Tensor

_ZEROS, _ONES = [0, 0], [1, 1]


def has_packed_convolution() -> bool:
    return hasattr(torch.ops.mkldnn, "_reorder_convolution_transpose_weight")


def pack_convolution(weight: Tensor, padding: Sequence[int], input_shape: Sequence[int]) -> Tensor:
    return torch.ops.mkldnn._reorder_convolution_weight(weight, padding, _ONES, _ONES, 1, input_shape)


def packed_convolution(x: Tensor, packed: Tensor, bias: Tensor | None, padding: Sequence[int]) -> Tensor:
    return torch.ops.mkldnn._convolution_pointwise(x, packed, bias, padding, _ONES, _ONES, 1, "none", [], "")


def pack_transposed(weight: Tensor, padding: Sequence[int], input_shape: Sequence[int]) -> Tensor:
    return torch.ops.mkldnn._reorder_convolution_transpose_weight(weight, padding, _ZEROS, _ONES, _ONES, 1, input_shape)


def packed_transposed(x: Tensor, packed: Tensor, padding: Sequence[int]) -> Tensor:
    """The transposed convolution, which takes the gradient of a result to that of the input."""
    convolve = torch.ops.mkldnn._convolution_transpose_pointwise
    return convolve(x, packed, None, padding, _ZEROS, _ONES, _ONES, 1, "none", [], "")
