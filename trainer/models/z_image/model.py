"""Z-Image, and its distilled Turbo form, which is trained under `model.assistant_adapter`."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from trainer.adapters.formats.kohya import Base
from trainer.models.image.attention import attend_by_sample
from trainer.models.image.family import Columns, ImageFamily
from trainer.models.z_image.spec import ZImageSpec


class ZImage(ImageFamily):
    """Z-Image's transformer, which takes a list of images and of captions of any length."""

    spec = ZImageSpec()
    guidance = 4.0

    def embed(self, encoder: str, captions: Sequence[str]) -> Columns:
        def one(caption: str) -> Tensor:
            tokenizer, turns = self.tokenizer(encoder), [{"role": "user", "content": caption}]
            text = tokenizer.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=True, enable_thinking=True
            )
            tokens = tokenizer(text, truncation=True, max_length=self.token_limit, return_tensors="pt")
            output = self.component(encoder)(tokens["input_ids"].to(self.device), output_hidden_states=True)
            return output.hidden_states[-2][0]

        return {"text": [one(caption) for caption in captions]}

    def load(self) -> dict[str, nn.Module]:
        models = super().load()
        if self.edition > 1 and self.device.type == "cuda":  # the kernels round differently
            attend_by_sample(self.denoiser, "attention_mask")
        return models

    def predict(self, noisy: Tensor, time: Tensor, given: Columns) -> Tensor:
        # Its time runs the other way, from noise to image, and so does its velocity.
        frames = self.denoiser(list(noisy[:, :, None]), 1 - time, given["text"], return_dict=False)[0]
        return -torch.stack(frames)[:, :, 0]

    def kohya_name(self, original: str) -> str:
        """ComfyUI fuses this model's attention layers, and finds the separate ones only under these names."""
        return f"diffusion_model.{original}"

    def describe_base(self) -> Base:
        return Base("z_image", "Z-Image", "networks.lora_zimage")
