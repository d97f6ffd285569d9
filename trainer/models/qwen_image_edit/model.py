"""Qwen-Image-Edit and Plus.

The embedding of a caption depends on the control images, so a sample is cached with one for each side, and for caption
dropout with those of the empty caption too.
"""

import math
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import torch
from PIL import Image, ImageOps
from torch import Tensor

from trainer.adapters.formats.kohya import Base
from trainer.models.base import BadSample, Remember, loading
from trainer.models.image.editing import EditingFamily
from trainer.models.image.family import Columns, as_given, side_of
from trainer.models.image.patches import from_patches, to_patches
from trainer.models.qwen_image.model import QwenImage
from trainer.models.qwen_image_edit.spec import PLUS_PIXELS_SHOWN, QwenImageEditPlusSpec, QwenImageEditSpec
from trainer.objectives.base import Slot, Tensors
from trainer.recipe.schema import Samples

_PAD = "<|image_pad|>"


class QwenImageEdit(EditingFamily, QwenImage):
    """Qwen-Image, whose text encoder and transformer are both given the control image."""

    spec = QwenImageEditSpec()

    def encode_caption(self, caption: str, controls: Sequence[Image.Image]) -> Tensors:
        sides = {"given": controls}
        if self.data.flip:
            sides["mirrored"] = [ImageOps.mirror(control) for control in controls]
        tensors = {f"{side}.text": self._embed_with(caption, images) for side, images in sides.items()}
        if self.data.caption_dropout:
            tensors |= {f"uncaptioned.{side}.text": self._embed_with("", images) for side, images in sides.items()}
        return tensors

    def given_at_step(self, slot: Slot, caption: str) -> Tensors:
        row = super().given_at_step(slot, caption)
        return row if caption else row | as_given(row, f"uncaptioned.{'mirrored' if side_of(slot) else 'given'}.")

    def prepare_texts(self, settings: Samples, remember: Remember, controls: Sequence[Image.Image], name: str) -> None:
        def embed(text: str) -> Tensors:
            return {"given.text": self._embed_with(text, controls)}

        texts = map(self.with_trigger, [*settings.prompts, settings.negative_prompt] if settings.prompts else [])
        self._texts = {}  # the empty caption of training is each sample's own
        self._prompts = {text: remember(f"{name} {text}", partial(embed, text)) for text in texts}

    def given_to_sample(self, text: str) -> Tensors:
        return super().given_to_sample(text) | self._prompts[text]

    def guided(self, latent: Tensor, time: Tensor, given: Columns, scale: float) -> Tensor:
        """As in the stock pipelines, each patch keeps the length that it has without guidance."""
        both = to_patches(self._predict(torch.stack([latent] * 2), time.repeat(2), given))
        wanted, unwanted = both[:1], both[1:]
        steered = unwanted + scale * (wanted - unwanted)
        lengths = wanted.norm(dim=-1, keepdim=True) / steered.norm(dim=-1, keepdim=True).clamp(min=1e-12)
        return from_patches(steered * lengths, latent)[0]

    def describe_base(self) -> Base:
        return Base("qwen_image_edit", "Qwen-Image-Edit", "networks.lora_qwen_image")

    def as_shown(self, control: Image.Image) -> Image.Image:
        """What the text encoder sees of it."""
        return control

    def user_turn(self, images: int, caption: str) -> str:
        """What goes into the pipeline's template. Its one image is in the template itself."""
        return caption

    @cached_property
    def _stock(self) -> Any:
        """The pipeline without its networks. It holds the instruction that the model was trained with."""
        import diffusers

        return getattr(diffusers, self.spec.pipeline)(None, None, None, None, None, None)

    @cached_property
    def _image_processor(self) -> Any:
        """Pillow's, so that every host gets the same pixels. The whole processor would need torchvision."""
        from transformers import Qwen2VLImageProcessorPil

        with loading("processor"):
            return Qwen2VLImageProcessorPil.from_pretrained(self.folder / "processor")

    def _embed_with(self, caption: str, controls: Sequence[Image.Image]) -> Tensor:
        tokenizer, processor = self.tokenizer("text_encoder"), self._image_processor
        try:
            images = processor(images=[self.as_shown(control) for control in controls], return_tensors="pt")
        except ValueError as error:
            raise BadSample(f"the text encoder cannot read its control ({error})") from None
        words = tokenizer(caption := caption.replace(_PAD, ""), add_special_tokens=False, verbose=False).input_ids
        if len(words) > self.token_limit:
            caption = tokenizer.decode(words[: self.token_limit])
        first, *rest = self._stock.prompt_template_encode.format(self.user_turn(len(controls), caption)).split(_PAD)
        counts = (images["image_grid_thw"].prod(-1) // processor.merge_size**2).tolist()
        text = first + "".join(_PAD * count + part for count, part in zip(counts, rest, strict=True))
        ids = tokenizer(text, return_tensors="pt", verbose=False).input_ids
        return self.placement.with_room(partial(self._read, ids, dict(images)))

    def _read(self, ids: Tensor, images: Tensors) -> Tensor:
        encoder = self.component("text_encoder")
        # Without the types, transformers numbers an image's tokens as text, which the model was not trained with.
        inputs = images | {"input_ids": ids, "mm_token_type_ids": (ids == encoder.config.image_token_id).int()}
        output = encoder.model(**{name: tensor.to(self.device) for name, tensor in inputs.items()}, use_cache=False)
        return output.last_hidden_state[0, self._stock.prompt_template_encode_start_idx :].cpu().contiguous()


class QwenImageEditPlus(QwenImageEdit):
    """Its text encoder sees each of several images, small and numbered."""

    spec = QwenImageEditPlusSpec()

    def as_shown(self, control: Image.Image) -> Image.Image:
        aspect = control.width / control.height
        width = math.sqrt(PLUS_PIXELS_SHOWN * aspect)
        columns, rows = (max(round(side / 32), 1) for side in (width, width / aspect))
        return control.resize((32 * columns, 32 * rows), Image.Resampling.LANCZOS)

    def user_turn(self, images: int, caption: str) -> str:
        return "".join(f"Picture {at + 1}: <|vision_start|>{_PAD}<|vision_end|>" for at in range(images)) + caption
