"""Wan from text, and what all of its variants share. A still is a clip of one frame."""

import html
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor, nn

from trainer.adapters.formats.kohya import Base
from trainer.datasets.clips.decoding import BadClip
from trainer.datasets.clips.frames import load_frames, sample_length
from trainer.datasets.clips.kind import Clips
from trainer.datasets.clips.video import Video
from trainer.datasets.findings import Sample
from trainer.datasets.frozen import Dataset
from trainer.datasets.images.buckets import Size
from trainer.models.base import BadSample, Encoded, Remember, Shape
from trainer.models.image import clips, tiling
from trainer.models.image.family import Columns, ImageFamily
from trainer.models.image.pictures import Pixels, as_picture
from trainer.models.image.spec import TEXT_TOKENS
from trainer.models.wan.names import original_name
from trainer.models.wan.spec import WanSpec
from trainer.recipe.schema import Samples

TIME_SCALE = 1000
LATENT_PIXELS_IN_A_PATCH = 2 * 2


class Wan(ImageFamily):
    """Pixels and latents are channels, frames, height and width."""

    spec: ClassVar[WanSpec] = WanSpec()
    guidance = 5.0
    shard_size = 4
    cut_warning = f"Captions longer than the text encoder's {TEXT_TOKENS} tokens are cut"

    def encode(self, sample: Sample, dataset: Dataset) -> Encoded:
        encoded = super().encode(sample, dataset)
        return encoded._replace(shape=encoded.shape._replace(group=encoded.shape.group.removesuffix("x1")))

    def read_pixels(self, content: Mapping[str, Any], dataset: Dataset) -> Pixels:
        """They stay on the host, until the VAE takes one side at a time."""
        try:
            frames = torch.from_numpy(load_frames(content, dataset, self.data))
        except BadClip as error:
            raise BadSample(str(error)) from error
        values = frames.permute(3, 0, 1, 2).contiguous().float().div_(255).mul_(2).sub_(1)
        return Pixels(values, (values.size(-1), values.size(-2)))

    def preview(self, sample: Sample, dataset: Dataset) -> list[dict[str, Any]]:
        return [Clips().preview(sample, dataset, self.data, self.edition)]

    def embed(self, encoder: str, captions: Sequence[str]) -> Columns:
        """Without their padding, which is zeros."""
        cleaned = [" ".join(html.unescape(html.unescape(caption)).split()) for caption in captions]
        tokens = self.tokenizer(encoder)(cleaned, truncation=True, max_length=TEXT_TOKENS).input_ids
        model = self.component(encoder)
        return {"text": [model(torch.tensor([ids], device=self.device)).last_hidden_state[0] for ids in tokens]}

    def prepare(self, settings: Samples, remember: Remember) -> None:
        self.spec.check_sizes(self.data, settings)  # `generate` may have changed the settings
        super().prepare(settings, remember)

    def work(self, shape: Shape) -> int:
        """Attention grows with the square of the patches. At `even` of them, it has the FLOPs of the linear layers."""
        config, patches = self.denoiser.config, shape.size / LATENT_PIXELS_IN_A_PATCH
        even = 3 * config.num_attention_heads * config.attention_head_dim + config.ffn_dim
        return round(shape.size * (1 + patches / even))

    def predict(self, noisy: Tensor, time: Tensor, given: Columns) -> Tensor:
        return self.predict_with(self.denoiser, noisy, time * TIME_SCALE, given)

    def predict_with(self, denoiser: nn.Module, noisy: Tensor, timestep: Tensor, given: Columns) -> Tensor:
        text = torch.stack([nn.functional.pad(text, (0, 0, 0, TEXT_TOKENS - len(text))) for text in given["text"]])
        image = torch.stack(given["image"]) if "image" in given else None
        return denoiser(noisy, timestep, text, image).sample

    def guided(self, latent: Tensor, time: Tensor, given: Columns, scale: float) -> Tensor:
        """In a pass each, since one clip keeps a card busy and two might not fit."""

        def predict(row: int) -> Tensor:
            return self._predict(latent[None], time[None], {name: [column[row]] for name, column in given.items()})[0]

        return predict(0) if scale == 1 else predict(1).lerp(predict(0), scale)

    def to_latent(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        latent = self.component("vae").encode(pixels.to(self.device)).latent_dist
        centre, spread = self._latent_range()
        return (latent.mean - centre) / spread, latent.std / spread

    def to_pixels(self, latent: Tensor) -> Tensor:
        centre, spread = self._latent_range()
        return self.component("vae").decode(latent * spread + centre).sample

    def encode_pixels(self, sides: Tensor) -> tuple[Tensor, Tensor]:
        vae, side = self.component("vae"), clips.encoding_tile(sides.size(-1) * sides.size(-2))
        # Of a VAE that folds patches into channels, the encoder's tiles are measured after that.
        with tiling.tiled(vae, side and side // (vae.config.patch_size or 1)):
            means, spreads = zip(*(self.to_latent(one[None]) for one in sides), strict=True)
        return torch.cat(means), torch.cat(spreads)

    def decode(self, latent: Tensor, size: Size) -> Tensor:
        """If memory runs out here, the minutes that the latent took are not spent again."""
        vae = self.component("vae")
        side = clips.decoding_tile(math.prod(size), latent.size(1), self.placement.free_bytes())
        with torch.autocast(self.device.type, enabled=False), tiling.tiled(vae, side):
            return self.placement.with_room(partial(self.to_pixels, latent[None]))[0].cpu()

    def sample_frames(self, settings: Samples) -> int:
        assert self.dataset
        return sample_length(settings, self.dataset)

    def latent_shape(self, size: Size, settings: Samples) -> tuple[int, ...]:
        shrinkage, frames = self.spec.patch_side // 2, clips.latent_frames(self.sample_frames(settings))
        return self.denoiser.config.out_channels, frames, size[1] // shrinkage, size[0] // shrinkage

    def as_sample(self, pixels: Tensor) -> Image.Image | Video:
        if pixels.size(1) == 1:
            return as_picture(pixels[:, 0])
        frames = pixels.add_(1).mul_(127.5).round_().clamp_(0, 255).byte().permute(1, 2, 3, 0)
        return Video(frames.numpy(), self.data.fps or self.spec.fps)

    def original_layer(self, path: str) -> tuple[str, dict[str, int]]:
        return original_name(path), {path: 0}

    def kohya_name(self, original: str) -> str:
        """ComfyUI and diffusers both read this spelling, whichever layers are trained."""
        return f"diffusion_model.{original}"

    def describe_base(self) -> Base:
        return Base("wan", "wan2.1", "networks.lora_wan")

    def _latent_range(self) -> Tensor:
        config = self.component("vae").config
        return torch.tensor([config.latents_mean, config.latents_std], device=self.device)[..., None, None, None]
