"""Encoded samples, kept on disk in shards and read one at a time."""

import json
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from trainer.contracts.messages import ShardWritten
from trainer.datasets.findings import Findings, Sample
from trainer.datasets.frozen import Dataset
from trainer.files import digest, replacing
from trainer.models.base import BadSample, Encoded, Family, Shape
from trainer.models.coverage import MOST_PREVIEWED, PREVIEW_FILE, Coverage, Remarks
from trainer.worker.parallel.group import ALONE, RankGroup
from trainer.worker.runtime.link import Link

OPEN_SHARDS = 128
_TICKS_PER_SHARD = 64
_PREVIEW_CHARACTERS = 4000


class Item(NamedTuple):
    """Where one encoded sample lies in the cache."""

    shard: Path
    position: int
    parts: tuple[str, ...]
    shape: Shape

    def read(self) -> dict[str, Tensor]:
        file = _opened(self.shard)
        return {part: file.get_tensor(f"{self.position}.{part}").clone() for part in self.parts}


@lru_cache(maxsize=OPEN_SHARDS)
def _opened(shard: Path) -> Any:
    """Opening one parses its whole index, which takes longer than a GPU's step on the row."""
    return safe_open(shard, "pt", backend="pread")


def cache_split(
    family: Family, dataset: Dataset, split: str, folder: Path, link: Link, ranks: RankGroup = ALONE
) -> list[Item]:
    """Encode what `folder` does not hold yet. Returns the usable samples, training ones as often as they repeat."""
    _encode_missing(family, dataset, split, folder, link, ranks)
    items: list[Item] = []
    coverage, known_parts = Coverage(family.cut_warning), dict[tuple[str, ...], tuple[str, ...]]()
    for shard, batch in _shards(family, dataset, split, folder):
        with safe_open(shard, "pt") as file:
            metadata = file.metadata()
        index, remarked = enumerate(json.loads(metadata["index"])), json.loads(metadata.get("remarks", "{}"))
        for number, sample in enumerate(batch):
            remarks = Remarks(*remarked.get(str(number), ()))
            pieces = [
                Item(shard, position, known_parts.setdefault(tuple(names), tuple(names)), Shape(*fields))
                for position, (names, fields) in islice(index, remarks.pieces)
            ]
            coverage.add(sample.name, [(piece.shape.weight, piece.shape.cut) for piece in pieces], remarks)
            repeats = sample.content.get("repeats", 1) if split == "train" else 1
            items += [piece for piece in pieces if piece.shape.weight] * repeats
        if "preview" in metadata and ranks.is_chief:
            (folder / PREVIEW_FILE).write_text(metadata["preview"])
        link.tick()

    coverage.require_some(split)
    for code, message in coverage.warnings() if ranks.is_chief else []:
        link.warn(code, message)
    return items


def _shards(family: Family, dataset: Dataset, split: str, folder: Path) -> Iterator[tuple[Path, list[Sample]]]:
    samples = dataset.read(split)
    for number, batch in enumerate(iter(lambda: list(islice(samples, family.shard_size)), [])):
        yield folder / _shard_name(split, number), batch


def _shard_name(split: str, number: int) -> str:
    return f"{split}-{number:06d}.safetensors"


def _encode_missing(family: Family, dataset: Dataset, split: str, folder: Path, link: Link, ranks: RankGroup) -> None:
    """In rounds of one shard a rank. The chief then holds them all, and has them stored."""
    findings = Findings()
    missing = (entry for entry in _shards(family, dataset, split, folder) if not ranks.share(entry[0]))
    for number, turn in enumerate(iter(lambda: list(islice(missing, ranks.size)), [])):
        if number == 0:
            link.tick(warming=True)  # the encoders may have to load first
        for shard, batch in ranks.portion(turn):
            _encode_shard(family, dataset, batch, shard, link, findings)
        ranks.wait_for_all()
        for shard, _ in turn:
            if ranks.share(shard) and ranks.is_chief:
                link.send(ShardWritten(str(shard)))
    problems = [line for rank in range(ranks.size) for line in ranks.value_of(rank, findings.problems)]
    Findings(problems).raise_problems()


def _encode_shard(
    family: Family, dataset: Dataset, batch: list[Sample], shard: Path, link: Link, findings: Findings
) -> None:
    """The index has an entry for each piece. A sample has remarks only if it is not simply one piece."""
    encoded, remarked, preview = list[Encoded](), dict[int, Remarks](), list[dict[str, Any]]()
    for number, sample in enumerate(batch):
        if sample.content.keys() & {"media", "clip"}:
            link.tick(warming=True)  # it may take a thousand times as long as the rows or stills before it
        try:
            result = family.encode(sample, dataset)
        except BadSample as error:
            remarked[number] = Remarks(0, problem=str(error))
            if not family.data.skip_bad:
                findings.problems.append(f"{sample.name}: {error}")
        else:
            encoded += (pieces := result if isinstance(result, list) else [result])
            notes = tuple(dict.fromkeys(note for piece in pieces for note in piece.notes))
            if (remarks := Remarks(len(pieces), sum(piece.lost for piece in pieces), notes)) != Remarks():
                remarked[number] = remarks
            if shard.name == _shard_name("train", 0) and len(preview) < MOST_PREVIEWED:
                preview += map(_shortened, family.preview(sample, dataset))
        if number % max(family.shard_size // _TICKS_PER_SHARD, 1) == 0:
            link.safe_point()
    if findings.problems:
        return
    tensors = {f"{at}.{part}": tensor for at, item in enumerate(encoded) for part, tensor in item.tensors.items()}
    index = [(list(item.tensors), item.shape) for item in encoded]
    extras = {"remarks": remarked, "preview": preview[:MOST_PREVIEWED]}
    _write(shard, tensors, {"index": json.dumps(index)} | {key: json.dumps(it) for key, it in extras.items() if it})


def _shortened(entry: dict[str, Any]) -> dict[str, Any]:
    """A long text is shown around the start of its first answer."""
    if len(entry.get("text", "")) <= _PREVIEW_CHARACTERS:
        return entry
    first = max(min(entry["spans"][0][0] - _PREVIEW_CHARACTERS // 2, len(entry["text"]) - _PREVIEW_CHARACTERS), 0)
    text = entry["text"][first : first + _PREVIEW_CHARACTERS]
    spans = [[start - first, min(end - first, len(text))] for start, end in entry["spans"] if start - first < len(text)]
    trained = [text[start:end] for start, end in spans]
    return entry | {"text": text, "trained": trained, "spans": spans, "shortened": True}


def remember(
    folder: Path, link: Link, name: str, make: Callable[[], dict[str, Tensor]], ranks: RankGroup = ALONE
) -> dict[str, Tensor]:
    if not ranks.share(shard := folder / f"extra-{digest(name)[:16]}.safetensors"):
        link.tick(warming=True)  # an encoder may have to load first
        if ranks.is_chief:
            store_shard(shard, make(), link)
        ranks.wait_for_all()
        ranks.share(shard)
        link.safe_point(warming=True)
    return {key: tensor.clone() for key, tensor in load_file(shard).items()}


def store_shard(shard: Path, tensors: dict[str, Tensor], link: Link) -> None:
    _write(shard, tensors)
    link.send(ShardWritten(str(shard)))


def _write(shard: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    with replacing(shard) as partial:
        save_file(tensors, partial, metadata)
