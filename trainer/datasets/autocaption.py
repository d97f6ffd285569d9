"""The samples that `data.autocaption` describes, and the dataset with its words in them."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from trainer.datasets.findings import Sample
from trainer.datasets.frozen import SPLITS, Dataset


def uncaptioned(dataset: Dataset) -> dict[str, Sample]:
    """One for each file, by its hash, in an order that depends on the dataset's digest alone."""
    found: dict[str, Sample] = {}
    for split in SPLITS:
        for sample in dataset.read(split):
            if sample.content.get("autocaption"):
                found.setdefault(sample.content["image"], sample)
    return found


def with_words(dataset: Dataset, captions: Mapping[str, str], folder: Path) -> Dataset:
    """A dataset in `folder` that shares the files of this one. The words of a folder's name stay in front."""

    def completed(sample: Sample) -> Sample:
        name, content = sample
        if not content.get("autocaption"):
            return sample
        parts = content["caption"], captions[content["image"]]
        return Sample(name, content | {"caption": ", ".join(filter(None, parts))})

    shutil.rmtree(folder, ignore_errors=True)
    captioned = Dataset(folder)
    for split in SPLITS:
        captioned.write(split, map(completed, dataset.read(split)))
    for path in dataset.folder.iterdir():
        if not (folder / path.name).exists():
            (folder / path.name).symlink_to(path.absolute())
    return captioned
