"""The smallest DDPM checkpoint, by its own configuration."""

import diffusers
import torch

from tests.support.card.models import Model
from tests.support.tiny.pixel_diffusion import ddpm


def cifar_unet():
    return diffusers.UNet2DModel(
        sample_size=32,
        block_out_channels=(128, 256, 256, 256),
        down_block_types=("DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=None,
        downsample_padding=0,
    )


MODELS = {"ddpm": Model("google/ddpm-cifar10-32", ddpm, {"unet": cifar_unet}, torch.float32)}
