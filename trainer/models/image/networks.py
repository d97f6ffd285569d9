"""The networks of a diffusers pipeline: when each is loaded, and how pixels go through the VAE."""

import gc
import math
import pkgutil
from functools import cached_property, partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from trainer.compat import blocks_of
from trainer.contracts.editions import FIRST_EDITION
from trainer.datasets.images.buckets import Size
from trainer.models.base import Family, loading
from trainer.models.image import tiling
from trainer.models.image.components import load_component
from trainer.models.image.spec import ImageSpec
from trainer.recipe.schema import Samples

_SMALL_SIDE = 64


class Networks(Family):
    """A denoiser, with the VAE and the text encoders that are loaded only while they are needed."""

    libraries: ClassVar[tuple[str, ...]] = (
        "diffusers.models.autoencoders",
        "diffusers.schedulers.scheduling_ddim",
        "transformers.modeling_utils",
    )

    spec: ClassVar[ImageSpec]
    denoiser: Any

    def component(self, name: str) -> Any:
        if name not in self._loaded:
            model, is_live = self._load(name), name in self.live_encoders
            if name == "vae" or (is_live and name in self.spec.tunable):
                model.to(self.device)
            else:
                self.placement.place_encoder(model, runs_at_every_step=is_live)
            self._loaded[name] = model
        return self._loaded[name]

    def release(self, name: str) -> None:
        self._loaded.pop(name, None)

    def tokenizer(self, encoder: str) -> Any:
        from transformers import AutoTokenizer  # a resumed job needs none

        if (name := encoder.replace("text_encoder", "tokenizer")) not in self._loaded:
            with loading(name):
                self._loaded[name] = AutoTokenizer.from_pretrained(self.folder / name, trust_remote_code=False)
        return self._loaded[name]

    def load(self) -> dict[str, nn.Module]:
        for name in self.spec.components.keys() - self.live_encoders:
            self.release(name)
        if self.device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()
        self.denoiser = self._load(self.spec.denoiser)
        live = {name: self.component(name) for name in self.live_encoders}
        return {self.spec.denoiser: self.denoiser} | {name: live[name] for name in self.spec.tunable if self.tune_text}

    def also_quantised(self, model: nn.Module) -> list[str]:
        if self.edition == FIRST_EDITION:
            return []
        linear = {layer for block in blocks_of(model) for layer in block.modules() if isinstance(layer, nn.Linear)}
        return [path for path, layer in model.named_modules() if layer in linear]

    def enable_gradient_checkpointing(self) -> None:
        self.denoiser.enable_gradient_checkpointing()

    @property
    def live_encoders(self) -> list[str]:
        return self.spec.live_encoders(self.data, self.tune_text)

    @property
    def cached_encoders(self) -> list[str]:
        return [name for name in self.spec.text_encoders if name not in self.live_encoders]

    def to_latent(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and spread of the latent, scaled as the denoiser takes it."""
        vae = self.component("vae")
        latent, scale = vae.encode(pixels).latent_dist, vae.config.scaling_factor
        return (latent.mean - (vae.config.shift_factor or 0)) * scale, latent.std * scale

    def to_pixels(self, latent: Tensor) -> Tensor:
        vae = self.component("vae")
        return vae.decode(latent / vae.config.scaling_factor + (vae.config.shift_factor or 0)).sample

    def encode_pixels(self, sides: Tensor) -> tuple[Tensor, Tensor]:
        """`to_latent` of a batch, in as many pieces as its size calls for."""
        area = sides[0, 0].numel()
        if self.edition == FIRST_EDITION or len(sides) * area <= tiling.MOST_PIXELS_ENCODED:
            return self.to_latent(sides)
        with tiling.tiled(self.component("vae"), tiling.ENCODING_TILE if area > tiling.MOST_PIXELS_ENCODED else None):
            means, spreads = zip(*(self.to_latent(side[None]) for side in sides), strict=True)
        return torch.cat(means), torch.cat(spreads)

    def decode(self, latent: Tensor, size: Size) -> Tensor:
        """`to_pixels` of one latent, in tiles if the card has no room for it whole."""
        fits_whole = math.prod(size) * tiling.DECODING_BYTES_PER_PIXEL <= self.placement.free_bytes()
        side = None if fits_whole else tiling.DECODING_TILE
        with torch.autocast(self.device.type, enabled=False), tiling.tiled(self.component("vae"), side):
            return self.to_pixels(latent[None])[0]

    def latent_shape(self, size: Size, settings: Samples) -> tuple[int, ...]:
        """Of the noise that a sample starts from."""
        with torch.autocast(self.device.type, enabled=False):
            small = self.to_latent(torch.zeros(1, 3, _SMALL_SIDE, _SMALL_SIDE, device=self.device))[0]
        shrinkage = _SMALL_SIDE // small.size(-1)
        return small.size(1), size[1] // shrinkage, size[0] // shrinkage

    @cached_property
    def _loaded(self) -> dict[str, Any]:
        return {}

    def _load(self, name: str) -> Any:
        kind = pkgutil.resolve_name(self.spec.components[name])
        if name == "vae" or name in self.spec.tunable:  # small, and VAEs overflow fp16
            dtype = torch.float32
        else:  # T5 and Qwen overflow it too
            dtype = torch.bfloat16 if name.startswith("text_encoder") and self.dtype == torch.float16 else self.dtype
        read = partial(load_component, kind, name, self.folder, self.weights.get(name), dtype, self.edition)
        return self.shelf.take(name, read)
