"""One attempt's training, put together from the supervisor's spec."""

import gc
import pkgutil
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from trainer.adapters.adapter import Provenance
from trainer.adapters.method import AdapterMethod
from trainer.adapters.registry import choose_method
from trainer.contracts.messages import Sampled, SnapshotWritten, Started, WorkerSpec
from trainer.datasets.clips.video import save_sample
from trainer.datasets.frozen import Dataset
from trainer.datasets.order import derive_seed
from trainer.errors import describe
from trainer.objectives.preferences import Preference
from trainer.recipe.schema import Recipe
from trainer.worker.assembly import make_family, quantise_layer
from trainer.worker.cache import Item, cache_split, remember
from trainer.worker.keeping.kept import KeptBase
from trainer.worker.keeping.shelf import KeepingShelf
from trainer.worker.keeping.watch import NeedsReading
from trainer.worker.memory.card import CardMemory
from trainer.worker.parallel.group import RankGroup
from trainer.worker.parallel.registry import choose_strategy
from trainer.worker.runtime.device import Device, make_deterministic
from trainer.worker.runtime.link import Link
from trainer.worker.training import loop
from trainer.worker.training.compiling import compile_blocks
from trainer.worker.training.reference import Reference
from trainer.worker.training.saver import Saver
from trainer.worker.training.state import State
from trainer.worker.training.stepper import Stepper


