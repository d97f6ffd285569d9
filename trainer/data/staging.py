"""Reads a recipe's data, checks all of it, and leaves it in frozen form."""

import shutil
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from trainer.data import images, tables
from trainer.data.captions import caption_images
from trainer.data.findings import Findings, Sample
from trainer.data.frozen import SPLITS, Dataset
from trainer.data.guard import Guard
from trainer.data.order import derive_seed, permutation
from trainer.data.rows import read_rows
from trainer.data.sources import fetch_source
from trainer.data.walk import list_files
from trainer.errors import JobError
from trainer.files import OnBytes, ignore, sha256_file
from trainer.recipe.schema import Data
from trainer.redact import unsigned

MAX_SAMPLES = 20_000_000  # with repeats


@dataclass(frozen=True)
class Staged:
    dataset: Dataset
    kind: str  # "images" or "text"
    digest: str
    samples: int  # with repeats
    validation_samples: int
    findings: Findings


def stage_dataset(
    data: Data,
    folder: Path,
    on_bytes: OnBytes = ignore,
    skip: Collection[Path] = (),
    is_checked: Callable[[str], bool] = lambda digest: False,
    guard: Guard | None = None,
) -> Staged:
    """`on_bytes` hears 0 for work that downloads nothing. Images are not decoded again if `is_checked(digest)`."""
    shutil.rmtree(folder, ignore_errors=True)
    dataset, findings, kinds = Dataset(folder / "frozen"), Findings(), set()
    sources = {"train": data.source} | ({"validation": data.validation} if isinstance(data.validation, str) else {})
    dataset.write("validation", [])
    for split, location in sources.items():
        root = fetch_source(location, folder / "sources" / split, on_bytes, guard)
        kind, samples = _read_source(root, unsigned(location), data, dataset, findings, on_bytes, skip)
        kinds.add(kind)
        if not dataset.write(split, _ticking(samples, on_bytes)) and not findings.problems:
            findings.problems.append(f"{unsigned(location)}: holds no samples")
    shutil.rmtree(folder / "sources", ignore_errors=True)
    if len(kinds) > 1:
        raise JobError("data_invalid", "data.source and data.validation must both hold images, or both text")
    if isinstance(data.validation, float) and not findings.problems:
        _hold_out(dataset, data.validation, findings)

    digest = dataset.digest()
    if kind == "images" and (findings.problems or not is_checked(digest)):
        for sample in _ticking((sample for split in SPLITS for sample in dataset.read(split)), on_bytes):
            findings.problems += filter(
                None, [images.decode_problem(dataset.image(sample.content["image"]), sample.name)]
            )
    count = sum(sample.content.get("repeats", 1) for sample in dataset.read("train"))
    if count > MAX_SAMPLES:
        findings.problems.append(f"{count} samples, with repeats, are more than the limit of {MAX_SAMPLES}")
    findings.raise_problems()
    return Staged(dataset, kind, digest, count, sum(1 for _ in dataset.read("validation")), findings)


def _read_source(
    root: Path, shown: str, data: Data, dataset: Dataset, findings: Findings, tick: OnBytes, skip: Collection[Path]
) -> tuple[str, Iterator[Sample]]:
    base = root if root.is_dir() else root.parent
    files = {str(path.relative_to(base)): path for path in list_files(root, skip)}
    if any(path.suffix.lower() in images.SUFFIXES for path in files.values()):
        return "images", _freeze_images(base, files, data.caption, dataset, findings, tick)
    rows = {name: path for name, path in files.items() if path.suffix.lower() in tables.SUFFIXES}
    if not rows:
        found = f"It holds {', '.join(list(files)[:5])}" if files else "It is empty"
        formats = ", ".join(tables.SUFFIXES)
        raise JobError("data_invalid", f"{shown} has no images and no row files ({formats}). {found}.")
    training = {name: path for name, path in rows.items() if path.name.lower().startswith("train")} or rows
    findings.warn_about("Row files beside train.* are unused", [name for name in rows if name not in training])
    return "text", read_rows(training, data.columns, findings)


def _freeze_images(
    root: Path, files: dict[str, Path], fallback: str | None, dataset: Dataset, findings: Findings, tick: OnBytes
) -> Iterator[Sample]:
    incoming = dataset.image("incoming")
    incoming.parent.mkdir(parents=True, exist_ok=True)
    samples = []
    for image in caption_images(root, files, fallback, findings):
        try:
            shutil.copyfile(image.path, incoming)  # hashed after copying, in case the original is being edited
        except (FileNotFoundError, PermissionError, shutil.SpecialFileError) as error:
            findings.problems.append(f"{image.name}: cannot be read ({error.strerror or 'not a plain file'})")
            continue
        incoming.replace(dataset.image(sha256 := sha256_file(incoming)))
        samples.append(Sample(image.name, {"image": sha256, "caption": image.caption, "repeats": image.repeats}))
        tick(0)
    # Ordered by content, so that renaming, wrapping or zipping the files changes nothing.
    return iter(sorted(samples, key=lambda sample: tuple(sample.content.values())))


def _hold_out(dataset: Dataset, fraction: float, findings: Findings) -> None:
    whole = Dataset(dataset.folder.with_name("whole"))
    count = whole.write("train", dataset.read("train"))
    held = set(permutation(count, derive_seed("validation"))[: max(1, round(count * fraction))])
    if len(held) == count:
        findings.problems.append(f"data.validation of {fraction} leaves none of the {count} samples to train on")
    dataset.write("train", (sample for index, sample in enumerate(whole.read("train")) if index not in held))
    dataset.write("validation", (sample for index, sample in enumerate(whole.read("train")) if index in held))
    shutil.rmtree(whole.folder)


def _ticking(samples: Iterator[Sample], on_bytes: OnBytes) -> Iterator[Sample]:
    for sample in samples:
        on_bytes(0)
        yield sample
