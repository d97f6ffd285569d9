"""One attempt's training, put together from the supervisor's spec."""

import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from trainer.data.frozen import Dataset
from trainer.data.order import derive_seed
from trainer.errors import describe
from trainer.export.adapter import Provenance
from trainer.export.verify import verify_export
from trainer.families.base import Family
from trainer.recipe.schema import Recipe
from trainer.worker import loop
from trainer.worker.cache import cache_split
from trainer.worker.device import DTYPES, Device, make_deterministic
from trainer.worker.hub import download_model
from trainer.worker.link import Link
from trainer.worker.lora import LoraModel
from trainer.worker.saver import Saver
from trainer.worker.state import State
from trainer.worker.stepper import Stepper


class Session:
    def __init__(self, spec: dict[str, Any], device: Device, link: Link) -> None:
        """Download, encode and load."""
        self._spec, self._device, self._link = spec, device, link
        self._recipe = recipe = Recipe.model_validate(spec["recipe"])
        self._out = Path(spec["out"])
        if recipe.train.deterministic:
            make_deterministic(device)

        kind: type[Family] = pkgutil.resolve_name(spec["family"])
        if (folder := spec["model_folder"]) is None:
            link.phase("download")
            folder = download_model(recipe.model.name, spec["revision"], kind.hub_files, link)
        self.family = kind(Path(folder), recipe.data, device.place, DTYPES[device.precision])

        link.phase("cache")
        dataset, cache = Dataset(Path(spec["dataset"])), Path(spec["cache"])
        self._items = cache_split(self.family, dataset, "train", cache, link)
        self._held_out = cache_split(self.family, dataset, "validation", cache, link)

        link.phase("load")
        self.lora = LoraModel(self.family, recipe.lora, recipe.train.seed)
        for warning in self.family.target_warnings(list(self.lora.layers)):
            link.warn("unusual_target", warning)
        self.state = State(self.lora.parameters, recipe.train, device)

    def train(self, checkpoint: str | None, between_steps: Callable[[], None], wary: bool = False) -> None:
        """A `wary` attempt makes no samples at the step that it starts from."""
        recipe, state, link = self._recipe, self.state, self._link
        link.phase("load")
        if checkpoint:
            state.restore(Path(checkpoint))
        elif self._spec["init"]:
            self.lora.start_from(Path(self._spec["init"]))
        stepper = Stepper(self.family, self._items, state, self.lora.draws, recipe.train, self._device, link)
        if not checkpoint or self._device.place.type == "cuda":  # a resumed job may be on a smaller card
            stepper.probe()

        def validate(step: int) -> None:
            link.send("validation", step=step, loss=stepper.validate(self._held_out))

        def sample(step: int, skipped: int = state.step if wary else -1) -> None:
            if step == skipped:
                link.warn("sample_skipped", f"The samples of step {step} are skipped, since an attempt died there")
            else:
                self._sample(step)

        observers = [loop.Observer("validate", recipe.train.validation_steps, validate)] * bool(self._held_out)
        observers += [loop.Observer("sample", recipe.samples.every_steps, sample)] * bool(recipe.samples.prompts)
        self.saver = Saver(recipe.checkpoint, state.step, self._out / "checkpoints", link)
        link.send("started", step=state.step, device=self._device.place.type, precision=self._device.precision)
        loop.train(state, self._spec["total_steps"], stepper, self.saver, observers, between_steps, link)

    def export(self) -> list[Path]:
        self._link.phase("export")
        folder, adapter = self._out / "adapter", self.lora.adapter()
        folder.mkdir(parents=True, exist_ok=True)
        origin = Provenance(self._spec["job_id"], self._recipe.model.name, self._spec["revision"], self.state.step)
        files = self.family.export(adapter, origin, folder)
        verify_export(adapter, files)
        return files

    def _sample(self, step: int) -> None:
        settings = self._recipe.samples
        for index, prompt in enumerate(settings.prompts):
            try:
                self._link.tick(warming=True)
                with torch.no_grad(), self._device.autocast():
                    seed = derive_seed(self._recipe.train.seed, "sample", index)
                    made = self.family.generate(prompt, seed, settings, self._link.safe_point)
                if isinstance(made, str):
                    self._link.send("sample", step=step, prompt=prompt, text=made)
                else:
                    made.save(path := self._out / f"{step:09d}-{index}.png")
                    self._link.send("sample", step=step, prompt=prompt, path=str(path))
            except Exception as error:
                self._link.warn("sample_failed", f"Sample {index + 1} at step {step} failed: {describe(error)}")