class Session:
    """A loaded model with its adapter and cached data, ready to train and export."""

    def __init__(
        self, spec: WorkerSpec, device: Device, link: Link, kept: KeptBase | None = None, keeps: bool = False
    ) -> None:
        """Download, encode and load. With `keeps`, the base can be handed back to `kept` afterwards."""
        self._spec, self._device, self._link = spec, device, link
        self._kept, self._keeps = kept or KeptBase(), keeps
        self._caches_on_disk = kept is not None
        self._ranks = ranks = RankGroup(link, device.place)
        self._recipe = recipe = Recipe.model_validate(ranks.value_of(0, spec.recipe))  # nodes may not disagree
        self._out, self._dataset, cache = Path(spec.out), Dataset(Path(spec.dataset)), Path(spec.cache)
        train = recipe.train
        self._parallel = choose_strategy(train)(ranks, device.place)
        if train.deterministic:
            make_deterministic(device)

        self._make_family()
        link.phase("cache")
        self._items = cache_split(self.family, self._dataset, "train", cache, link, ranks)
        self._held_out = cache_split(self.family, self._dataset, "validation", cache, link, ranks)
        while not self._load():  # twice at most, since nothing is kept after the first time
            del self.family, self.method, self._memory, self._shelf
            gc.collect()
            self._kept.drop()
            self._make_family()
        if ranks.is_chief:
            for warning in self.family.target_warnings(self.method.paths):
                link.warn("unusual_target", warning)
        parameters, rates = self.method.parameters(), {}
        if rate := train.text_encoder_learning_rate:
            rates = {name: rate for name in parameters if name.startswith("text_encoder")}
        self.state = State(parameters, train, device, rates)
        objective = self.family.objective
        self._reference = self._compute_reference(objective) if isinstance(objective, Preference) else None

    @property
    def layout(self) -> dict[str, Any]:
        """How the job is fitted into memory on this rank."""
        blocks = {"offloaded_blocks": self._memory.offloaded_blocks, "blocks": self._memory.blocks}
        return asdict(self.state.layout) | blocks

    @property
    def best_step(self) -> int | None:
        """Of the validation with the lowest loss."""
        return self.state.lowest.step if self.state.lowest else None

    @property
    def exported_step(self) -> int | None:
        """The best step, if the export holds its weights and not the last."""
        return self.best_step if self.state.best else None

    def train(self, checkpoint: str | None, between_steps: Callable[[], None], skip_first_sample: bool = False) -> None:
        """With `skip_first_sample`, no samples are made at the step that the attempt starts from."""
        recipe, state, link, ranks = self._recipe, self.state, self._link, self._ranks
        link.phase("load")
        if ranks.share(path := Path(checkpoint or self._out / "shared.safetensors")):
            state.restore(path)
        elif self._spec.init:
            self.method.start_from(Path(self._spec.init))
        stepper = Stepper(
            self.family,
            self._items,
            state,
            self.method.draws,
            recipe.train,
            self._device,
            link,
            self._parallel,
            self._memory,
            self._reference.read if self._reference else Item.read,
        )
        if backend := "inductor" if recipe.train.compile is True else recipe.train.compile:
            cache = Path(self._spec.cache)
            compile_blocks(self.method.main_models, backend, stepper.probe, self._device.place, cache, link, ranks)
        elif self._device.reports_full_memory:  # on a resume too, which may be on a smaller card
            stepper.probe()

        observers = []
        if self._held_out:
            observers.append(loop.Observer("validate", recipe.train.validation_steps, partial(self._validate, stepper)))
        if recipe.checkpoint.snapshot_steps and ranks.is_chief:
            observers.append(loop.Observer("export", recipe.checkpoint.snapshot_steps, self._snapshot, at_ends=False))
        if recipe.samples.prompts and self._parallel.generates_samples:
            sample = partial(self._sample, state.step if skip_first_sample else None)
            observers.append(loop.Observer("sample", recipe.samples.every_steps, sample))
        self.saver = Saver(recipe.checkpoint, state.step, self._out / "checkpoints", link)
        link.send(Started(state.step, ranks.size, self.layout))
        loop.train(state, self._spec.total_steps, stepper, self.saver, observers, between_steps, link, ranks)

    def export(self) -> list[Path]:
        self._link.phase("export")
        with self.state.using_weights(self.state.best or self.state.ema):
            return self._write_adapter(self._out / "adapter")

    def hand_back(self) -> Collection[object]:
        """Leaves the base for the next job. Returns, held weakly, what must end with this session."""
        self._shelf.hand_back()
        return WeakSet([self, self._shelf, self.method, self.state, *self._shelf.modules])

    def _make_family(self) -> None:
        self.family = make_family(self._spec, self._recipe, self._dataset, self._device, self._link)
        self._memory = CardMemory(self._device.place, self._recipe.train, self._link, self._parallel.divides_model)
        self._shelf = KeepingShelf(self._kept, self.family, self._memory, self._keeps, self._caches_on_disk)
        self.family.placement, self.family.shelf = self._memory, self._shelf

    def _load(self) -> bool:
        """Puts the adapter on the base. Returns False if a kept base has turned out not to do."""
        lora, train, shelf = self._recipe.lora, self._recipe.train, self._shelf
        cache = Path(self._spec.cache)
        self.family.prepare(self._recipe.samples, partial(remember, cache, self._link, ranks=self._ranks))
        self._link.phase("load")
        self.method: AdapterMethod = pkgutil.resolve_name(choose_method(lora).implementation)(lora, train.seed)
        quantise = partial(shelf.quantise, quantise=self._quantise) if train.quantize else None
        try:
            with self._parallel.loading(), shelf.attaching():
                self.method.attach(self.family, partial(shelf.place, place=self._place), quantise)
        except NeedsReading:
            return False
        return True

    def _write_adapter(self, folder: Path) -> list[Path]:
        folder.mkdir(parents=True, exist_ok=True)
        recipe, adapter = self._recipe, self.method.adapter()
        for note in adapter.notes:
            self._link.warn("save_precision", note)
        tags = self.family.spec.data_kind.count_tags(self._dataset, recipe.data)
        buckets = Counter(item.shape.group for item in self._items)
        revision = None if recipe.model.config else self._spec.model.get("commit")
        origin = Provenance(self._spec.job_id, recipe, revision, self.state.step, len(self._items), tags, buckets)
        files = self.family.export(adapter, origin, folder)
        for path in files:
            if path.suffix == ".safetensors":
                self.family.verify(adapter, path)
        return files

    def _compute_reference(self, objective: Preference) -> Reference:
        """Before any checkpoint is restored. A new adapter changes nothing, so without `init_from` this is the base."""
        if self._spec.init:
            self.method.start_from(Path(self._spec.init))
        self._link.phase("cache")
        reference = Reference(self.family, objective, self._device, self._link, self._parallel, Path(self._spec.cache))
        reference.compute(self._items, self._held_out, self._spec.total_steps)
        self._link.phase("load")
        return reference

    def _place(self, model: nn.Module) -> None:
        if model in self.method.main_models:
            self._memory.place_main(model, self._parallel.place)
        else:
            self._parallel.place(model)

    def _quantise(self, layer: nn.Module, known: Mapping[str, Tensor] | None) -> nn.Module:
        assert self._recipe.train.quantize
        return quantise_layer(layer, self._recipe.train.quantize, self._device, self._memory, self._link, known)

    def _validate(self, stepper: Stepper, step: int) -> None:
        validated = stepper.validate(self._held_out)
        self._link.send(validated)
        self.state.note_validation(validated.loss)
        if self.state.has_stopped_improving and self._ranks.is_chief:
            best = self.state.counters.best_loss
            self._link.warn("stopped_early", f"Stopped at step {step}; the best validation loss, {best}, is kept")

    def _snapshot(self, step: int) -> None:
        self._link.send(SnapshotWritten(step, [str(path) for path in self._write_adapter(self._out / f"{step:09d}")]))

    def _sample(self, skipped: int | None, step: int) -> None:
        settings = self._recipe.samples
        if step == skipped:
            self._link.warn("sample_skipped", f"The samples of step {step} are skipped, since an attempt died there")
            return
        for index, prompt in enumerate(settings.prompts):
            try:
                self._link.tick(warming=True)
                with (
                    torch.no_grad(),
                    self._device.autocast(),
                    torch.compiler.set_stance("force_eager"),
                    self.method.unassisted(),
                ):
                    seed = derive_seed(self._recipe.train.seed, "sample", index)
                    tick = partial(self._link.safe_point, warming=True)
                    made = self._memory.with_room(partial(self.family.generate, prompt, seed, settings, tick))
                if not self._ranks.is_chief:
                    continue
                if isinstance(made, str):
                    self._link.send(Sampled(step, prompt, text=made))
                else:
                    path = save_sample(made, self._out / f"{step:09d}-{index}")
                    self._link.send(Sampled(step, prompt, path=str(path)))
            except Exception as error:
                self._link.warn("sample_failed", f"Sample {index + 1} at step {step} failed: {describe(error)}")
