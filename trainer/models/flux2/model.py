"""FLUX.2 dev and klein."""

import json
import math
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

from trainer.adapters.formats.kohya import Base
from trainer.models.base import loading
from trainer.models.flux2.spec import Flux2DevSpec, Flux2KleinSpec, Flux2Spec
from trainer.models.image.editing import EditingFamily, control_latents
from trainer.models.image.family import Columns
from trainer.models.image.original_names import Blocks, find_original
from trainer.models.image.patches import from_patches, to_patches
from trainer.objectives.base import to_device
from trainer.objectives.denoising import FlowMatching, Predict

_BLOCKS: Blocks = {
    "transformer_blocks": (
        "double_blocks",
        {
            "img_attn.qkv": ("attn.to_q", "attn.to_k", "attn.to_v"),
            "txt_attn.qkv": ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"),
            "img_attn.proj": ("attn.to_out.0",),
            "txt_attn.proj": ("attn.to_add_out",),
            "img_mlp.0": ("ff.linear_in",),
            "img_mlp.2": ("ff.linear_out",),
            "txt_mlp.0": ("ff_context.linear_in",),
            "txt_mlp.2": ("ff_context.linear_out",),
        },
    ),
    "single_transformer_blocks": ("single_blocks", {"linear1": ("attn.to_qkv_mlp_proj",), "linear2": ("attn.to_out",)}),
}
_BETWEEN_IMAGES = 10  # on the first axis of positions, where the target lies at 0 and each reference after it


class Flux2(EditingFamily):
    """FLUX.2's transformer, called on the patches of the target and then on those of each reference."""

    spec: ClassVar[Flux2Spec]
    guidance = 4.0
    objective: FlowMatching

    @abstractmethod
    def as_chat(self, tokenizer: Any, caption: str) -> str:
        """The text that the language model reads."""

    def embed(self, encoder: str, captions: Sequence[str]) -> Columns:
        """The padding is kept, since the transformer was trained to see it."""
        tokenizer = self.tokenizer(encoder)
        options = {"padding": "max_length", "max_length": self.token_limit, "truncation": True, "return_tensors": "pt"}
        with loading("tokenizer"):
            chats = [self.as_chat(tokenizer, caption) for caption in captions]
        tokens = tokenizer(chats, add_special_tokens=False, **options).to(self.device)
        states = self.component(encoder)(
            tokens.input_ids, attention_mask=tokens.attention_mask, output_hidden_states=True, use_cache=False
        ).hidden_states
        return {"text": list(torch.cat([states[layer] for layer in self.spec.text_layers], -1))}

    def is_cut(self, caption: str) -> bool:
        with loading("tokenizer"):
            return super().is_cut(self.as_chat(self.tokenizer(self.counted_encoder), caption))

    def to_latent(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        latent = self.component("vae").encode(pixels).latent_dist
        centre, spread = self._patch_range()
        mean, std = pixel_unshuffle(latent.mean, 2), pixel_unshuffle(latent.std, 2)
        return pixel_shuffle((mean - centre) / spread, 2), pixel_shuffle(std / spread, 2)

    def to_pixels(self, latent: Tensor) -> Tensor:
        centre, spread = self._patch_range()
        return self.component("vae").decode(pixel_shuffle(pixel_unshuffle(latent, 2) * spread + centre, 2)).sample

    def predict(self, noisy: Tensor, time: Tensor, given: Columns, guidance: float | None = None) -> Tensor:
        text, images = torch.stack(given["text"]), [noisy, *control_latents(given)]
        patches = [to_patches(image) for image in images]
        places = torch.cat([_places(image, index) for index, image in enumerate(images)])
        strength = torch.full_like(time, self.train.guidance if guidance is None else guidance)
        output = self.denoiser(
            hidden_states=torch.cat(patches, 1),
            timestep=time,
            guidance=strength if self.denoiser.config.guidance_embeds else None,
            encoder_hidden_states=text,
            txt_ids=nn.functional.pad(torch.arange(text.size(1), device=self.device)[:, None], (3, 0)),
            img_ids=to_device(places, self.device),
        )
        return from_patches(output.sample[:, : patches[0].size(1)], noisy)

    def guided(self, latent: Tensor, time: Tensor, given: Columns, scale: float) -> Tensor:
        """Where guidance is distilled into the model, one pass gives it."""
        if not self.denoiser.config.guidance_embeds and not self._is_distilled and scale > 1:
            return super().guided(latent, time, given, scale)
        prompt = {name: column[:1] for name, column in given.items()}
        return self.predict(latent[None].to(self.dtype), time[None], prompt, scale)[0].float()

    def run_sampler(self, predict: Predict, noise: Tensor, steps: int) -> Tensor:
        """Its shift depends on the number of steps, and is not the one that training uses."""
        from diffusers.pipelines.flux2.pipeline_flux2 import compute_empirical_mu

        shift = math.exp(compute_empirical_mu(noise[0].numel() // 4, steps))
        return self.objective.sample(predict, noise, steps, shift=shift)

    def original_layer(self, path: str) -> tuple[str, dict[str, int]]:
        return find_original(self.denoiser, path, _BLOCKS, "FLUX.2")

    def _load(self, name: str) -> Any:
        """Of the language model, only the layers that are read. The others' part of its files is never touched."""
        model = super()._load(name)
        if name != "text_encoder":
            return model
        decoder = model.get_decoder()
        del decoder.layers[max(self.spec.text_layers) :]
        decoder.norm = nn.Identity()  # or the last state that is read would be normalised
        return decoder

    def _patch_range(self) -> tuple[Tensor, Tensor]:
        """The mean and spread of each of the values in a patch."""
        vae = self.component("vae")
        return vae.bn.running_mean[:, None, None], (vae.bn.running_var + vae.config.batch_norm_eps).sqrt()[
            :, None, None
        ]

    @cached_property
    def _is_distilled(self) -> bool:
        return bool(json.loads((self.folder / self.spec.config_file).read_bytes()).get("is_distilled"))


class Flux2Dev(Flux2):
    """FLUX.2 dev. Its pipeline's processor needs torchvision, so the tokenizer within it is used alone."""

    spec = Flux2DevSpec()

    def as_chat(self, tokenizer: Any, caption: str) -> str:
        from diffusers.pipelines.flux2.pipeline_flux2 import format_input  # it has the model's system message

        return tokenizer.apply_chat_template(format_input([caption])[0], tokenize=False, add_generation_prompt=False)

    def describe_base(self) -> Base:
        return Base("flux_2_dev", "Flux.2-dev", "networks.lora_flux_2")


class Flux2Klein(Flux2):
    """FLUX.2 klein."""

    spec = Flux2KleinSpec()

    def as_chat(self, tokenizer: Any, caption: str) -> str:
        turns = [{"role": "user", "content": caption}]
        return tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True, enable_thinking=False)

    def describe_base(self) -> Base:
        size = "9b" if self.denoiser.config.num_single_layers > 20 else "4b"
        return Base(f"flux_2_klein_{size}", f"Flux.2-klein-{size}", "networks.lora_flux_2")


def _places(image: Tensor, index: int) -> Tensor:
    """For each patch: its image, row and column, and a zero where a token of text has its place."""
    rows, columns = (torch.arange(side // 2) for side in image.shape[-2:])
    return torch.cartesian_prod(torch.tensor([index * _BETWEEN_IMAGES]), rows, columns, torch.arange(1))
