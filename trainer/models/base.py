"""What the step loop needs from a model family."""

import errno
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from PIL.Image import Image
from torch import Tensor, nn

from trainer.adapters.adapter import Adapter, KohyaNames, Provenance
from trainer.compat import is_about_bad_weights
from trainer.contracts.editions import EDITION
from trainer.datasets.clips.video import Video
from trainer.datasets.findings import Sample
from trainer.datasets.frozen import Dataset
from trainer.errors import JobError, describe
from trainer.models.spec import FamilySpec
from trainer.objectives.base import Loss, Objective, Slot, Tensors
from trainer.recipe.schema import Data, Samples, Train

Remember = Callable[[str, Callable[[], Tensors]], Tensors]  # what is cached under a name, made if need be
T = TypeVar("T")


class Shape(NamedTuple):
    """What batching needs to know of an encoded sample without reading it."""

    group: str  # only samples of one group share a forward pass
    size: int  # tokens or latent pixels: the work that it takes
    weight: int  # its terms in the loss; 0 leaves it out
    cut: bool = False


class Encoded(NamedTuple):
    """A sample as it is cached."""

    tensors: Tensors
    shape: Shape
    notes: tuple[str, ...] = ()  # warnings about the sample, which the cache keeps with it
    lost: int = 0  # terms of the loss that were cut off, for the warning


class BadSample(Exception):
    """This sample cannot be encoded. The rest are still tried, so that all are named at once."""


class Placement:
    """How a family's frozen encoders get onto the device. This one moves them whole; the worker's may stream them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def place_encoder(self, model: nn.Module, runs_at_every_step: bool) -> None:
        model.to(self._device)

    def free_bytes(self) -> float:
        return math.inf

    def with_room(self, work: Callable[[], T]) -> T:
        """Do work that needs no gradients, and again with fewer weights on the device if memory runs out."""
        return work()


class Shelf:
    """Every model that a family reads from its files comes through here. The worker's may have kept it from a job."""

    def take(self, name: str, read: Callable[[], T]) -> T:
        """`read` depends on the model's files, the precision and the edition alone, and leaves it on the host."""
        return read()

    def take_new(self, name: str, read: Callable[[], T]) -> T:
        """For what has no weights, such as a tokenizer, and depends on the model's folder alone. No job has used it."""
        return read()


@dataclass
class Family(ABC):
    """One job's base model in the worker: it encodes samples, loads, predicts, generates and exports."""

    folder: Path  # configurations, and the weights of every component that `weights` does not name
    weights: dict[str, Path]  # a file or folder, by component
    objective: Objective
    data: Data
    train: Train
    tune_text: bool
    device: torch.device
    dtype: torch.dtype
    has_dropout: bool = True  # in the adapter, so that equal tokens of two samples give unequal results
    edition: int = EDITION  # the job's own
    dataset: Dataset | None = None  # the job's own
    new_tokens: Sequence[str] = ()
    placement: Placement = field(init=False)
    shelf: Shelf = field(init=False, default_factory=Shelf)

    spec: ClassVar[FamilySpec]
    shard_size: ClassVar[int]  # encoded samples per cache file
    cut_warning: ClassVar[str]
    libraries: ClassVar[tuple[str, ...]] = ()  # slow imports, made while the weights download

    def __post_init__(self) -> None:
        self.placement = Placement(self.device)

    @abstractmethod
    def encode(self, sample: Sample, dataset: Dataset) -> Encoded | list[Encoded]:
        """One piece or several. It loads its encoders on first use, so that a job with a full cache never does."""

    @abstractmethod
    def load(self) -> dict[str, nn.Module]:
        """Free the encoders, then load the models that get the adapter, the main one first. They may be on the CPU.

        A layer's path is its model's name here, a dot, and its path within that model.
        """

    @abstractmethod
    def enable_gradient_checkpointing(self) -> None: ...

    @abstractmethod
    def generate(self, prompt: str, seed: int, settings: Samples, tick: Callable[[], None]) -> str | Image | Video: ...

    @abstractmethod
    def export(self, adapter: Adapter, origin: Provenance, folder: Path) -> list[Path]: ...

    def load_further(self) -> Iterator[tuple[str, nn.Module]]:
        """Further main models, which take `lora.targets` and are quantised, offloaded and compiled as the first is.

        Each is asked for when those before it have been placed, so that the host never holds them all as loaded.
        """
        return iter(())

    def verify(self, adapter: Adapter, path: Path) -> None:
        """Raise a `JobError` unless this file of the export reads back as what it should hold of the adapter."""
        adapter.verify(path, self.kohya_names(adapter.paths))

    def loss(self, slots: Sequence[Slot]) -> Loss:
        return self.objective.loss(self, slots)

    def is_default_target(self, path: str, convolutions: bool) -> bool:
        return self.spec.is_default_target(path, convolutions)

    def also_quantised(self, model: nn.Module) -> list[str]:
        """The paths within the main model that `train.quantize` takes besides the default targets."""
        return []

    def worst_case(self, largest: list[Tensors], weights: list[int], longest: Callable[[str], Tensor]) -> list[Tensors]:
        """The largest samples, changed so that no other micro-batch of as many takes more memory.

        `weights` are the greatest that samples have, and `longest` finds the longest of a part among all samples.
        """
        return largest

    def preview(self, sample: Sample, dataset: Dataset) -> list[dict[str, Any]]:
        """The sample as the model sees it, for the job's page."""
        return []

    def prepare(self, settings: Samples, remember: Remember) -> None:  # noqa: B027
        """Encode what else will be needed once the encoders are gone."""

    def work(self, shape: Shape) -> int:
        """What a sample takes of a step's time, in the unit of its size."""
        return shape.size

    def route(self, seed: int) -> int:
        """Which main model takes the slot with this seed. Only slots of one route share a forward pass."""
        return 0

    def length(self, slot: Slot) -> int | None:
        """Positions that belong to the slot, where batches are padded."""
        return None

    def target_warnings(self, paths: Sequence[str]) -> list[str]:
        return []

    def token_spellings(self) -> dict[int, list[int]]:
        """For the id of each of `new_tokens`, the base model's tokens that spell it."""
        return {}

    def kohya_names(self, paths: Sequence[str]) -> KohyaNames:
        return {}


@contextmanager
def loading(what: str) -> Iterator[None]:
    """A model whose files are missing or wrong is bad input, not a crash to retry."""
    try:
        yield
    except Exception as error:
        of_the_files = isinstance(error, OSError | ValueError | KeyError | ImportError) or is_about_bad_weights(error)
        if not of_the_files or getattr(error, "errno", None) not in (None, errno.ENOENT):
            raise
        raise JobError("model_invalid", f"Cannot load {what}: {describe(error)}") from error


def weights_variant(folder: Path) -> str | None:
    """Some models are published only as `*.fp16.safetensors`."""
    names = [path.name for path in folder.glob("*.safetensors")]
    return "fp16" if names and all(".fp16" in name for name in names) else None


def require_all(missing: Collection[str], what: str) -> None:
    """The libraries would fill missing weights with fresh random numbers."""
    if missing:
        raise JobError("model_invalid", f"The files of {what} lack {len(missing)} weights, such as {min(missing)}")
