"""Qwen-Image."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from trainer.adapters.formats.kohya import Base
from trainer.models.image.attention import attend_by_sample
from trainer.models.image.editing import control_latents
from trainer.models.image.family import Columns, ImageFamily
from trainer.models.image.patches import from_patches, joined_patches
from trainer.models.qwen_image.spec import QwenImageSpec
from trainer.objectives.base import to_device


class QwenImage(ImageFamily):
    """Qwen-Image's transformer, with its VAE called on videos of one frame."""

    spec = QwenImageSpec()
    guidance = 4.0

    def embed(self, encoder: str, captions: Sequence[str]) -> Columns:
        from diffusers import QwenImagePipeline  # it holds the instruction that the model was trained with

        pipeline = QwenImagePipeline(None, None, self.component(encoder), self.tokenizer(encoder), None)
        options = {"device": self.device, "max_sequence_length": self.token_limit}
        return {"text": [pipeline.encode_prompt(caption, **options)[0][0] for caption in captions]}

    def load(self) -> dict[str, nn.Module]:
        models = super().load()
        if self.edition > 1 and self.device.type == "cuda":  # the kernels round differently
            attend_by_sample(self.denoiser, "encoder_hidden_states_mask")
        return models

    def predict(self, noisy: Tensor, time: Tensor, given: Columns) -> Tensor:
        mask = pad_sequence([torch.ones(len(text), dtype=torch.long) for text in given["text"]], batch_first=True)
        images = [noisy, *control_latents(given)]
        output = self.denoiser(
            hidden_states=joined_patches(images),
            timestep=time,
            encoder_hidden_states=pad_sequence(given["text"], batch_first=True),
            encoder_hidden_states_mask=None if mask.all() else to_device(mask, self.device),
            img_shapes=[[(1, image.size(-2) // 2, image.size(-1) // 2) for image in images]] * len(noisy),
        )
        return from_patches(output.sample, noisy)

    def to_latent(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        latent = self.component("vae").encode(pixels[:, :, None]).latent_dist  # a video of one frame
        centre, spread = self._latent_range()
        return (latent.mean[:, :, 0] - centre) / spread, latent.std[:, :, 0] / spread

    def to_pixels(self, latent: Tensor) -> Tensor:
        centre, spread = self._latent_range()
        return self.component("vae").decode((latent * spread + centre)[:, :, None]).sample[:, :, 0]

    def _latent_range(self) -> Tensor:
        config = self.component("vae").config
        return torch.tensor([config.latents_mean, config.latents_std], device=self.device)[..., None, None]

    def describe_base(self) -> Base:
        return Base("qwen_image", "Qwen-Image", "networks.lora_qwen_image")
