"""The tensors of one layer's LoKr or LoHa, and how they are found in a file."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainer.adapters.adapter import KohyaNames
from trainer.adapters.formats.kohya import plain_name
from trainer.adapters.formats.reading import AdapterFile, stated_for

_FORMS = (
    ("lokr_w1", "lokr_w2"),
    ("lokr_w1", "lokr_w2_a", "lokr_w2_b"),
    ("hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b"),
)


class Factors(NamedTuple):
    """The layer's weight changes by `scale` times their product."""

    tensors: dict[str, Tensor]
    alpha: float
    rank: int

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def change(self) -> Tensor:
        """With a row for each output."""
        parts = self.tensors
        if "lokr_w1" not in parts:
            return (parts["hada_w1_a"] @ parts["hada_w1_b"]) * (parts["hada_w2_a"] @ parts["hada_w2_b"]) * self.scale
        second = parts["lokr_w2"].flatten(1) if "lokr_w2" in parts else parts["lokr_w2_a"] @ parts["lokr_w2_b"]
        return torch.kron(parts["lokr_w1"], second) * self.scale


def unfused(names: KohyaNames) -> dict[str, str]:
    """The name of each layer in kohya's format, by its path.

    Products on q, k and v cannot be joined into one. So a model whose original fuses layers gets the names that the
    LyCORIS library gives to diffusers' layers, and ComfyUI puts each into its slice.
    """
    fusing = {path.partition(".")[0] for members in names.values() if len(members) > 1 for path in members}
    found = {}
    for name, members in names.items():
        for path in members:
            model, _, inner = path.partition(".")
            found[path] = plain_name("lycoris", inner) if model in fusing else name
    return found


def read_factors(path: Path, layers: Collection[str], names: KohyaNames) -> tuple[dict[str, Factors], list[str]]:
    """The file's factors for these layers, and the keys that belong to none of them."""
    file, found = AdapterFile(path), {}
    alone = {next(iter(members)): name for name, members in names.items() if len(members) == 1}
    for layer in layers:
        named = [file.spelling_of(alone[layer])] if layer in alone else []
        for stem in (*named, *file.stems(layer)):
            if layer not in found and (factors := _take(file.tensors, stem, layer, file.config_of(layer))):
                found[layer] = factors
    return found, sorted(file.tensors)


def _take(tensors: dict[str, Tensor], stem: str, layer: str, config: Mapping[str, Any]) -> Factors | None:
    if not (form := next((form for form in _FORMS if all(f"{stem}.{part}" in tensors for part in form)), None)):
        return None
    parts = {part: tensors.pop(f"{stem}.{part}") for part in form}
    is_whole, alpha = "lokr_w2" in parts, tensors.pop(f"{stem}.alpha", None)
    rank = 1 if is_whole else len(parts[form[-1]])
    if alpha is not None:  # LyCORIS and ComfyUI ignore it where both factors are whole
        return Factors(parts, rank if is_whole else float(alpha), rank)
    rank = stated_for(layer, config.get("rank_pattern"), config.get("r", rank))
    return Factors(parts, stated_for(layer, config.get("alpha_pattern"), config.get("alpha", rank)), rank)
