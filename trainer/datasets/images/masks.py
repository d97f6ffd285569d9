"""Tells masks from the images that are trained, and finds each image's own."""

import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from trainer.datasets.findings import Findings
from trainer.datasets.images import decoding
from trainer.datasets.images.captions import SIDECARS
from trainer.datasets.images.names import Names, fold, without_suffix
from trainer.datasets.kind import Source
from trainer.errors import JobError
from trainer.sources.walk import list_files

_LABEL = "-masklabel"  # OneTrainer's; its `-condlabel` is an input for inpainting
_MARKED = re.compile(r"(.+?)(-masklabel|-condlabel|[-_.]mask)", re.IGNORECASE)
_MASK_FOLDERS = ("mask", "masks")


class BadMask(Exception):
    """Its text completes a sentence that starts with the image's name."""


class Masks:
    """The masks of one source. `images` are its pictures without them."""

    def __init__(self, source: Source, pictures: Mapping[str, Path], findings: Findings) -> None:
        self._source, self._findings = source, findings
        if source.subset.masks == source.subset.source or (source.masks and source.masks.samefile(source.root)):
            advice = "Put the masks in a folder of their own, or name them as in 0-masklabel.png and leave `masks` out"
            raise JobError("data_invalid", f"data.masks names the images' own folder, {source.name}. {advice}.")
        self._labels = {name: path for name, path in pictures.items() if fold(path.stem).endswith(_LABEL)}
        self._label_of = {fold(without_suffix(name)).removesuffix(_LABEL): name for name in self._labels}
        names, files = Names(pictures), Names(source.files)
        strays = [name for name in pictures if name not in self._labels and _is_stray(name, names, files)]
        findings.warn_about("Files that look like masks are not trained; data.masks would use them", strays)
        others = {*strays, *self._labels}
        self.images = {name: path for name, path in pictures.items() if name not in others}

        own = set(self.images.values())  # the folder of masks may hold that of the images
        listed = list_files(source.masks) if source.masks else []
        self._given = {str(path): path for path in listed if decoding.is_image(path) and path not in own}
        self._given_names, self._taken = Names(self._given), set[Path]()

    def mask_of(self, name: str) -> Path | None:
        image = self.images[name]
        if self._source.masks:
            mask = self._given_for(image)
        elif label := self._label_of.get(fold(without_suffix(name))) or self._label_of.get(fold(name)):
            mask = self._labels[label]
        else:
            return None
        self._taken.add(mask)
        if not decoding.is_image(mask):
            raise BadMask(f"its mask, {mask.name}, must be one image for all frames")
        return mask

    def report_unused(self) -> None:
        unused = [name for name, path in self._labels.items() if path not in self._taken]
        unused += [path.name for path in self._given.values() if path not in self._taken]
        self._findings.warn_about("Masks that no image takes are unused", unused)

    def _given_for(self, image: Path) -> Path:
        for stem in (image.stem, image.name, *(image.stem + end for end in (_LABEL, "_mask", "-mask", ".mask"))):
            matching = [self._given[name] for name in self._given_names.with_stem(stem)]
            if len(matching) > 1:
                matching = [path for path in matching if path.parent.name == image.parent.name]
            if len(matching) == 1:
                return matching[0]
        raise BadMask("needs exactly one mask of the same name")


def _is_stray(name: str, pictures: Names, files: Names) -> bool:
    """A picture that is named after another, as a mask is, and has no caption of its own."""
    path = PurePosixPath(name)
    marked = _MARKED.fullmatch(path.stem)
    if marked and marked[2].lower() == "-condlabel":
        return True
    if any(files.find(without_suffix(name) + end) for end in SIDECARS):
        return False
    if marked and pictures.with_stem(marked[1]):
        return True
    twins = map(PurePosixPath, pictures.with_stem(path.stem))
    return _in_mask_folder(path) and any(not _in_mask_folder(twin) for twin in twins)


def _in_mask_folder(path: PurePosixPath) -> bool:
    return any(part.lower() in _MASK_FOLDERS for part in path.parent.parts)
