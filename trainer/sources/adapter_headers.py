"""What an adapter's file holds, told from its header and its configuration. No weights are loaded."""

import json
import math
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open

from trainer.files import DIFFUSERS_CONFIG_KEY
from trainer.sources.hub import snapshot_folder

# For each method, the ending of a tensor that every layer has once. Unless it is `lokr_w2`, its rows are the rank.
_MARKS = {
    "lora": re.compile(r"\.lora_A\..*|\.lora[_a-z]*[._]down\.weight"),
    "lokr": re.compile(r"\.lokr_w2(_b)?$"),
    "loha": re.compile(r"\.hada_w1_b$"),
}
_WIDE = re.compile(r"[._](conv[12]?|in_layers_2|out_layers_3|op)$")  # LyCORIS stores a kernel flattened
_OF_EXPERTS = re.compile(r"\.experts(\.base_layer)?$")
_NUMBERS = {"F64": "<d", "F32": "<f", "F16": "<e", "I64": "<q", "I32": "<i"}


class StoredLayer(NamedTuple):
    """One layer's part of the file."""

    stem: str
    rank: int | None  # a LoKr of two whole matrices has none, and the pairs of fused experts are stored as one
    is_wide: bool  # a convolution of more than 1x1
    inputs: int | None  # of the layer that it is for, where one tensor tells


@dataclass(frozen=True)
class Contents:
    """`method` is None if the file is no adapter of a known kind."""

    path: Path | None  # None while it is on the hub
    method: str | None
    layers: list[StoredLayer]
    shapes: Mapping[str, list[int]]
    metadata: Mapping[str, str]
    config: Mapping[str, Any]  # PEFT's, for the main model

    def ranks(self, wide: bool) -> set[int]:
        return {layer.rank for layer in self.layers if layer.rank and layer.is_wide == wide}

    def rank(self) -> int | None:
        """Of the layers that are no wide convolutions. kohya's format may fuse up to four of them into one."""
        ranks, stated = self.ranks(wide=False), str(self.config.get("r") or self.metadata.get("ss_network_dim"))
        is_fused = all(re.search(r"(qkv|linear1)$", layer.stem) for layer in self.layers)
        if stated.isdecimal() and int(stated) and (is_fused or not ranks):
            return int(stated)
        return min(ranks) if ranks else self.whole_rank(wide=False) or None

    def whole_rank(self, wide: bool) -> int:
        """The least at which all those layers of a LoKr are two whole matrices that are so here, or 0."""
        seconds = (self.shapes.get(f"{layer.stem}.lokr_w2") for layer in self.layers if layer.is_wide == wide)
        return math.ceil(max((max(shape[:2]) for shape in seconds if shape), default=0) / 2)

    def scale(self, wide: bool) -> float:
        """Alpha over rank, of the first such layer."""
        layer = next((layer for layer in self.layers if layer.rank and layer.is_wide == wide), None)
        if not (layer and layer.rank):
            return 1.0
        if (key := f"{layer.stem}.alpha") in self.shapes:
            assert self.path
            return _number(self.path, key) / layer.rank
        patterns = (self.config.get("alpha_pattern") or {}).items()
        own = (alpha for ending, alpha in patterns if layer.stem.endswith(f".{ending}"))
        alpha = next(own, self.config.get("lora_alpha") or self.config.get("alpha") or layer.rank)
        return alpha / (math.sqrt(layer.rank) if self.config.get("use_rslora") else layer.rank)


def read_contents(path: Path, config: Mapping[str, Any]) -> Contents:
    """`config` is the one beside the file. Raises `SafetensorError`."""
    with safe_open(path, "numpy") as file:
        shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
        return _contents(path, shapes, file.metadata() or {}, config)


def hub_contents(repository: str, name: str, commit: str) -> Contents:
    """Fetches only the start of the file, or nothing if it is cached. Raises what the hub's library does."""
    if (cached := snapshot_folder(repository, commit) / name).exists():
        return read_contents(cached, {})
    from huggingface_hub import parse_safetensors_file_metadata

    header = parse_safetensors_file_metadata(repository, name, revision=commit)
    return _contents(None, {key: tensor.shape for key, tensor in header.tensors.items()}, header.metadata, {})


def _contents(
    path: Path | None, shapes: Mapping[str, list[int]], metadata: Mapping[str, str], config: Mapping[str, Any]
) -> Contents:
    header = json.loads(metadata.get(DIFFUSERS_CONFIG_KEY, "{}"))
    own = {key.partition(".")[2]: value for key, value in header.items() if not key.startswith("text_encoder")}
    for method, mark in _MARKS.items():
        if marked := {key: found for key in shapes if (found := mark.search(key)) and shapes[key]}:
            layers = [_layer(method, key, key[: found.start()], shapes[key]) for key, found in marked.items()]
            return Contents(path, method, layers, shapes, metadata, own or config)
    return Contents(path, None, [], shapes, metadata, config)


def is_of_experts(stem: str) -> bool:
    return bool(_OF_EXPERTS.search(stem))


def _layer(method: str, key: str, stem: str, shape: list[int]) -> StoredLayer:
    is_wide = math.prod(shape[2:]) > 1 or (method != "lora" and bool(_WIDE.search(stem)))
    rank = None if key.endswith(".lokr_w2") or is_of_experts(stem) else shape[0]
    return StoredLayer(stem, rank, is_wide, shape[1] if method == "lora" and len(shape) > 1 else None)


def _number(path: Path, key: str) -> float:
    """Read by hand, since kohya may store an alpha in bf16, which numpy lacks."""
    with path.open("rb") as file:
        about = json.loads(file.read(int.from_bytes(file.read(8), "little")))[key]
        start, end = about["data_offsets"]
        file.seek(start, 1)
        data = file.read(end - start)
    if about["dtype"] == "BF16":  # the upper half of an fp32
        return struct.unpack("<f", b"\0\0" + data)[0]
    return struct.unpack(_NUMBERS[about["dtype"]], data)[0]
