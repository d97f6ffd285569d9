"""Gives a job its base from what the worker has kept, and takes it back afterwards.

Each job has modules of its own, which it may wrap, hook and configure as it likes. Only the values of frozen weights
pass from one job to the next, and only if their checksums are still those of their loading.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from torch import Tensor, nn

from trainer.adapters.quantise import PARTS
from trainer.models.base import Family, Shelf
from trainer.worker.keeping.kept import KeptBase, Name, Outlines, ReadAhead, Weight
from trainer.worker.keeping.keys import base_key, disk_key, folder_key, stored_bytes
from trainer.worker.keeping.on_disk import QuantisedFiles
from trainer.worker.keeping.outlines import can_outline, checksum, outline_of
from trainer.worker.keeping.watch import NeedsReading, WeightWatch
from trainer.worker.memory.card import CardMemory

T = TypeVar("T")
Quantise = Callable[[nn.Module, Mapping[str, Tensor] | None], nn.Module]  # takes the result's parts, if they are known


class KeepingShelf(Shelf):
    """One job's. Its methods raise `NeedsReading` if the kept weights turn out not to do."""

    def __init__(self, kept: KeptBase, family: Family, memory: CardMemory, keeps: bool, on_disk: bool) -> None:
        """With `keeps`, the job's base can be handed back. With `on_disk`, its quantised layers are cached there."""
        self._kept, self._family, self._memory, self._keeps = kept, family, memory, keeps
        if (key := base_key(family)) != kept.key:
            kept.drop()
            kept.key = key
        self._files = QuantisedFiles(disk_key(key, family.device)) if on_disk and family.train.quantize else None
        self._watch: WeightWatch | None = None
        self._outlines: dict[str, nn.Module] = {}
        self._given: list[nn.Module] = []  # the outlines that the job has got
        self._to_read_ahead: dict[str, Callable[[], Any]] = {}
        self._weights: dict[Name, nn.Parameter] = {}
        self._checksums: dict[Name, int] = {}
        self.modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # of the job, which must all end with it

    @contextmanager
    def attaching(self) -> Iterator[None]:
        """Goes around the loading, adapting, quantising and placing of the base."""
        if self._kept.card_bytes and not self._memory.has_room_for_weights():
            self._kept.make_way()
        with WeightWatch() as self._watch:
            yield
        if any(self._watch.is_blank(weight) for model in self._given for weight in model.parameters()):
            raise NeedsReading  # the job has not placed that model here
        self._outlines = {name: model for name, model in self._outlines.items() if name not in self._watch.used}
        self._watch = None
        self._kept.drop()
        if self._files:
            self._files.finish()

    def take(self, name: str, read: Callable[[], T]) -> T:
        if not self._watch:
            return self._read(name, read)
        with self._watch.paused():
            outlines = self._kept.models.pop(name, None)
            model: Any = outlines.for_next_job if outlines else self._read(name, read)
            self._watch.add(name, model, is_outline=bool(outlines))
            if outlines:
                self._given.append(model)
            if self._keeps and can_outline(model):
                self._outlines[name] = outlines.master if outlines else outline_of(model)
                self.modules.update(model.modules())
        return model

    def take_new(self, name: str, read: Callable[[], T]) -> T:
        self._to_read_ahead[name] = read
        ready = self._kept.read_ahead.pop(name, None)
        return ready.value if ready and ready.folder_key == folder_key(self._family.folder) else read()

    def quantise(self, layer: Any, quantise: Quantise) -> nn.Module:
        assert self._watch
        with self._watch.paused():
            name, is_blank = self._watch.identify(layer.weight), self._watch.is_blank(layer.weight)
            if name is None or not self._files:
                if is_blank:
                    raise NeedsReading
                return quantise(layer, None)
            names = {part: (name[0], f"{name[1]}.{part}") for part in PARTS}
            known = {part: self._take_kept(names[part]) for part in PARTS} if is_blank else self._files.read(name)
            quantised = quantise(layer, known)
            weights = {part: quantised.get_parameter(part) for part in PARTS}
            if name[0] in self._outlines:
                self._weights |= {names[part]: weights[part] for part in PARTS}
            if not known:
                self._files.write(name, dict(weights))
        return quantised

    def place(self, model: nn.Module, place: Callable[[nn.Module], None]) -> None:
        assert self._watch
        with self._watch.paused():
            for weight in model.parameters():
                name = self._watch.identify(weight)
                if self._watch.is_blank(weight):
                    weight.data = self._take_kept(name)
                if name and name[0] in self._outlines:
                    self._weights[name] = weight
            place(model)
            for name, values in self._values().items():
                if name not in self._checksums:
                    self._checksums[name] = checksum(values)

    def hand_back(self) -> None:
        """Keeps each model whose weights are all as they were loaded, and reads ahead what has no weights."""
        values = self._values()
        changed = {name[0] for name, tensor in values.items() if checksum(tensor) != self._checksums[name]}
        whole = {model for model, _ in values} - changed
        self._kept.weights = {name: Weight(values[name], self._checksums[name]) for name in values if name[0] in whole}
        self._kept.models = {name: Outlines(self._outlines[name], outline_of(self._outlines[name])) for name in whole}
        key = folder_key(self._family.folder)
        self._kept.read_ahead = {name: ReadAhead(key, read()) for name, read in self._to_read_ahead.items()}

    def _read(self, name: str, read: Callable[[], T]) -> T:
        if self._kept.weights:
            self._kept.make_way(stored_bytes(self._family, name))
        return read()

    def _take_kept(self, name: Name | None) -> Tensor:
        if name not in self._kept.weights:
            raise NeedsReading
        assert name
        values, self._checksums[name] = self._kept.weights.pop(name)
        return values

    def _values(self) -> dict[Name, Tensor]:
        """Of the models that may be kept, wherever they lie now."""
        offloaded = self._memory.host_copies()
        weights = {name: weight for name, weight in self._weights.items() if name[0] in self._outlines}
        return {name: offloaded.get(weight, weight.data) for name, weight in weights.items()}
