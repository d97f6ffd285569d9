"""What all image families share. Each adds its components, how it reads text, and how its denoiser is called.

Beside its latent, a cached sample holds what the denoiser is given: `predict` gets each tensor `given.NAME` as the
column NAME. A tensor `mirrored.NAME` takes its place when the sample is flipped.
"""

import json
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor, nn

from trainer.adapters.adapter import Adapter, KohyaNames, Provenance
from trainer.adapters.formats.card import write_card
from trainer.adapters.formats.diffusers import write_diffusers
from trainer.adapters.formats.kohya import Base, plain_name, write_kohya
from trainer.contracts.editions import FIRST_EDITION
from trainer.datasets.clips.video import Video
from trainer.datasets.findings import Sample
from trainer.datasets.frozen import Dataset
from trainer.datasets.images import decoding
from trainer.datasets.images.buckets import Buckets, Size
from trainer.datasets.images.kind import Images
from trainer.datasets.images.wording import fill_trigger, word_caption
from trainer.models.base import BadSample, Encoded, Remember, Shape
from trainer.models.image.networks import Networks
from trainer.models.image.pictures import Pixels, as_picture, as_tensor, fitted, framing
from trainer.objectives.base import Slot, Tensors, to_device
from trainer.objectives.denoising import Denoising, Latent, Predict
from trainer.recipe.schema import Samples

Columns = dict[str, list[Tensor]]  # for each kind of conditioning, one tensor a sample
_PARTS_OF_ANY_LENGTH = ("given.text", "sample")  # an embedded caption, and one that is embedded at each step


