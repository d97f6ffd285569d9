"""The base as a worker holds it between two jobs: bare weights, and outlines of the models that they belong to."""

from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor, nn

from trainer.compat.keeping import return_pinned_memory
from trainer.host.memory import usable_memory
from trainer.worker.runtime.environment import return_freed_memory

HOST_RESERVE = 4 << 30  # that kept weights leave for the rest of a job

Name = tuple[str, str]  # a model, and a weight within it


class Weight(NamedTuple):
    """Its values, on the card or the host, and their checksum when they were loaded."""

    values: Tensor
    checksum: int


class Outlines(NamedTuple):
    """Two of a model as it was read. Copying takes a while, so the next job's is made ahead."""

    master: nn.Module
    for_next_job: nn.Module


class ReadAhead(NamedTuple):
    """A tokenizer or the like that no job has used, and the state of the files from which it was read."""

    folder_key: str
    value: Any


class KeptBase:
    """A job takes out what it uses, so that nothing here holds memory that the job has freed."""

    def __init__(self) -> None:
        self.key = ""  # of all that decides the weights
        self.models: dict[str, Outlines] = {}
        self.weights: dict[Name, Weight] = {}
        self.read_ahead: dict[str, ReadAhead] = {}

    @property
    def card_bytes(self) -> int:
        return sum(values.nbytes for values, _ in self.weights.values() if not values.is_cpu)

    @property
    def host_bytes(self) -> int:
        return sum(values.nbytes for values, _ in self.weights.values() if values.is_cpu)

    def drop(self) -> None:
        has_weights, was_on_card = bool(self.weights), bool(self.card_bytes)
        self.models, self.weights, self.read_ahead = {}, {}, {}
        if was_on_card:
            torch.cuda.empty_cache()
        if has_weights:
            return_freed_memory()

    def make_way(self, host_bytes_wanted: int = 0) -> None:
        """Leaves the card as empty as a cold worker's. If the host has no room for the weights, they are dropped."""
        if not self.weights:
            return
        if self._spare_host_bytes() < self.card_bytes + host_bytes_wanted:
            self.drop()
        elif self.card_bytes:
            self.weights = {name: Weight(values.cpu(), total) for name, (values, total) in self.weights.items()}
            torch.cuda.empty_cache()

    def unpin(self) -> None:
        """The next job pins what it offloads, within the memory that it finds free."""
        pinned = [name for name, weight in self.weights.items() if weight.values.is_cpu and weight.values.is_pinned()]
        if pinned and self._spare_host_bytes() < self.host_bytes:
            self.drop()
        else:
            for name in pinned:
                self.weights[name] = Weight(self.weights[name].values.clone(), self.weights[name].checksum)
        return_pinned_memory()

    def _spare_host_bytes(self) -> int:
        held = self.host_bytes
        return usable_memory(reclaimable=held) - psutil.swap_memory().free - held - HOST_RESERVE
