"""An adapter apart from any model or file format."""

import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from safetensors.torch import save
from torch import Tensor

from trainer.recipe.schema import Recipe

# For each kohya name, our layers that make it up, in order. Where there are several, each has its number of outputs.
KohyaNames = dict[str, dict[str, int]]


class Adapter(ABC):
    """Trained weights on the host. Their method names the tensors; a format adds the file and its header."""

    peft_type: ClassVar[str]
    configs: dict[str, dict[str, Any]]  # by model, what PEFT needs to rebuild the layers
    notes: Sequence[str] = ()  # warnings about its precision

    @property
    @abstractmethod
    def paths(self) -> list[str]:
        """Of the adapted layers. Each starts with its model's name."""

    @abstractmethod
    def peft_tensors(self) -> dict[str, Tensor]: ...

    @abstractmethod
    def kohya_tensors(self, names: KohyaNames) -> dict[str, Tensor]:
        """Of the layers that `names` has."""

    @abstractmethod
    def verify(self, path: Path, names: KohyaNames, model: str | None = None) -> None:
        """Raise a `JobError` unless the file reads back as this adapter, is finite, and changes the base model.

        With `model`, the file holds only the layers of the model of that name.
        """


def is_within(path: str, model: str | None) -> bool:
    return model is None or path.startswith(f"{model}.")


@dataclass(frozen=True)
class Provenance:
    """The job that made an adapter. Nothing here depends on when or where it ran, so equal jobs give equal files."""

    job_id: str
    recipe: Recipe
    revision: str | None
    steps: int
    samples: int
    tags: Counter[str] = field(default_factory=Counter)
    buckets: Counter[str] = field(default_factory=Counter)


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> Path:
    """Equal adapters give equal files. safetensors orders metadata at random, so the header is sorted here."""
    data = save({key: tensor.contiguous() for key, tensor in tensors.items()}, {"format": "pt", **metadata})
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.dumps(json.loads(data[8:start]), sort_keys=True, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.writelines([len(header).to_bytes(8, "little"), header, memoryview(data)[start:]])
    return path
