"""A dataset in its frozen form: a folder that the worker reads and the store keeps as one tar file.

train.jsonl, validation.jsonl   one sample a line; they, the template and `samples` decide the digest
template.jinja                  the chat template, if `data.template` is a file
train.names, validation.names   where each line came from, for messages
images/<sha256>                 the original bytes of each image or other media file
samples/<number>                the images of `samples.control`

A sample names its files by hash: under `image` and `mask`, and any others in `media`, a mapping from role to hash.
"""

import hashlib
import json
import shutil
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainer.datasets.findings import Sample, naming
from trainer.files import digest, sha256_file

SPLITS = ("train", "validation")


@dataclass(frozen=True)
class Dataset:
    """The folder of one frozen dataset."""

    folder: Path
    downloads: Path | None = field(default=None, compare=False)  # a folder whose files nobody else can edit

    def write(self, split: str, samples: Iterable[Sample]) -> int:
        self.folder.mkdir(parents=True, exist_ok=True)
        count = 0
        with self._path(split, "jsonl").open("w") as lines, self._path(split, "names").open("w") as names:
            for sample in samples:
                print(json.dumps(sample.content, sort_keys=True, default=str), file=lines)
                print(json.dumps(sample.name), file=names)
                count += 1
        return count

    def read(self, split: str) -> Iterator[Sample]:
        with self._path(split, "jsonl").open() as lines, self._path(split, "names").open() as names:
            for line, name in zip(lines, names, strict=True):
                yield Sample(json.loads(name), json.loads(line))

    @property
    def template(self) -> Path:
        return self.folder / "template.jinja"

    @property
    def sample_folder(self) -> Path:
        return self.folder / "samples"

    @property
    def sample_controls(self) -> list[Path]:
        return sorted(self.sample_folder.glob("*"))

    def media(self, sha256: str) -> Path:
        return self.folder / "images" / sha256

    def keep(self, path: Path) -> str:
        """Takes a media file in, and returns the hash under which a sample names it. A download is not copied."""
        incoming = self.media("incoming")
        incoming.parent.mkdir(parents=True, exist_ok=True)
        if self.downloads and path.is_relative_to(self.downloads) and not path.is_symlink():
            with suppress(OSError):  # a file system without hard links gets a copy
                if not (kept := self.media(sha256_file(path))).exists():
                    kept.hardlink_to(path)
                return kept.name
        shutil.copyfile(path, incoming)  # hashed after copying, in case the original is being edited
        incoming.replace(self.media(sha256 := sha256_file(incoming)))
        return sha256

    def keep_bytes(self, content: bytes) -> str:
        path = self.media(hashlib.sha256(content).hexdigest())
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        return path.name

    @property
    def has_media(self) -> bool:
        """Whether a sample holds a file. The folder may also have some of samples that were left out."""
        samples = (sample for split in SPLITS for sample in self.read(split))
        return (self.folder / "images").is_dir() and any(_media_of(sample.content) for sample in samples)

    def digest(self) -> str:
        splits = [sha256_file(self._path(split, "jsonl")) for split in SPLITS]
        return digest(splits + self._template_hashes() + self._control_hashes())

    def is_intact(self, expected: str) -> bool:
        if not all(self._path(split, end).exists() for split in SPLITS for end in ("jsonl", "names")):
            return False
        if self.digest() != expected:
            return False
        return all(path.exists() and sha256_file(path) == path.name for path in map(self.media, self.media_names()))

    def media_names(self) -> dict[str, list[str]]:
        """The hash of each file that a sample holds, with its names for messages."""
        found: dict[str, dict[str, None]] = {}
        for name, content in (sample for split in SPLITS for sample in self.read(split)):
            for sha256, role in _media_of(content).items():
                found.setdefault(sha256, {})[_media_name(role, name)] = None
        return {sha256: list(names) for sha256, names in found.items()}

    def drop_media(self, hashes: Collection[str]) -> None:
        """Removes these files, and the samples that hold them."""
        for split in SPLITS if hashes else ():
            kept = [sample for sample in self.read(split) if not any(h in hashes for h in _media_of(sample.content))]
            self.write(split, kept)
        for sha256 in hashes:
            self.media(sha256).unlink()

    def changes_since(self, stored: "Dataset") -> list[str]:
        changes = [] if self._template_hashes() == stored._template_hashes() else ["data.template is another file"]
        changes += [] if self._control_hashes() == stored._control_hashes() else ["samples.control is another image"]
        for split in SPLITS:
            new, gone = self._missing_from(stored, split), stored._missing_from(self, split)
            gone = sorted(set(gone) - set(new))
            if new:
                changes.append(naming(f"{split} data is new or changed", new))
            if gone:
                changes.append(naming(f"{split} data is gone", gone))
        return changes or ["the data's rows are in another order"]

    def _missing_from(self, other: "Dataset", split: str) -> list[str]:
        theirs = Counter(digest(sample.content) for sample in other.read(split))
        names = []
        for sample in self.read(split):
            theirs[key := digest(sample.content)] -= 1
            if theirs[key] < 0:
                names.append(sample.name)
        return names

    def _template_hashes(self) -> list[str]:
        return [sha256_file(self.template)] if self.template.exists() else []

    def _control_hashes(self) -> list[str]:
        return [sha256_file(path) for path in self.sample_controls]

    def _path(self, split: str, end: str) -> Path:
        return self.folder / f"{split}.{end}"


def _media_name(role: str, sample: str) -> str:
    if role == "image":
        return sample
    return f"{role} of {sample}" if role[-1].isdigit() else f"the {role} of {sample}"


def _media_of(content: Mapping[str, Any]) -> dict[str, str]:
    """The role of each file, by its hash. An image may be its own mask."""
    held = content.get("media", {}) | {role: content[role] for role in ("mask", "image") if role in content}
    return {sha256: role for role, sha256 in held.items()}
