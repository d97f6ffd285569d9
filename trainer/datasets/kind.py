"""What a kind of data, such as captioned images, has to provide. registry.py lists the kinds."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, NamedTuple

from trainer.datasets.findings import Findings, Sample
from trainer.datasets.frozen import Dataset
from trainer.recipe.schema import Data, Role, Subset


class Timing(NamedTuple):
    """How a video model takes clips."""

    fps: float
    lengths: tuple[int, ...]  # in frames, the shortest first


@dataclass(frozen=True)
class Source:
    """One of a recipe's sources, on the local disk."""

    name: str  # safe to show
    subset: Subset  # what the recipe says about it
    root: Path
    files: dict[str, Path]  # by their paths under `root`
    masks: Path | None
    fetch: Callable[[str], Path]  # brings any other location that the recipe names to the local disk
    columns: dict[Role, str] = field(default_factory=dict)  # the subset's own, else those of `data.columns`
    is_confined: bool = False  # it is a payload's or came from afar, so the files that it names must lie under `root`
    objective: str = "auto"  # as `train.objective` has it
    video: Callable[[], Timing | None] = lambda: None  # None unless the model takes clips; asking may cost a request


class DataKind(ABC):
    """Reads sources of one kind into samples. Staging calls the methods in the order in which they stand here."""

    name: ClassVar[str]  # for messages, as in "the data holds images"
    description: ClassVar[str]  # of its files, for a source that has none

    def includes(self, other: "DataKind") -> bool:
        """Whether a model that trains on this kind takes the other too."""
        return other.name == self.name

    @abstractmethod
    def recognises(self, source: Source) -> bool: ...

    def reader_of(self, source: Source) -> "DataKind":
        """Itself, unless it must be told something about the job to read this source."""
        return self

    @abstractmethod
    def read(self, source: Source, data: Data, dataset: Dataset, findings: Findings) -> Iterator[Sample]:
        """Yield each good sample, and add each bad one to `findings`. Its files go into `dataset.keep`."""

    def sort(self, dataset: Dataset) -> None:  # noqa: B027
        """Put the samples in their lasting order, before a fraction is held out."""

    def arrange(self, dataset: Dataset, data: Data, findings: Findings) -> None:  # noqa: B027
        """Multiply or balance the samples, after a fraction is held out."""

    def media_problem(self, path: Path, name: str) -> str | None:
        """Why a file that a sample holds cannot be used, if it cannot."""
        return None

    def summarise(self, dataset: Dataset, data: Data, findings: Findings) -> dict[str, object]:
        """Fields for the plan that `check` prints."""
        return {}

    def count_tags(self, dataset: Dataset, data: Data) -> Counter[str]:
        """How often each tag is trained, for the metadata of the exported adapter."""
        return Counter()
