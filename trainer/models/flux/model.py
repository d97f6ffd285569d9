"""Flux.1, dev and schnell."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trainer.adapters.formats.kohya import Base
from trainer.models.flux.spec import FluxSpec
from trainer.models.image.clip import read_in_pieces
from trainer.models.image.editing import control_latents
from trainer.models.image.family import Columns, ImageFamily
from trainer.models.image.original_names import FLUX_BLOCKS, find_original
from trainer.models.image.patches import from_patches, joined_patches
from trainer.objectives.base import to_device


class Flux(ImageFamily):
    """Flux's transformer, called on patches, and its two text encoders."""

    spec = FluxSpec()
    guidance = 3.5
    counted_encoder = "text_encoder_2"

    def embed(self, encoder: str, captions: Sequence[str]) -> Columns:
        model, tokenizer = self.component(encoder), self.tokenizer(encoder)
        if encoder == "text_encoder":
            return {"pooled": list(read_in_pieces(model, tokenizer, captions, None)[0].pooler_output)}
        options = {"padding": "max_length", "max_length": self.token_limit, "truncation": True, "return_tensors": "pt"}
        return {"text": list(model(tokenizer(list(captions), **options).input_ids.to(self.device))[0])}

    def predict(self, noisy: Tensor, time: Tensor, given: Columns, guidance: float | None = None) -> Tensor:
        text, images = torch.stack(given["text"]), [noisy, *control_latents(given)]
        places = torch.cat([_places(image, index) for index, image in enumerate(images)])
        strength = torch.full_like(time, self.train.guidance if guidance is None else guidance)
        output = self.denoiser(
            hidden_states=joined_patches(images),
            timestep=time,
            guidance=strength if self.denoiser.config.guidance_embeds else None,
            pooled_projections=torch.stack(given["pooled"]),
            encoder_hidden_states=text,
            txt_ids=torch.zeros(text.shape[1], 3, device=self.device),
            img_ids=to_device(places.float(), self.device),
        )
        return from_patches(output.sample, noisy)

    def guided(self, latent: Tensor, time: Tensor, given: Columns, scale: float) -> Tensor:
        """Guidance is distilled into the model, which takes its strength as an input."""
        prompt = {name: column[:1] for name, column in given.items()}
        return self.predict(latent[None].to(self.dtype), time[None], prompt, scale)[0].float()

    def original_layer(self, path: str) -> tuple[str, dict[str, int]]:
        return find_original(self.denoiser, path, FLUX_BLOCKS, "Flux")

    def describe_base(self) -> Base:
        return Base(
            "flux1", f"flux-1-{'dev' if self.denoiser.config.guidance_embeds else 'schnell'}", "networks.lora_flux"
        )


def _places(latent: Tensor, index: int) -> Tensor:
    """Of each patch: the number of its image, its row and its column."""
    return torch.cartesian_prod(torch.tensor([index]), *(torch.arange(side // 2) for side in latent.shape[-2:]))
