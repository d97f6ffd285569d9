"""Latents as the sequences of 2x2 patches that transformers take."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


def to_patches(latent: Tensor) -> Tensor:
    return nn.functional.pixel_unshuffle(latent, 2).flatten(2).transpose(1, 2)


def joined_patches(latents: Sequence[Tensor]) -> Tensor:
    """The target's, followed by those of any control images."""
    patches = [to_patches(latent) for latent in latents]
    return torch.cat(patches, 1) if len(patches) > 1 else patches[0]


def from_patches(patches: Tensor, like: Tensor) -> Tensor:
    """Any that follow the target's are left out."""
    rows, columns = (side // 2 for side in like.shape[-2:])
    own = patches[:, : rows * columns]
    return nn.functional.pixel_shuffle(own.transpose(1, 2).unflatten(2, (rows, columns)), 2)