class ImageFamily(Networks):
    """Encodes pictures with their captions, predicts for them, makes samples and exports."""

    cut_warning = "Captions longer than the text encoder's limit (data.caption_tokens) are cut"
    shard_size = 16

    guidance: ClassVar[float]  # for samples
    counted_encoder: ClassVar[str] = "text_encoder"  # the one whose limit a caption is held to

    objective: Denoising

    @abstractmethod
    def embed(self, encoder: str, captions: Sequence[str]) -> Columns: ...

    @abstractmethod
    def predict(self, noisy: Tensor, time: Tensor, given: Columns) -> Tensor:
        """The objective's target, in the shape of `noisy`."""

    @abstractmethod
    def describe_base(self) -> Base: ...

    @torch.no_grad()
    def encode(self, sample: Sample, dataset: Dataset) -> Encoded:
        content, caption = sample.content, word_caption(sample.content, self.data, edition=self.edition)
        pixels = self.read_pixels(content, dataset)
        mean, std = self.placement.with_room(partial(self.encode_pixels, self.sides_of(pixels.values)))

        tensors = {"mean": mean, "std": std, **self.encode_given(content, dataset, pixels, caption)}
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise BadSample("the model's encoders turn it into NaN")
        tensors["framing"] = framing(pixels.original, pixels.size)
        tensors["sample"] = _packed({"caption": content["caption"], "prior": content.get("prior", False)})
        if "mask" in content:
            is_alpha = content["mask"] == content["image"]
            mask = decoding.load_mask(dataset.media(content["mask"]), is_alpha, self.edition)
            tensors["mask"] = nn.functional.adaptive_avg_pool2d(
                as_tensor(decoding.fit(mask, pixels.size)), (mean.size(-2), mean.size(-1))
            )
        group = "x".join(map(str, reversed(pixels.values.shape[1:])))
        shape = Shape(group, mean[0, 0].numel(), 1, self.is_cut(caption))
        return Encoded({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, shape)

    def read_pixels(self, content: Mapping[str, Any], dataset: Dataset) -> Pixels:
        original = decoding.load_upright(dataset.media(content["image"]), self.edition)
        return fitted(original, Buckets.of(self.data, content.get("resolution")).nearest(original.size), self.device)

    def sides_of(self, values: Tensor) -> Tensor:
        """With `data.flip`, the mirror image is the second."""
        return torch.stack([values, values.flip(-1)] if self.data.flip else [values])

    def encode_given(self, content: Mapping[str, Any], dataset: Dataset, pixels: Pixels, caption: str) -> Tensors:
        """A sample's `given.` and `mirrored.` tensors."""
        return self.embed_cached(caption)

    def embed_cached(self, caption: str) -> Tensors:
        columns: Columns = {}
        for encoder in self.cached_encoders:
            columns |= self.placement.with_room(partial(self.embed, encoder, [caption]))
        return {f"given.{name}": column[0].cpu().contiguous() for name, column in columns.items()}

    def is_cut(self, caption: str) -> bool:
        tokens = self.tokenizer(self.counted_encoder)(caption, add_special_tokens=False, verbose=False).input_ids
        return len(tokens) > self.token_limit

    def preview(self, sample: Sample, dataset: Dataset) -> list[dict[str, Any]]:
        return [Images().preview(sample, dataset, self.data, self.edition)]

    @torch.no_grad()
    def prepare(self, settings: Samples, remember: Remember) -> None:
        texts = [""] if self.data.caption_dropout else []
        if settings.prompts:
            texts += map(self.with_trigger, [*settings.prompts, settings.negative_prompt])
        self._texts = {text: remember(text, partial(self.embed_cached, text)) for text in texts if self.cached_encoders}

    def worst_case(self, largest: list[Tensors], weights: list[int], longest: Callable[[str], Tensor]) -> list[Tensors]:
        """The first gets the longest caption, to which the others are padded."""
        first, *others = largest
        return [first | {part: longest(part) for part in _PARTS_OF_ANY_LENGTH if part in first}, *others]

    def draw_latent(self, slot: Slot) -> Latent:
        tensors, side = slot.tensors, side_of(slot)
        mean, std = tensors["mean"][side], tensors["std"][side]
        values = mean + std * torch.randn(mean.shape, generator=slot.generator("latent"))
        mask = tensors.get("mask", torch.ones(())).expand(1, *mean.shape[1:])
        weight = self.train.prior_loss_weight if _unpacked(tensors["sample"])["prior"] else 1
        return Latent(values, mask.flip(-1) if side else mask, weight)

    def denoise(self, slots: Sequence[Slot], noisy: Tensor, time: Tensor) -> Tensor:
        captions = [
            word_caption(
                _unpacked(slot.tensors["sample"]), self.data, slot.seed if slot.training else None, self.edition
            )
            for slot in slots
        ]
        rows = [self.given_at_step(slot, caption) for slot, caption in zip(slots, captions, strict=True)]
        return self._predict(noisy, time, self._conditioning(rows, captions))

    def given_at_step(self, slot: Slot, caption: str) -> Tensors:
        """The slot's tensors, for the side and the caption that it has drawn."""
        row = slot.tensors | as_given(slot.tensors, "mirrored.") if side_of(slot) else slot.tensors
        return row if caption else row | self._texts.get("", {})

    def generate(self, prompt: str, seed: int, settings: Samples, tick: Callable[[], None]) -> Image.Image | Video:
        size = self.sample_size(settings)
        scale = self.guidance if settings.guidance is None else settings.guidance
        texts = [self.with_trigger(prompt), self.with_trigger(settings.negative_prompt)]
        rows = [self.given_to_sample(text) | {"framing": framing(size, size)} for text in texts]
        given = self._conditioning(rows, texts)

        def predict(latent: Tensor, time: Tensor) -> Tensor:
            tick()
            return self.guided(latent, time.to(self.device), given, scale)

        try:
            noise = torch.randn(self.latent_shape(size, settings), generator=torch.Generator().manual_seed(seed))
            latent = self.run_sampler(predict, noise.to(self.device), settings.inference_steps)
            pixels = self.decode(latent, size)
        finally:
            self.release("vae")
        return self.as_sample(pixels)

    def run_sampler(self, predict: Predict, noise: Tensor, steps: int) -> Tensor:
        return self.objective.sample(predict, noise, steps)

    def sample_size(self, settings: Samples) -> Size:
        return settings.size or Buckets.of(self.data).nearest((1, 1))

    def given_to_sample(self, text: str) -> Tensors:
        """The `given.` tensors of a prompt, or of the negative one, which `prepare` has made."""
        return self._texts.get(text, {})

    def as_sample(self, pixels: Tensor) -> Image.Image | Video:
        return as_picture(pixels)

    def guided(self, latent: Tensor, time: Tensor, given: Columns, scale: float) -> Tensor:
        """Classifier-free guidance. `given` holds the prompt, then the negative one."""
        wanted, unwanted = self._predict(torch.stack([latent] * 2), time.repeat(2), given)
        return unwanted + scale * (wanted - unwanted)

    def kohya_names(self, paths: Sequence[str]) -> KohyaNames:
        names: KohyaNames = {}
        for path in paths:
            component, _, inner = path.partition(".")
            if component in self.spec.tunable:  # transformers has dropped `text_model` from some classes; kohya has not
                layer = f"text_model.{inner.removeprefix('text_model.')}"
                names[plain_name(self.spec.tunable[component], layer)] = {path: 0}
            else:
                original, members = self.original_layer(inner)
                names[self.kohya_name(original)] = {f"{component}.{m}": rows for m, rows in members.items()}
        return names

    def kohya_name(self, original: str) -> str:
        return plain_name("lora_unet", original)

    def original_layer(self, path: str) -> tuple[str, dict[str, int]]:
        """Its name in the model's own code, and the layers that are one with it there, with the outputs of each."""
        return path, {path: 0}

    def export(self, adapter: Adapter, origin: Provenance, folder: Path) -> list[Path]:
        names = self.kohya_names(adapter.paths)
        kohya = write_kohya(adapter, names, origin, self.describe_base(), folder)
        return [write_diffusers(adapter, folder), kohya, write_card(origin, "diffusers", folder)]

    @property
    def token_limit(self) -> int:
        return self.data.caption_tokens or 512

    def with_trigger(self, prompt: str) -> str:
        return prompt if self.edition == FIRST_EDITION else fill_trigger(prompt, self.data.trigger_word)

    def _conditioning(self, rows: Sequence[Tensors], captions: Sequence[str]) -> Columns:
        names = [name for name in rows[0] if name.startswith("given.")]
        given = {name.removeprefix("given."): [to_device(row[name], self.device) for row in rows] for name in names}
        for encoder in self.live_encoders:
            with torch.autocast(self.device.type, enabled=False):
                given |= self.embed(encoder, captions)
        given = {name: [tensor.to(self.dtype) for tensor in column] for name, column in given.items()}
        return given | {"framing": [to_device(row["framing"], self.device) for row in rows]}

    def _predict(self, noisy: Tensor, time: Tensor, given: Columns) -> Tensor:
        return self.predict(noisy.to(self.dtype), time, given).float()


def side_of(slot: Slot) -> int:
    """1 if the sample is flipped at this step."""
    sides = len(slot.tensors["mean"]) if slot.training else 1
    return int(torch.randint(sides, (), generator=slot.generator("flip")))


def as_given(tensors: Tensors, prefix: str) -> Tensors:
    """Those whose names begin with `prefix`, named as the `given.` tensors that they replace."""
    return {f"given.{name.removeprefix(prefix)}": tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _packed(value: dict[str, Any]) -> Tensor:
    return torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8)


def _unpacked(tensor: Tensor) -> dict[str, Any]:
    return json.loads(tensor.numpy().tobytes())
