"""Turns a source's images into samples: with their masks, at each resolution, and balanced by regularisation images."""

import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer.datasets.findings import Findings, Sample
from trainer.datasets.frozen import Dataset
from trainer.datasets.images import decoding
from trainer.datasets.images.buckets import Buckets, Size
from trainer.datasets.images.captions import Captioned, Captions
from trainer.datasets.images.cells import USUAL_COLUMNS, has_column, tidy
from trainer.datasets.images.embedded import Embedded, holds_images
from trainer.datasets.images.folders import without_subfolders
from trainer.datasets.images.masks import BadMask, Masks
from trainer.datasets.images.wording import PLACEHOLDER, fill_trigger
from trainer.datasets.kind import Source
from trainer.errors import JobError
from trainer.recipe.schema import Data

_NO_TRIGGER = "Captions lose their [trigger], since data.trigger_word is not set"
_OTHER_SHAPE = "Masks of another shape than their image are cropped to it, and may not line up"


def freeze_images(
    source: Source,
    data: Data,
    dataset: Dataset,
    findings: Findings,
    is_trained: Callable[[Path], bool] = decoding.is_image,
    problem_of: Callable[[Path, str], str | None] = decoding.decode_problem,
) -> Iterator[Sample]:
    """A sample that `data.autocaption` is to describe is only marked, since its words differ between machines."""
    reader, masks = _open_source(source, data, dataset, findings, is_trained)
    subset, noted = source.subset, defaultdict[str, list[str]](list)

    def is_wanted(name: str, path: Path) -> bool:
        """What `data.skip_bad` leaves out must not count in the plan. Otherwise staging decodes each, if it must."""
        if data.skip_bad and path.is_file() and (problem := problem_of(path, name)):
            findings.problems.append(problem)
            return False
        return True

    for image in reader.read(is_wanted):
        caption = tidy(fill_trigger(image.caption, None if subset.regularisation else data.trigger_word))
        content: dict[str, Any] = {"caption": caption, "repeats": image.repeats}
        content |= {"autocaption": True} if image.awaits_model else {}
        try:
            content["image"] = dataset.keep(image.path)
            if data.skip_bad:
                findings.decoded.add(content["image"])
            if subset.masks == "alpha":
                content["mask"] = content["image"]
            elif masks and (mask := masks.mask_of(image.name)):
                content["mask"] = dataset.keep(mask)
                if content["mask"] == content["image"] and not decoding.has_alpha(mask):
                    raise BadMask("its mask is a copy of the image itself")
        except BadMask as error:
            findings.problems.append(f"{image.name}: {error}")
            continue
        except (FileNotFoundError, PermissionError, shutil.SpecialFileError) as error:
            findings.problems.append(f"{image.name}: cannot be read ({error.strerror or 'not a plain file'})")
            continue
        for heading in _doubts(image, content, source, data, dataset):
            noted[heading].append(image.name)
        yield Sample(image.name, content | ({"prior": True} if subset.regularisation else {}))
    for heading, names in noted.items():
        findings.warn_about(heading, names)
    if masks:
        masks.report_unused()
    if subset.columns or subset.source == data.source:  # other sources may do without the columns that they inherit
        _check_columns(source, reader.columns, findings)


def _open_source(
    source: Source, data: Data, dataset: Dataset, findings: Findings, is_trained: Callable[[Path], bool]
) -> tuple[Captions | Embedded, Masks | None]:
    pictures = {name: path for name, path in source.files.items() if is_trained(path)}
    if not pictures or holds_images(source):
        if source.masks or source.subset.captions:
            problem = "so they have no names by which masks or captions from elsewhere could be matched"
            raise JobError("data_invalid", f"The images of {source.name} are inside Parquet files, {problem}")
        return Embedded(source, dataset.folder.with_name("embedded"), findings, bool(data.autocaption)), None
    masks = Masks(source, pictures, findings)
    others = {name: path for name, path in source.files.items() if name not in pictures}
    images = masks.images
    if not data.subfolders and not source.subset.captions:
        images = {name: images[name] for name in without_subfolders(images)}
        skipped = [name for name in masks.images if name not in images]
        findings.warn_about("Images in other folders are left out, since data.subfolders is false", skipped)
        folders = {pictures[name].parent for name in skipped} - {path.parent for path in images.values()}
        others = {name: path for name, path in others.items() if path.parent not in folders}
    return Captions(source, images, others, findings, bool(data.autocaption)), masks


def _doubts(image: Captioned, content: Mapping[str, Any], source: Source, data: Data, dataset: Dataset) -> list[str]:
    path = dataset.media(content["image"])
    doubts = decoding.doubts_about(path, needs_alpha=source.subset.masks == "alpha")
    if PLACEHOLDER.search(image.caption) and not data.trigger_word:
        doubts.append(_NO_TRIGGER)
    if content.get("mask", content["image"]) != content["image"]:
        with suppress(Exception):  # a file that cannot be decoded is named later
            (width, height), mask = decoding.upright_size(path), decoding.upright_size(dataset.media(content["mask"]))
            if abs(width * mask[1] / (height * mask[0]) - 1) > 0.05:
                doubts.append(_OTHER_SHAPE)
    return doubts


def _check_columns(source: Source, present: Collection[str], findings: Findings) -> None:
    for role, column in source.columns.items():
        if role not in USUAL_COLUMNS:
            findings.warn(f"data.columns.{role} does nothing for images, whose roles are `image` and `caption`")
        elif not has_column(column, present):
            found = f"Its tables have {', '.join(dict.fromkeys(present))[:200]}" if present else "No table was found"
            findings.refusals.append(f"data.columns.{role} names {column!r}, which {source.name} lacks. {found}.")


def arrange_images(samples: list[Sample], resolutions: Sequence[int], findings: Findings) -> Iterator[Sample]:
    own = [sample for sample in samples if not sample.content.get("prior")]
    prior = [sample for sample in samples if sample.content.get("prior")]
    repeats = balance([sample.content["repeats"] for sample in prior], sum(s.content["repeats"] for s in own))
    surplus = [sample.name for sample in prior[len(repeats) :]]
    findings.warn_about("Regularisation images beyond the number of training samples are unused", surplus)
    own += [Sample(name, content | {"repeats": count}) for (name, content), count in zip(prior, repeats, strict=False)]
    for name, content in own:
        if len(resolutions) > 1:
            yield from (Sample(name, content | {"resolution": resolution}) for resolution in resolutions)
        else:
            yield Sample(name, content)


def count_buckets(dataset: Dataset, data: Data) -> Counter[str]:
    counts = Counter[str]()
    for _, content in dataset.read("train"):
        counts["{}x{}".format(*bucket_of(content, dataset, data))] += content["repeats"]
    return counts


def bucket_of(content: Mapping[str, Any], dataset: Dataset, data: Data) -> Size:
    return Buckets.of(data, content.get("resolution")).nearest(decoding.upright_size(dataset.media(content["image"])))


def balance(repeats: Sequence[int], wanted: int) -> list[int]:
    """Repeats for as many regularisation images as it takes to match `wanted` samples, by kohya's rule."""
    taken: list[int] = []
    for count in repeats:
        if wanted <= 0:
            return taken
        taken.append(count)
        wanted -= count
    each, extra = divmod(max(wanted, 0), len(taken) or 1)
    return [count + each + (index < extra) for index, count in enumerate(taken)]
