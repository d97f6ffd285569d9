"""Pairs each image with its caption and repeat count."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from trainer.datasets.findings import Findings
from trainer.datasets.images.cells import MAX_CAPTION_BYTES, BadCaption, caption_in, tidy
from trainer.datasets.images.folders import Folder, read_folder
from trainer.datasets.images.listings import Listing, read_listing
from trainer.datasets.images.names import Names, fold, without_suffix
from trainer.datasets.kind import Source
from trainer.datasets.text import tables
from trainer.errors import JobError
from trainer.sources.walk import list_files

SIDECARS = (".txt", ".caption", ".cap", ".tags")
_CAPTION_FOLDERS = ("caption", "captions", "text", "texts", "txt", "prompts", "tags")

_DIFFERING = "Images with captions that differ train on the first"
_SEVERAL_LINES = "Captions of several lines are trained as one line"
UNCAPTIONED = "Images with no caption train on an empty one; set data.caption or data.autocaption"

IsWanted = Callable[[str, Path], bool]  # asked of each image before it is counted


class Captioned(NamedTuple):
    """An image file with its caption and repeats."""

    name: str
    path: Path
    caption: str
    repeats: int
    awaits_model: bool = False  # it has no caption of its own, and `data.autocaption` is to add one


class _Offer(NamedTuple):
    """The caption that one file gives an image."""

    file: str
    text: str | None  # None if it cannot be read
    origin: str  # as the plan counts it


class Captions:
    """Reads the captions of one source. `files` are all of its files that are not masks or images."""

    def __init__(
        self,
        source: Source,
        images: Mapping[str, Path],
        files: Mapping[str, Path],
        findings: Findings,
        has_model: bool = False,
    ) -> None:
        self._has_model = has_model
        self._source, self._images, self._files, self._findings = source, images, files, findings
        self._image_names, self._file_names = Names(images), Names(files)
        self._folders: dict[PurePosixPath, Folder] = {}
        self._noted = defaultdict[str, list[str]](list)  # names, by the heading of their warning
        self._used: set[str] = set()
        self._lacks_captions = False
        self.columns: dict[str, None] = {}  # of all the tables

    def read(self, is_wanted: IsWanted) -> Iterator[Captioned]:
        """A caption comes from the recipe's table, a sidecar, another table, the recipe, or a folder's name."""
        given = self._read_given_table()
        listings = [] if given else self._read_listings()
        listed = defaultdict[str, list[_Offer]](list)
        for listing in [given] if given else listings:
            for image, text in listing.captions.items() if listing.has_captions else ():
                listed[image].append(_Offer(listing.name, text, "metadata"))
        stems = defaultdict(list)
        for name, path in self._images.items():
            sidecars = self._sidecars_of(name)
            self._used.update(sidecars)
            if given and name not in given.captions:
                self._noted[f"Images that {given.name} does not list are left out"].append(name)
                continue
            if not is_wanted(name, path) or not (folder := self._folder_of(name)).repeats:
                continue
            beside = [_Offer(sidecar, self._read_sidecar(sidecar), "sidecar") for sidecar in sidecars]
            if chosen := self._choose(name, [*listed[name], *beside] if given else [*beside, *listed[name]], folder):
                stems[fold(without_suffix(name))].append(name)
                yield Captioned(name, path, chosen[0], folder.repeats, chosen[1] == "model")

        twins = [" and ".join(names) for names in stems.values() if len(names) > 1]
        self._noted["Images with the same name are separate samples that share a caption"] = twins
        for heading, names in self._noted.items():
            self._findings.warn_about(heading, list(dict.fromkeys(names)))
        for listing in listings:
            self._report(listing)
        unused = [name for name in self._files if name not in self._used]
        self._findings.warn_about("Files that are neither an image nor its caption are unused", unused)

    def _choose(self, image: str, offers: list[_Offer], folder: Folder) -> tuple[str, str] | None:
        """The caption and where it is from. None if the image has to be left out."""
        if any(offer.text is None for offer in offers):
            self._findings.left_out.append(image)
            return None
        offers = [offer for offer in offers if offer.text]
        if len({offer.text for offer in offers}) > 1:
            self._noted[_DIFFERING].append(f"{image} (in {' and '.join(offer.file for offer in offers)})")
        if offers:
            origin, caption = offers[0].origin, offers[0].text or ""
        elif self._source.subset.caption:
            origin, caption = "recipe", tidy(self._source.subset.caption)
        elif any("\ud800" <= character <= "\udfff" for character in folder.caption):
            self._findings.problems.append(f"{image}: its folder's name is its caption, and is not UTF-8. Rename it.")
            return None
        else:
            caption, self._lacks_captions = tidy(folder.caption), True
            origin = "folder" if caption else "none"
        if caption and origin == "folder":
            self._findings.folder_captions[folder.name] = caption
        if self._has_model and (origin == "none" or (origin == "folder" and not self._source.subset.regularisation)):
            origin = "model"
        if origin == "none":
            self._noted[UNCAPTIONED].append(image)
        self._findings.captions[origin] += 1
        return caption, origin

    def _folder_of(self, image: str) -> Folder:
        inside = PurePosixPath(image).parent
        if inside not in self._folders:
            self._folders[inside] = read_folder(self._source, inside, self._noted)
        folder = self._folders[inside]
        self._findings.folders.setdefault(folder.name, {"images": 0, "repeats": folder.repeats})["images"] += 1
        return folder

    def _sidecars_of(self, image: str) -> list[str]:
        """Beside the image; else in a folder of captions, if its name leaves no doubt."""
        wanted = [base + end for base in (without_suffix(image), image) for end in SIDECARS]
        found = list(filter(None, map(self._file_names.find, wanted)))
        if not found and len(self._image_names.with_stem(stem := PurePosixPath(image).stem)) == 1:
            for other in map(PurePosixPath, self._file_names.with_stem(stem)):
                if other.suffix.lower() in SIDECARS and other.parent.name.lower() in _CAPTION_FOLDERS:
                    found.append(str(other))
        record = self._file_names.find(f"{without_suffix(image)}.json")
        return [*found, record] if record and self._caption_in_json(record) else found

    def _read_sidecar(self, name: str) -> str | None:
        if name.lower().endswith(".json"):
            return self._caption_in_json(name)
        try:
            text = _read_text(self._files[name])
        except BadCaption as error:
            self._findings.problems.append(f"{name}: {error}")
            return None
        if sum(bool(tidy(line)) for line in text.splitlines()) > 1:
            self._noted[_SEVERAL_LINES].append(name)
        return tidy(text)

    def _caption_in_json(self, name: str) -> str:
        """Most such files say other things of the image, so one without a caption is only named as unused."""
        with suppress(BadCaption, ValueError, RecursionError):
            if isinstance(record := json.loads(_read_text(self._files[name])), dict):
                self.columns |= dict.fromkeys(record)
                return caption_in(record, self._source.columns)[0]
        return ""

    def _read_given_table(self) -> Listing | None:
        if not (location := self._source.subset.captions):
            return None
        root = self._source.fetch(location)
        found = [path for path in list_files(root) if path.suffix.lower() in tables.SUFFIXES]
        if len(found) != 1:
            kinds = ", ".join(tables.SUFFIXES)
            raise JobError("data_invalid", f"data.captions must name one table ({kinds}), which {location} is not")
        name = next((name for name, path in self._files.items() if path == found[0]), found[0].name)
        listing = read_listing(name, found[0], self._image_names, self._source.columns)
        if not listing.has_captions:
            lack = listing.lack if listing.is_readable else listing.findings.problems[0]
            raise JobError("data_invalid", f"{name} gives no captions for the images of {self._source.name}: {lack}")
        self._findings.problems += [f"{row}: matches no image of the source, or several" for row in listing.absent]
        listing.absent.clear()
        self.columns |= listing.columns
        self._report(listing)
        return listing

    def _read_listings(self) -> list[Listing]:
        """Those named `metadata` come first, and among them the nearest to the image."""
        listings = []
        for name, path in self._files.items():
            is_of_one_image = path.suffix.lower() == ".json" and (
                self._image_names.with_stem(path.stem) or self._image_names.find(without_suffix(name))
            )
            if path.suffix.lower() in tables.SUFFIXES and not is_of_one_image:
                listings.append(read_listing(name, path, self._image_names, self._source.columns))
                self.columns |= listings[-1].columns
        return sorted(listings, key=lambda listing: (not listing.is_metadata, -listing.name.count("/")))

    def _report(self, listing: Listing) -> None:
        if not listing.is_metadata and not listing.captions:  # it is about something else
            return
        if listing.has_captions:
            self._findings.problems += listing.findings.problems
            self._findings.warnings += listing.findings.warnings
            self._findings.warn_about("Rows that match no image of the source, or several, are unused", listing.absent)
        elif not listing.is_readable:
            self._findings.problems += listing.findings.problems
        elif self._lacks_captions and listing.is_metadata and not listing.name.lower().endswith(".json"):
            self._findings.refusals.append(f"{listing.name}: gives no captions, since {listing.lack}.")
        else:  # such as the `metadata.json` that a photo service adds to an album
            self._findings.warn(f"{listing.name} is ignored. To give captions, {listing.lack}.")
        self._used.add(listing.name)


def _read_text(path: Path) -> str:
    not_utf8 = BadCaption("is not UTF-8 text. Save it with the UTF-8 encoding.")
    try:
        if path.stat().st_size > MAX_CAPTION_BYTES:
            raise BadCaption(f"a caption holds at most {MAX_CAPTION_BYTES} bytes")
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise not_utf8 from None
    except OSError as error:
        raise BadCaption(error.strerror) from None
    if "\0" in text:
        raise not_utf8
    if text.startswith("{\\rtf"):
        raise BadCaption("is rich text. Save it as plain text.")
    return text
