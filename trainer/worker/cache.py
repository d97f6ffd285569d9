"""Encoded samples, kept on disk in shards and read one at a time."""

import json
from collections.abc import Callable
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from trainer.data.findings import Findings, Sample, naming
from trainer.data.frozen import Dataset
from trainer.errors import JobError
from trainer.families.base import BadSample, Family, Shape
from trainer.files import digest, replacing
from trainer.worker.link import Link

_TICKS_PER_SHARD = 64


class Item(NamedTuple):
    shard: Path
    position: int
    parts: tuple[str, ...]
    shape: Shape

    def read(self) -> dict[str, Tensor]:
        with safe_open(self.shard, "pt") as file:
            return {part: file.get_tensor(f"{self.position}.{part}").clone() for part in self.parts}


def cache_split(family: Family, dataset: Dataset, split: str, folder: Path, link: Link) -> list[Item]:
    """Encode what `folder` does not hold yet. Returns the usable samples, training ones as often as they repeat."""
    items: list[Item] = []
    findings, cut, empty = Findings(), list[str](), list[str]()
    samples, known_parts = dataset.read(split), dict[tuple[str, ...], tuple[str, ...]]()
    for number in count():
        if not (batch := list(islice(samples, family.shard_size))):
            break
        shard = folder / f"{split}-{number:06d}.safetensors"
        if not shard.exists():
            _encode_shard(family, dataset, batch, shard, link, findings)
        if findings.problems:
            continue
        with safe_open(shard, "pt") as file:
            index = json.loads(file.metadata()["index"])
        for position, (sample, (names, fields)) in enumerate(zip(batch, index, strict=True)):
            parts = known_parts.setdefault(tuple(names), tuple(names))
            shape = Shape(*fields)
            if shape.weight:
                repeats = sample.content.get("repeats", 1) if split == "train" else 1
                items += [Item(shard, position, parts, shape)] * repeats
            if shape.cut or not shape.weight:
                (cut if shape.weight else empty).append(sample.name)
        link.tick()
    findings.raise_problems()

    if empty and not items:
        raise JobError("data_invalid", f"No {split} row keeps any of its answer. Raise data.max_length.")
    if cut:
        link.warn("samples_cut", naming(family.cut_warning, cut))
    if empty:
        link.warn("samples_skipped", naming("Rows whose answer starts past data.max_length are left out", empty))
    return items


def _encode_shard(
    family: Family, dataset: Dataset, batch: list[Sample], shard: Path, link: Link, findings: Findings
) -> None:
    encoded = []
    for position, sample in enumerate(batch):
        try:
            encoded.append(family.encode(sample, dataset))
        except BadSample as error:
            findings.problems.append(f"{sample.name}: {error}")
        if position % max(family.shard_size // _TICKS_PER_SHARD, 1) == 0:
            link.safe_point()
    if findings.problems:
        return
    tensors = {f"{at}.{part}": tensor for at, item in enumerate(encoded) for part, tensor in item.tensors.items()}
    _write(shard, tensors, {"index": json.dumps([(list(item.tensors), item.shape) for item in encoded])}, link)


def remember(folder: Path, link: Link, name: str, make: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
    if not (shard := folder / f"extra-{digest(name)[:16]}.safetensors").exists():
        _write(shard, make(), None, link)
        link.safe_point(warming=True)
    return {key: tensor.clone() for key, tensor in load_file(shard).items()}


def _write(shard: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None, link: Link) -> None:
    with replacing(shard) as partial:
        save_file(tensors, partial, metadata)
    link.send("shard", path=str(shard))
