"""Stable Diffusion 1.x and 2.x."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from trainer.adapters.formats.kohya import Base
from trainer.models.image.clip import joined_layer, piece_size, read_in_pieces
from trainer.models.image.family import Columns, ImageFamily
from trainer.models.stable_diffusion.packed_weights import keep_weights_packed
from trainer.models.stable_diffusion.spec import StableDiffusionSpec


class StableDiffusion(ImageFamily):
    """A UNet, and CLIP read in pieces."""

    spec = StableDiffusionSpec()
    guidance = 7.5
    shard_size = 64

    @property
    def token_limit(self) -> int:
        size = piece_size(self.tokenizer("text_encoder"))
        return math.ceil((self.data.caption_tokens or size) / size) * size

    def embed(self, encoder: str, captions: Sequence[str]) -> Columns:
        model = self.component(encoder)
        pieces = read_in_pieces(model, self.tokenizer(encoder), captions, self.token_limit)
        final_norm = getattr(model, "text_model", model).final_layer_norm
        return {"text": list(final_norm(joined_layer(pieces, self.data.clip_skip)))}

    def load(self) -> dict[str, nn.Module]:
        models = super().load()
        self.denoiser.to(memory_format=torch.channels_last)  # or its attention blocks make each convolution copy
        keep_weights_packed(self.denoiser)
        return models

    def predict(self, noisy: Tensor, time: Tensor, given: Columns) -> Tensor:
        return self.denoiser(noisy, time, torch.stack(given["text"])).sample

    def describe_base(self) -> Base:
        v2, velocity = self.denoiser.config.cross_attention_dim == 1024, self.objective.prediction == "v_prediction"
        architecture = f"stable-diffusion-v2-{'768-v' if velocity else '512'}" if v2 else "stable-diffusion-v1"
        version = "sd_v2" if v2 else "sd_v1"
        return Base(f"{version}_v" if velocity else version, architecture, "networks.lora", self.objective.prediction)
