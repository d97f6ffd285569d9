"""What the families share that are given images beside the prompt. Such a control image gets no noise."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps
from torch import Tensor

from trainer.adapters.adapter import Adapter, Provenance
from trainer.datasets.findings import Sample
from trainer.datasets.frozen import Dataset
from trainer.datasets.images import decoding
from trainer.datasets.images.buckets import Buckets, Size
from trainer.datasets.images.controls import control_size, controls_in, sample_controls
from trainer.files import digest, sha256_file
from trainer.models.base import Encoded, Remember
from trainer.models.image.family import Columns, ImageFamily
from trainer.models.image.pictures import Pixels, as_tensor
from trainer.objectives.base import Tensors
from trainer.recipe.schema import Samples

_CONTROL = "control."


class EditingFamily(ImageFamily):
    """`predict` takes the control images' latents from `control_latents(given)`. A sample may have none."""

    def encode(self, sample: Sample, dataset: Dataset) -> Encoded:
        """Samples share a pass only if their controls are alike in number and size."""
        encoded = super().encode(sample, dataset)
        latents = [tensor for name, tensor in encoded.tensors.items() if name.startswith(f"given.{_CONTROL}")]
        group = " ".join([encoded.shape.group, *(f"{latent.size(-1)}x{latent.size(-2)}" for latent in latents)])
        size = encoded.shape.size + sum(latent[0].numel() for latent in latents)
        return encoded._replace(shape=encoded.shape._replace(group=group, size=size))

    def encode_given(self, content: Mapping[str, Any], dataset: Dataset, pixels: Pixels, caption: str) -> Tensors:
        paths = [dataset.media(sha256) for sha256 in controls_in(content)]
        controls = _read(paths, pixels.original, pixels.size, Buckets.of(self.data, content.get("resolution")))
        tensors = self._encode_controls(controls)
        mirrored = [ImageOps.mirror(control) for control in controls] if self.data.flip else []
        for name, latent in self._encode_controls(mirrored).items():
            tensors[name.replace("given.", "mirrored.", 1)] = latent
        return tensors | self.encode_caption(caption, controls)

    def encode_caption(self, caption: str, controls: Sequence[Image.Image]) -> Tensors:
        return self.embed_cached(caption)

    @torch.no_grad()
    def prepare(self, settings: Samples, remember: Remember) -> None:
        self._sample_paths = sample_controls(settings, self.dataset) if settings.prompts else []
        size, name = self.sample_size(settings), ""
        self._sample_latents: Tensors = {}
        # The first control decides the sample's shape unless samples.size does, and is then cropped as a target is.
        shape = decoding.upright_size(self._sample_paths[0]) if self._sample_paths and not settings.size else size
        controls = _read(self._sample_paths, shape, size, Buckets.of(self.data))
        if controls:
            name = digest([[sha256_file(path) for path in self._sample_paths], size])
            self._sample_latents = remember(f"controls {name}", partial(self._encode_controls, controls))
        self.prepare_texts(settings, remember, controls, name)

    def prepare_texts(self, settings: Samples, remember: Remember, controls: Sequence[Image.Image], name: str) -> None:
        """`controls` are those of the samples, and `name` stands for their content."""
        super().prepare(settings, remember)

    def sample_size(self, settings: Samples) -> Size:
        """By default, in the shape of the first control."""
        if settings.size or not self._sample_paths:
            return super().sample_size(settings)
        return Buckets.of(self.data).nearest(decoding.upright_size(self._sample_paths[0]))

    def given_to_sample(self, text: str) -> Tensors:
        return super().given_to_sample(text) | self._sample_latents

    def export(self, adapter: Adapter, origin: Provenance, folder: Path) -> list[Path]:
        buckets = Counter(group.partition(" ")[0] for group in origin.buckets.elements())
        return super().export(adapter, replace(origin, buckets=buckets), folder)

    def _encode_controls(self, controls: Sequence[Image.Image]) -> Tensors:
        """Each is its posterior's mode, as in the stock pipelines."""
        tensors = {}
        for index, control in enumerate(controls):
            pixels = as_tensor(control).to(self.device) * 2 - 1
            mean, _ = self.placement.with_room(partial(self.encode_pixels, pixels[None]))
            tensors[f"given.{_CONTROL}{index}"] = mean[0].cpu().contiguous()
        return tensors


def control_latents(given: Columns) -> list[Tensor]:
    """For each control in order, the latents of the batch."""
    count = sum(name.startswith(_CONTROL) for name in given)
    return [torch.stack(given[f"{_CONTROL}{index}"]) for index in range(count)]


def _read(paths: Sequence[Path], target: Size, size: Size, buckets: Buckets) -> list[Image.Image]:
    images = map(decoding.load_upright, paths)
    return [decoding.fit(image, control_size(image.size, target, size, buckets)) for image in images]
