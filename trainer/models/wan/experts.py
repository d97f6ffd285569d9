"""Wan 2.2 A14B, whose two transformers each take a range of noise and get an adapter of their own."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn

from trainer.adapters.adapter import Adapter, KohyaNames, Provenance
from trainer.adapters.formats.card import write_card
from trainer.adapters.formats.diffusers import write_diffusers
from trainer.adapters.formats.kohya import Base, write_kohya
from trainer.models.image.family import Columns
from trainer.models.wan.from_image import GivenInChannels
from trainer.models.wan.model import TIME_SCALE, Wan
from trainer.models.wan.spec import EXPERTS, WanExpertsFromImageSpec, WanExpertsSpec, WanSpec
from trainer.objectives.denoising import FlowMatching

HIGH, LOW = EXPERTS
_LOADING = """\
pipeline.load_lora_weights(THIS_FOLDER, weight_name="{0}.high_noise.kohya.safetensors")
pipeline.load_lora_weights(THIS_FOLDER, weight_name="{0}.low_noise.kohya.safetensors", load_into_transformer_2=True)"""


class WanExperts(Wan):
    """An expert that has no sample in a step gets no gradient, and so the optimiser leaves it as it is."""

    spec: ClassVar[WanSpec] = WanExpertsSpec()
    guidance = 4.0

    objective: FlowMatching
    experts: dict[str, Any]

    def load(self) -> dict[str, nn.Module]:
        self.experts = super().load()
        return dict(self.experts)

    def load_further(self) -> Iterator[tuple[str, nn.Module]]:
        self.experts[LOW] = self._load(LOW)
        yield LOW, self.experts[LOW]

    def enable_gradient_checkpointing(self) -> None:
        for expert in self.experts.values():
            expert.enable_gradient_checkpointing()

    def route(self, seed: int) -> int:
        return int(self.objective.time_of(seed) * TIME_SCALE < self._boundary)

    def predict(self, noisy: Tensor, time: Tensor, given: Columns) -> Tensor:
        timestep = time * TIME_SCALE
        [is_high] = set((timestep >= self._boundary).tolist())  # a pass holds one route
        return self.predict_with(self.experts[HIGH if is_high else LOW], noisy, timestep, given)

    def target_warnings(self, paths: Sequence[str]) -> list[str]:
        first, last = self.train.timestep_range
        if first < self._boundary < last:
            return []
        idle = EXPERTS[LOW if first >= self._boundary else HIGH]
        return [f"train.timestep_range lies to one side of {self._boundary:g}, so the {idle} adapter learns nothing"]

    def kohya_names(self, paths: Sequence[str]) -> KohyaNames:
        """Both experts' layers bear the same ones, so no file holds the two under them."""
        return {}

    def export(self, adapter: Adapter, origin: Provenance, folder: Path) -> list[Path]:
        files = [write_diffusers(adapter, folder)]
        for name, label in EXPERTS.items():
            own = replace(origin, job_id=f"{origin.job_id}.{label}")
            files.append(write_kohya(adapter, self._names_in(name, adapter), own, self.describe_base(), folder))
        return [*files, write_card(origin, "diffusers", folder, _LOADING.format(origin.job_id))]

    def verify(self, adapter: Adapter, path: Path) -> None:
        for name, label in EXPERTS.items():
            if path.name.endswith(f".{label}.kohya.safetensors"):
                adapter.verify(path, self._names_in(name, adapter), name)
                return
        super().verify(adapter, path)

    def describe_base(self) -> Base:
        return super().describe_base()._replace(architecture="wan2.2")

    def _names_in(self, expert: str, adapter: Adapter) -> KohyaNames:
        return super().kohya_names([path for path in adapter.paths if path.startswith(f"{expert}.")])

    @cached_property
    def _boundary(self) -> float:
        """The lowest timestep of the high-noise expert."""
        return json.loads((self.folder / self.spec.config_file).read_bytes())["boundary_ratio"] * TIME_SCALE


class WanExpertsFromImage(WanExperts, GivenInChannels):
    """Both experts are given the first frame."""

    spec: ClassVar[WanSpec] = WanExpertsFromImageSpec()
    guidance = 3.5
