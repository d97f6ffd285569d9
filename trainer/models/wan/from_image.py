"""Wan from an image. In training that is the clip's first frame."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor, nn

from trainer.adapters.formats.kohya import Base
from trainer.datasets.clips.frames import load_frames
from trainer.datasets.findings import Sample
from trainer.datasets.frozen import Dataset
from trainer.datasets.images import decoding
from trainer.datasets.images.buckets import Buckets, Size
from trainer.datasets.images.controls import sample_controls
from trainer.errors import JobError
from trainer.files import digest, sha256_file
from trainer.models.base import Encoded, Remember, loading
from trainer.models.image.clips import FRAMES_IN_A_LATENT
from trainer.models.image.family import Columns
from trainer.models.image.pictures import Pixels, as_picture, fitted
from trainer.models.wan.model import LATENT_PIXELS_IN_A_PATCH, Wan
from trainer.models.wan.spec import Wan5BSpec, WanFromImageSpec, WanSpec
from trainer.objectives.base import Slot, Tensors
from trainer.objectives.denoising import Latent
from trainer.recipe.schema import Samples


class GivenFirstFrame(Wan):
    """Caches what the model sees of a first frame, for each clip and for the samples."""

    @abstractmethod
    def encode_start(self, frame: Tensor, length: int) -> Tensors:
        """What the denoiser is given of the first frame of a clip of that many."""

    def encode_given(self, content: Mapping[str, Any], dataset: Dataset, pixels: Pixels, caption: str) -> Tensors:
        tensors = super().encode_given(content, dataset, pixels, caption)
        if self.spec.is_given_first_frame(self.data):
            for prefix, frame in zip(("given", "mirrored"), self.sides_of(pixels.values[:, 0]), strict=False):
                tensors |= self._encode_start(prefix, frame, pixels.values.size(1))
        return tensors

    @torch.no_grad()
    def prepare(self, settings: Samples, remember: Remember) -> None:
        super().prepare(settings, remember)
        self._start: Tensors = {}
        self._start_size: Size | None = None
        controls = sample_controls(settings, self.dataset) if settings.prompts else []
        if not settings.prompts or not (controls or self.spec.is_given_first_frame(self.data)):
            return
        picture, origin = self._starting_picture(controls)
        self._start_size = size = settings.size or Buckets.of(self.data).nearest(picture.size)
        frame, length = fitted(picture, size, torch.device("cpu")).values, self.sample_frames(settings)
        name = f"first frame {digest([origin, size, length])}"
        self._start = remember(name, partial(self._encode_start, "given", frame, length))

    def sample_size(self, settings: Samples) -> Size:
        """By default, in the shape of the image."""
        return self._start_size or super().sample_size(settings)

    def given_to_sample(self, text: str) -> Tensors:
        return super().given_to_sample(text) | self._start

    def _encode_start(self, prefix: str, frame: Tensor, length: int) -> Tensors:
        tensors = self.placement.with_room(partial(self.encode_start, frame, length))
        return {f"{prefix}.{name}": tensor.cpu().contiguous() for name, tensor in tensors.items()}

    def _starting_picture(self, controls: Sequence[Path]) -> tuple[Image.Image, str]:
        """With the hash of the file that it comes from."""
        if controls:
            return decoding.load_upright(controls[0]), sha256_file(controls[0])
        assert self.dataset
        for _, content in self.dataset.read("train"):
            return Image.fromarray(load_frames(content, self.dataset, self.data)[0]), content["image"]
        raise JobError("recipe_invalid", "This model makes a video from an image. Give one as samples.control.")


class GivenInChannels(GivenFirstFrame):
    """Beside the noisy latent, the 14B models get a mask and the latent of the first frame followed by grey ones."""

    def encode(self, sample: Sample, dataset: Dataset) -> Encoded:
        encoded = super().encode(sample, dataset)
        if encoded.tensors["mean"].size(2) > 1:
            return encoded
        return encoded._replace(notes=("A still is its own first frame, and so teaches this model little",))

    def encode_start(self, frame: Tensor, length: int) -> Tensors:
        clip = nn.functional.pad(frame[:, None], (0, 0, 0, 0, 0, length - 1))
        return {"start": self.encode_pixels(clip[None])[0][0]}

    def predict_with(self, denoiser: nn.Module, noisy: Tensor, timestep: Tensor, given: Columns) -> Tensor:
        mask = noisy.new_zeros(len(noisy), FRAMES_IN_A_LATENT, *noisy.shape[2:])
        mask[:, :, 0] = 1
        joined = torch.cat([noisy, mask, torch.stack(given["start"])], 1)
        return super().predict_with(denoiser, joined, timestep, given)


class WanFromImage(GivenInChannels):
    """Wan 2.1 also attends to what CLIP makes of the frame."""

    spec: ClassVar[WanSpec] = WanFromImageSpec()

    def encode_start(self, frame: Tensor, length: int) -> Tensors:
        encoder = self.component("image_encoder")
        pixels = self._image_processor(images=as_picture(frame), return_tensors="pt").pixel_values
        states = encoder(pixels.to(self.device, encoder.dtype), output_hidden_states=True).hidden_states
        return super().encode_start(frame, length) | {"image": states[-2][0]}

    @cached_property
    def _image_processor(self) -> Any:
        from transformers import CLIPImageProcessorPil  # the same pixels with and without torchvision

        with loading("image_processor"):
            return CLIPImageProcessorPil.from_pretrained(self.folder / "image_processor")


class Wan5B(GivenFirstFrame):
    """From an image, the first latent frame is clean and its time is 0. A still then trains as it does from text."""

    spec: ClassVar[WanSpec] = Wan5BSpec()

    def encode_start(self, frame: Tensor, length: int) -> Tensors:
        return {"start": self.encode_pixels(frame[None, :, None])[0][0]} if length > 1 else {}

    def draw_latent(self, slot: Slot) -> Latent:
        """The loss is the mean over the frames that are not given."""
        latent = super().draw_latent(slot)
        if "given.start" not in slot.tensors:
            return latent
        frames = latent.values.size(1)
        weights = (torch.arange(frames) > 0) * (frames / (frames - 1))
        return latent._replace(mask=latent.mask * weights[:, None, None])

    def predict_with(self, denoiser: nn.Module, noisy: Tensor, timestep: Tensor, given: Columns) -> Tensor:
        if "start" in given:
            noisy = torch.cat([torch.stack(given["start"]), noisy[:, :, 1:]], 2)
            in_a_frame = noisy[0, 0, 0].numel() // LATENT_PIXELS_IN_A_PATCH
            timestep = timestep[:, None].repeat(1, noisy.size(2) * in_a_frame)  # one for each patch
            timestep[:, :in_a_frame] = 0
        return super().predict_with(denoiser, noisy, timestep, given)

    def decode(self, latent: Tensor, size: Size) -> Tensor:
        if self._start:
            latent = torch.cat([self._start["given.start"].to(latent), latent[:, 1:]], 1)
        return super().decode(latent, size)

    def describe_base(self) -> Base:
        return super().describe_base()._replace(architecture="wan2.2")
