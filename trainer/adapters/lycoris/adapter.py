"""A trained LoKr or LoHa, and its tensors under each format's names."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainer.adapters.adapter import Adapter, KohyaNames, is_within
from trainer.adapters.lycoris.factors import Factors, read_factors, unfused
from trainer.errors import JobError


@dataclass
class LokrAdapter(Adapter):
    """The factors of each layer, by the layer's path."""

    peft_type = "LOKR"

    layers: dict[str, Factors]
    configs: dict[str, dict[str, Any]]
    notes: Sequence[str] = ()

    @property
    def paths(self) -> list[str]:
        return list(self.layers)

    def peft_tensors(self) -> dict[str, Tensor]:
        return {f"{path}.{part}": value for path, own in self.layers.items() for part, value in own.tensors.items()}

    def kohya_tensors(self, names: KohyaNames) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for path, name in unfused(names).items():
            if factors := self.layers.get(path):
                parts = factors.tensors | {"alpha": torch.tensor(float(factors.alpha))}
                tensors |= {f"{name}.{part}": value for part, value in parts.items()}
        return tensors

    def verify(self, path: Path, names: KohyaNames, model: str | None = None) -> None:
        expected = {layer: factors for layer, factors in self.layers.items() if is_within(layer, model)}
        found, others = read_factors(path, expected, names)
        if not all(value.isfinite().all() for factors in found.values() for value in factors.tensors.values()):
            raise JobError("non_finite", f"{path.name} holds NaN or infinity")
        if others or found.keys() != expected.keys() or not all(_same(found[at], expected[at]) for at in found):
            raise JobError("adapter_unusable", f"{path.name} does not read back as the trained adapter")
        if not any(all(value.any() for value in factors.tensors.values()) for factors in self.layers.values()):
            raise JobError("adapter_unusable", "The trained adapter leaves the base model unchanged")


class LohaAdapter(LokrAdapter):
    """Only its factors have other names."""

    peft_type = "LOHA"


def _same(read: Factors, trained: Factors) -> bool:
    return (
        read.tensors.keys() == trained.tensors.keys()
        and all(torch.equal(read.tensors[part], value.float()) for part, value in trained.tensors.items())
        and math.isclose(read.scale, trained.scale, rel_tol=1e-6)
    )
