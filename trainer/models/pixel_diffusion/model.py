"""Unconditional pixel diffusion."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from PIL.Image import Image
from torch import Tensor

from trainer.adapters.adapter import Adapter, Provenance
from trainer.adapters.formats.card import write_card
from trainer.adapters.formats.kohya import Base
from trainer.datasets.clips.video import Video
from trainer.datasets.images.buckets import Size
from trainer.datasets.order import derive_seed
from trainer.errors import JobError
from trainer.models.image.family import Columns, ImageFamily
from trainer.models.pixel_diffusion.spec import PixelDiffusionSpec
from trainer.recipe.schema import Samples
from trainer.sources.component_files import folder_of

# DDPMPipeline has no load_lora_weights, and its UNet lacks only the mixin.
LOADING = """\
class UNet(diffusers.UNet2DModel, diffusers.loaders.PeftAdapterMixin): ...
pipeline.unet.__class__ = UNet
pipeline.unet.load_lora_adapter(THIS_FOLDER, weight_name="pytorch_lora_weights.safetensors", prefix="unet")"""


class PixelDiffusion(ImageFamily):
    """A picture is its own latent, and the UNet is given nothing but the time."""

    spec = PixelDiffusionSpec()
    guidance = 1
    shard_size = 256
    libraries = ("diffusers.models.unets.unet_2d", "diffusers.schedulers.scheduling_ddim")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.weights = {"unet": folder_of(self.folder, "unet")}

    def embed(self, encoder: str, captions: Sequence[str]) -> Columns:
        return {}

    def is_cut(self, caption: str) -> bool:
        return False

    def encode_pixels(self, sides: Tensor) -> tuple[Tensor, Tensor]:
        return sides, torch.zeros(len(sides))

    def latent_shape(self, size: Size, settings: Samples) -> tuple[int, ...]:
        return 3, size[1], size[0]

    def decode(self, latent: Tensor, size: Size) -> Tensor:
        return latent

    def predict(self, noisy: Tensor, time: Tensor, given: Columns) -> Tensor:
        step, (height, width) = 2 ** (len(self.denoiser.down_blocks) - 1), noisy.shape[2:]
        if height % step or width % step:
            advice = "Change data.bucket_step, or samples.size."
            raise JobError(
                "recipe_invalid", f"This UNet needs sides in multiples of {step}: {width}x{height}. {advice}"
            )
        return self.denoiser(noisy, time).sample

    def generate(self, prompt: str, seed: int, settings: Samples, tick: Callable[[], None]) -> Image | Video:
        """A prompt only names a picture: its words choose the noise."""
        return super().generate(prompt, derive_seed(seed, prompt), settings, tick)

    def guided(self, latent: Tensor, time: Tensor, given: Columns, scale: float) -> Tensor:
        return self._predict(latent[None], time[None], given)[0]

    def describe_base(self) -> Base:
        return Base("ddpm", "ddpm", "networks.lora", self.objective.prediction)

    def export(self, adapter: Adapter, origin: Provenance, folder: Path) -> list[Path]:
        files = super().export(adapter, origin, folder)
        write_card(origin, "diffusers", folder, LOADING)
        return files
