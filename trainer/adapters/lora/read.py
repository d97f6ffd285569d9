"""Reads a LoRA file of any of the three layouts."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from trainer.adapters.adapter import KohyaNames
from trainer.adapters.formats.reading import AdapterFile, config_beside, stated_for
from trainer.adapters.lora.pairs import Pair
from trainer.adapters.lora.stacks import peft_stems, stacked
from trainer.adapters.new_tokens import PEFT_ENDING, TrainedTokens
from trainer.adapters.targets import matching

_SIDES = (
    (".lora_A.weight", ".lora_B.weight"),
    (".lora_down.weight", ".lora_up.weight"),
    (".lora.down.weight", ".lora.up.weight"),
    (".lora_linear_layer.down.weight", ".lora_linear_layer.up.weight"),
)
_MAGNITUDES = (".lora_magnitude_vector", ".lora_magnitude_vector.weight", ".dora_scale")


def read_pairs(
    path: Path, ranks: Mapping[str, int], names: KohyaNames, stacks: Mapping[str, int] | None = None
) -> tuple[dict[str, Pair], list[str]]:
    """The file's pairs for the layers in `ranks`, and the keys that belong to none of them.

    `stacks` has the number of experts for those of the layers that are stacks of them, in the model's order.
    """
    file = AdapterFile(path)
    tensors, shared, stacks = file.tensors, file.shared_config, stacks or {}

    pairs: dict[str, Pair] = {}
    for layer, stem in peft_stems(matching(list(stacks), shared.get("target_parameters") or [], ())).items():
        if pair := _take(tensors, stem, layer, shared, stacks[layer]):
            pairs[layer] = pair
    for name, members in names.items():
        if pair := _take(tensors, file.spelling_of(name), "", {}):
            pairs |= _split(pair, members, ranks) if len(members) > 1 else dict.fromkeys(members, pair)
    for layer in ranks:
        config = file.config_of(layer)
        for stem in file.stems(layer):
            if layer not in pairs and (pair := _take(tensors, stem, layer, config)):
                pairs[layer] = pair
    return pairs, sorted(tensors)


def read_tokens(path: Path) -> dict[str, TrainedTokens]:
    """By the path of each table that the file has rows for."""
    stated = config_beside(path).get("trainable_token_indices") or {}
    found = {}
    with safe_open(path, "pt") as file:
        for key in file.keys():  # noqa: SIM118
            if (table := key.removesuffix(PEFT_ENDING)) == key:
                continue
            ids: Any = stated  # a list for the embedding, or one for each table
            if isinstance(stated, dict):
                ids = next((own for ending, own in stated.items() if table.endswith(ending)), [])
            found[table] = TrainedTokens(ids, file.get_tensor(key).float())
    return found


def _take(
    tensors: dict[str, Tensor], stem: str, layer: str, config: Mapping[str, Any], experts: int = 0
) -> Pair | None:
    for down, up in _SIDES:
        if stem + down in tensors and stem + up in tensors:
            rank, remainder = divmod(len(tensors[stem + down]), experts or 1)
            if remainder:  # it is for another model, and its keys stay unused
                return None
            stated = stated_for(layer, config.get("alpha_pattern"), config.get("lora_alpha", rank))
            alpha = float(tensors.pop(f"{stem}.alpha", stated))
            if config.get("use_rslora"):
                alpha *= math.sqrt(rank)
            magnitude = next((tensors.pop(stem + end).flatten() for end in _MAGNITUDES if stem + end in tensors), None)
            sides = tensors.pop(stem + down), tensors.pop(stem + up)
            return Pair(*(stacked(*sides, experts) if experts else sides), alpha, magnitude)
    return None


def _split(pair: Pair, members: Mapping[str, int], ranks: Mapping[str, int]) -> dict[str, Pair]:
    """kohya's own fused layers share one down matrix. Ours are block-diagonal, with a block for each member."""
    if len(pair.up) != sum(members.values()):
        return dict.fromkeys(members, pair)  # for another model, as the caller will find from its shape
    rows = list(members.values())
    magnitudes = [None] * len(rows) if pair.magnitude is None else pair.magnitude.split(rows)
    parts, start = {}, 0
    for path, up, magnitude in zip(members, pair.up.split(rows), magnitudes, strict=True):
        if path not in ranks and not up.any():
            continue
        block = slice(start, start := start + ranks.get(path, 0))
        if path in ranks and start <= len(pair.down) and torch.count_nonzero(up) == torch.count_nonzero(up[:, block]):
            parts[path] = Pair(pair.down[block], up[:, block], pair.scale * ranks[path], magnitude)
        else:
            parts[path] = Pair(pair.down, up, pair.alpha, magnitude)
    return parts
