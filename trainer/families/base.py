"""What the step loop needs from a model family."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

import torch
from PIL.Image import Image
from torch import Tensor, nn

from trainer.data.findings import Sample
from trainer.data.frozen import Dataset
from trainer.data.order import derive_seed
from trainer.errors import JobError, describe
from trainer.export.adapter import Adapter, Provenance
from trainer.recipe.schema import Data, Samples


class Shape(NamedTuple):
    """What batching needs to know of an encoded sample without reading it."""

    group: str  # only samples of one group share a forward pass
    size: int  # tokens or latent pixels: the work that it takes
    weight: int  # its terms in the loss; 0 leaves it out
    cut: bool = False


class Encoded(NamedTuple):
    tensors: dict[str, Tensor]
    shape: Shape


class Slot(NamedTuple):
    """A sample at its place in a step. All its randomness derives from `seed`."""

    tensors: dict[str, Tensor]
    seed: int

    def generator(self, purpose: str) -> torch.Generator:
        """On the CPU, so that every device draws the same."""
        return torch.Generator().manual_seed(derive_seed(self.seed, purpose))


class BadSample(Exception):
    """This sample cannot be encoded. The rest are still tried, so that all are named at once."""


@dataclass
class Family(ABC):
    folder: Path
    data: Data
    device: torch.device
    dtype: torch.dtype

    hub_files: ClassVar[list[str]]  # patterns of the files to download
    shard_size: ClassVar[int]  # encoded samples per cache file
    cut_warning: ClassVar[str]

    @abstractmethod
    def encode(self, sample: Sample, dataset: Dataset) -> Encoded:
        """Loads its encoders on first use, so that a job with a full cache never does."""

    @abstractmethod
    def load(self) -> nn.Module:
        """Free the encoders, then load the model that gets the adapter."""

    @abstractmethod
    def is_default_target(self, path: str) -> bool: ...

    @abstractmethod
    def enable_gradient_checkpointing(self) -> None: ...

    @abstractmethod
    def loss(self, slots: Sequence[Slot]) -> Tensor:
        """The sum of the slots' loss terms."""

    @abstractmethod
    def generate(self, prompt: str, seed: int, settings: Samples, tick: Callable[[], None]) -> str | Image: ...

    @abstractmethod
    def export(self, adapter: Adapter, origin: Provenance, folder: Path) -> list[Path]: ...

    def length(self, slot: Slot) -> int | None:
        """Positions that belong to the slot, where batches are padded."""
        return None

    def target_warnings(self, paths: Sequence[str]) -> list[str]:
        return []


@contextmanager
def loading(what: str) -> Iterator[None]:
    """A model whose files are missing or wrong is bad input, not a crash to retry."""
    try:
        yield
    except Exception as error:
        of_the_files = isinstance(error, OSError | ValueError | KeyError | ImportError) or "Safetensor" in describe(
            error
        )
        if not of_the_files or getattr(error, "errno", None) not in (None, 2):
            raise
        raise JobError("model_invalid", f"Cannot load {what}: {describe(error)}") from error
