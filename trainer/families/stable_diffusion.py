"""Stable Diffusion 1.x and 2.x from diffusers."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy
import torch
from diffusers import AutoencoderKL, DDPMScheduler, UNet2DConditionModel
from PIL.Image import Image
from torch import Tensor, nn

from trainer.data import images
from trainer.data.buckets import nearest_bucket
from trainer.data.findings import Sample
from trainer.data.frozen import Dataset
from trainer.errors import JobError
from trainer.export.adapter import Adapter, Provenance
from trainer.export.diffusers import write_diffusers
from trainer.export.kohya import write_kohya
from trainer.families.base import BadSample, Encoded, Family, Shape, Slot, loading
from trainer.recipe.schema import Samples


class StableDiffusion(Family):
    hub_files: ClassVar = [
        "model_index.json",
        *(f"{part}/*.json" for part in ("unet", "vae", "text_encoder", "tokenizer", "scheduler")),
        "tokenizer/*.txt",
        "text_encoder/model.safetensors",
        *(
            f"{part}/diffusion_pytorch_model{end}.safetensors"
            for part in ("unet", "vae")
            for end in ("", "-?????-of-?????")
        ),
    ]
    shard_size = 64
    cut_warning = "Captions longer than the text encoder's limit are cut"

    unet: Any

    @cached_property
    def encoders(self) -> tuple[Any, Any, Any]:
        """In fp32 whatever the precision: VAEs overflow fp16, and the cache then serves any device."""
        from transformers import CLIPTextModel, CLIPTokenizer  # a resumed job needs neither

        with loading("the encoders"):
            vae = AutoencoderKL.from_pretrained(self.folder / "vae", use_safetensors=True, torch_dtype=torch.float32)
            text = CLIPTextModel.from_pretrained(
                self.folder / "text_encoder", use_safetensors=True, dtype=torch.float32
            )
            tokenizer = CLIPTokenizer.from_pretrained(self.folder / "tokenizer")
        return vae.to(self.device), text.to(self.device), tokenizer

    @torch.no_grad()
    def encode(self, sample: Sample, dataset: Dataset) -> Encoded:
        vae, text_encoder, tokenizer = self.encoders
        assert self.data.resolution
        image = images.load_upright(dataset.image(sample.content["image"]))
        image = images.fit(image, nearest_bucket(image.size, self.data.resolution))
        pixels = torch.from_numpy(numpy.array(image)).permute(2, 0, 1)[None].contiguous().to(self.device) / 127.5 - 1
        latent = vae.encode(pixels).latent_dist

        caption, limit = sample.content["caption"], tokenizer.model_max_length
        tokens = tokenizer(caption, padding="max_length", max_length=limit, truncation=True, return_tensors="pt")
        masked = getattr(text_encoder.config, "use_attention_mask", False)
        mask = tokens.attention_mask.to(self.device) if masked else None
        text = text_encoder(tokens.input_ids.to(self.device), attention_mask=mask)[0]

        scale = vae.config.scaling_factor
        tensors = {"mean": latent.mean * scale, "std": latent.std * scale, "text": text}
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise BadSample("the model's encoders turn it into NaN, even in fp32")
        cut = len(tokenizer(caption).input_ids) > limit
        shape = Shape(f"{image.width}x{image.height}", latent.mean[0, 0].numel(), 1, cut)
        return Encoded({name: tensor[0].cpu().contiguous() for name, tensor in tensors.items()}, shape)

    def load(self) -> nn.Module:
        vars(self).pop("encoders", None)
        with loading("the UNet"):
            self.scheduler = DDPMScheduler.from_pretrained(self.folder / "scheduler")
            self.unet = UNet2DConditionModel.from_pretrained(
                self.folder / "unet", use_safetensors=True, torch_dtype=self.dtype
            )
        if self.scheduler.config.prediction_type not in ("epsilon", "v_prediction"):
            raise JobError("model_invalid", f"Prediction type {self.scheduler.config.prediction_type} is not supported")
        return self.unet.to(self.device)

    def is_default_target(self, path: str) -> bool:
        return ".attentions." in path

    def enable_gradient_checkpointing(self) -> None:
        self.unet.enable_gradient_checkpointing()

    def loss(self, slots: Sequence[Slot]) -> Tensor:
        clean, noise, timesteps = map(torch.stack, zip(*map(self._draw, slots), strict=True))
        text = torch.stack([slot.tensors["text"] for slot in slots])
        noisy = self.scheduler.add_noise(clean, noise, timesteps)
        predicts_noise = self.scheduler.config.prediction_type == "epsilon"
        target = noise if predicts_noise else self.scheduler.get_velocity(clean, noise, timesteps)
        noisy, text = (tensor.to(self.device, self.dtype) for tensor in (noisy, text))
        predicted = self.unet(noisy, timesteps.to(self.device), text).sample
        return (predicted.float() - target.to(self.device)).square().flatten(1).mean(1).sum()

    def _draw(self, slot: Slot) -> tuple[Tensor, Tensor, Tensor]:
        mean, std = slot.tensors["mean"], slot.tensors["std"]
        clean = mean + std * torch.randn(mean.shape, generator=slot.generator("latent"))
        noise = torch.randn(mean.shape, generator=slot.generator("noise"))
        timestep = torch.randint(self.scheduler.config.num_train_timesteps, (), generator=slot.generator("timestep"))
        return clean, noise, timestep

    def generate(self, prompt: str, seed: int, settings: Samples, tick: Callable[[], None]) -> Image:
        from diffusers import EulerDiscreteScheduler, StableDiffusionPipeline

        def after_step(pipeline: Any, step: int, timestep: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            tick()
            return tensors

        vae, text_encoder, tokenizer = self.encoders
        try:
            # Put together by hand: from_pretrained would import whatever classes the model's files name.
            sampler = EulerDiscreteScheduler.from_config(self.scheduler.config)
            parts = (vae, text_encoder, tokenizer, self.unet, sampler)
            pipeline = StableDiffusionPipeline(*parts, None, None, requires_safety_checker=False)
            pipeline.set_progress_bar_config(disable=True)
            assert self.data.resolution
            width, height = nearest_bucket((1, 1), self.data.resolution)
            latents = pipeline(
                prompt,
                height,
                width,
                settings.inference_steps,
                generator=torch.Generator().manual_seed(seed),
                callback_on_step_end=after_step,
                output_type="latent",
            ).images
            with torch.autocast(self.device.type, enabled=False):
                decoded = vae.decode(latents.float() / vae.config.scaling_factor).sample
            return pipeline.image_processor.postprocess(decoded)[0]
        finally:
            del self.encoders

    def export(self, adapter: Adapter, origin: Provenance, folder: Path) -> list[Path]:
        v2 = self.unet.config.cross_attention_dim == 1024
        version = f"sd_v{1 + v2}{'_v' if self.scheduler.config.prediction_type == 'v_prediction' else ''}"
        about_base = {"ss_v2": str(v2), "ss_base_model_version": version}
        return [write_diffusers(adapter, "unet", folder), write_kohya(adapter, origin, about_base, folder)]
