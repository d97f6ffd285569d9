"""Pictures as the tensors that a VAE takes and gives."""

from typing import NamedTuple

import numpy
import torch
from PIL import Image
from torch import Tensor

from trainer.datasets.images import decoding
from trainer.datasets.images.buckets import Size


class Pixels(NamedTuple):
    """A sample at the size of its bucket."""

    values: Tensor  # from -1 to 1, on the device: channels, a clip's frames, height, width
    original: Size  # before it was scaled and cropped

    @property
    def size(self) -> Size:
        return self.values.size(-1), self.values.size(-2)


def as_tensor(image: Image.Image) -> Tensor:
    """Channels first, from 0 to 1."""
    return torch.from_numpy(numpy.atleast_3d(numpy.array(image))).permute(2, 0, 1).contiguous() / 255


def fitted(image: Image.Image, size: Size, device: torch.device) -> Pixels:
    return Pixels(as_tensor(decoding.fit(image, size)).to(device) * 2 - 1, image.size)


def as_picture(values: Tensor) -> Image.Image:
    return Image.fromarray(((values + 1) * 127.5).round().clamp(0, 255).byte().permute(1, 2, 0).cpu().numpy())


def framing(original: Size, size: Size) -> Tensor:
    """Height and width of the original, of the crop's corner, and of the result."""
    zoom = max(size[0] / original[0], size[1] / original[1])
    left, top = (round((whole * zoom - kept) / 2) for whole, kept in zip(original, size, strict=True))
    return torch.tensor([original[1], original[0], top, left, size[1], size[0]], dtype=torch.float32)
