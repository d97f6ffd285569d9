"""An adapter apart from any model or file format."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import save
from torch import Tensor


class Pair(NamedTuple):
    """The layer's weight changes by `scale * up @ down`."""

    down: Tensor
    up: Tensor
    scale: float


@dataclass(frozen=True)
class Adapter:
    pairs: dict[str, Pair]  # by the layer's path in the base model
    rank: int
    alpha: float
    targets: list[str]  # endings that select exactly these layers
    transposed: bool = False  # the base layers are GPT-2's Conv1D

    def peft_tensors(self, prefix: str) -> dict[str, Tensor]:
        return {
            f"{prefix}{path}.lora_{side}.weight": tensor
            for path, pair in self.pairs.items()
            for side, tensor in (("A", pair.down), ("B", pair.up))
        }

    def peft_settings(self) -> dict[str, Any]:
        # Only long-standing fields: older loaders refuse fields that they do not know.
        alpha = int(self.alpha) if self.alpha == int(self.alpha) else self.alpha
        return {"r": self.rank, "lora_alpha": alpha, "target_modules": self.targets, "lora_dropout": 0.0}


@dataclass(frozen=True)
class Provenance:
    job_id: str
    base_model: str
    revision: str | None
    steps: int


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> Path:
    """Equal adapters give equal files. safetensors orders metadata at random, so the header is sorted here."""
    data = save({key: tensor.contiguous() for key, tensor in tensors.items()}, {"format": "pt", **metadata})
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.dumps(json.loads(data[8:start]), sort_keys=True, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.writelines([len(header).to_bytes(8, "little"), header, memoryview(data)[start:]])
    return path
