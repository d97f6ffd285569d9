"""Reads a recipe's data, checks all of it, and leaves it in frozen form."""

import shutil
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from trainer.contracts.editions import EDITION, FIRST_EDITION
from trainer.datasets.findings import Findings, Sample
from trainer.datasets.first_edition import first_edition_kind
from trainer.datasets.frozen import SPLITS, Dataset
from trainer.datasets.images.controls import keep_sample_controls, listed
from trainer.datasets.images.pairing import ControlSource, pair, part_mixed
from trainer.datasets.kind import DataKind, Source, Timing
from trainer.datasets.order import derive_seed, permutation
from trainer.datasets.registry import detect_kind, one_kind
from trainer.errors import JobError
from trainer.files import OnBytes, ignore
from trainer.recipe.schema import Data, Subset
from trainer.redact import unsigned
from trainer.sources.fetch import fetch_source
from trainer.sources.guard import Guard
from trainer.sources.hub_datasets import fetch_dataset, is_hub_dataset
from trainer.sources.walk import list_files

MAX_SAMPLES = 20_000_000  # with repeats


@dataclass(frozen=True)
class Staged:
    """A dataset that was read and checked, and what was found on the way."""

    dataset: Dataset
    kind: DataKind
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
    edition: int = EDITION,
    commits: Mapping[str, str] | None = None,
    objective: str = "auto",
    video: Callable[[], Timing | None] = lambda: None,
    shown: str | Sequence[str] | None = None,
) -> Staged:
    """`on_bytes` hears 0 for work that downloads nothing. Media are not decoded again if `is_checked(digest)`.

    Datasets on the Hub are read at `commits`, which an earlier reading left in its findings. `shown` is
    `samples.control`, which is frozen with the data.
    """
    shutil.rmtree(folder, ignore_errors=True)
    reader = _Reader(data, folder, on_bytes, skip, guard, edition, objective, video)
    dataset, findings = reader.dataset, reader.findings
    findings.commits.update(commits or {})
    held_out = _validation_subsets(data)
    for split, subsets in zip(SPLITS, (data.all_subsets, held_out), strict=True):
        samples = chain.from_iterable(reader.read(subset, split) for subset in subsets)
        dataset.write(split, _ticking(samples, on_bytes))
    for source in reader.controls.values():
        source.report_unused(findings)
    findings.refusals += keep_sample_controls(listed(shown), reader.fetch, dataset)
    shutil.rmtree(folder / "sources", ignore_errors=True)
    kind = one_kind(reader.kinds)
    if data.skip_bad:  # first, so that the rest trains as it would have without the bad files
        _leave_out_bad(dataset, kind, findings, on_bytes, needs_validation=bool(held_out))
    kind.sort(dataset)
    if isinstance(data.validation, float) and not (findings.problems or findings.refusals):
        _hold_out(dataset, data.validation, findings)
    kind.arrange(dataset, data, findings)

    digest = dataset.digest()
    if not data.skip_bad and (findings.problems or not is_checked(digest)):
        findings.problems += _bad_media(dataset, kind, findings, on_bytes).values()
    count = sum(sample.content.get("repeats", 1) for sample in dataset.read("train"))
    if count > MAX_SAMPLES:
        findings.problems.append(f"{count} samples, with repeats, are more than the limit of {MAX_SAMPLES}")
    if not count and not (findings.problems or findings.refusals):
        findings.problems.append("Nothing is left to train on")
    findings.raise_problems()
    return Staged(dataset, kind, digest, count, sum(1 for _ in dataset.read("validation")), findings)


def _validation_subsets(data: Data) -> list[Subset]:
    if isinstance(data.validation, str):
        return [Subset(source=data.validation, caption=data.caption, control=data.validation_control or data.control)]
    if data.validation_control:
        raise JobError("recipe_invalid", "data.validation_control is for a data.validation that is a source")
    return []


class _Reader:
    """Fetches sources, and has each read by its kind."""

    def __init__(
        self,
        data: Data,
        folder: Path,
        on_bytes: OnBytes,
        skip: Collection[Path],
        guard: Guard | None,
        edition: int,
        objective: str,
        video: Callable[[], Timing | None],
    ) -> None:
        self._data, self._folder, self._on_bytes, self._skip, self._guard = data, folder, on_bytes, skip, guard
        self.dataset = Dataset(folder / "frozen", downloads=folder / "sources")
        self.findings, self.kinds = Findings(), set[DataKind]()
        self._fetched, self._edition, self._objective, self._video = 0, edition, objective, video
        self.controls: dict[str, ControlSource] = {}  # by location
        subsets = [*data.all_subsets, *_validation_subsets(data)]
        self._control_folders = [Path(location) for subset in subsets for location in listed(subset.control)]
        self._target_folders = [Path(place) for subset in subsets for place in (subset.source, subset.masks) if place]

    def read(self, subset: Subset, split: str) -> Iterator[Sample]:
        mask_root = self.fetch(subset.masks, split) if subset.masks and subset.masks != "alpha" else None
        root = self.fetch(subset.source, split)
        # Masks, regularisation and validation images are often kept inside the folder of the training images.
        others = [mask_root, *(Path(other.source) for other in self._data.all_subsets if other is not subset)]
        if isinstance(self._data.validation, str) and self._edition > FIRST_EDITION:
            others.append(Path(self._data.validation))
        base, files = self._list(root, [*filter(None, others), *self._control_folders])
        name = unsigned(subset.source)
        if subset.source in listed(subset.control):
            files, own = part_mixed(name, files)
            self.controls[subset.source] = ControlSource(name, own)
        controls = [self._control_source(location, split) for location in listed(subset.control)]
        columns = subset.columns or self._data.columns
        is_confined = self._guard is not None or root.is_relative_to(self._folder)
        source = Source(
            name, subset, base, files, mask_root, self.fetch, columns, is_confined, self._objective, self._video
        )
        kind = first_edition_kind(source) if self._edition == FIRST_EDITION else detect_kind(source)
        self.kinds.add(kind)
        samples, is_empty = kind.read(source, self._data, self.dataset, self.findings), True
        for sample in pair(samples, files, controls, split, self.dataset, self.findings) if controls else samples:
            is_empty = False
            yield Sample(sample.name, sample.content | ({"repeats": subset.repeats} if subset.repeats else {}))
        if is_empty and not (self.findings.problems or self.findings.refusals):
            self.findings.problems.append(f"{source.name}: holds no samples")

    def fetch(self, location: str, split: str = "train") -> Path:
        self._fetched += 1
        folder, findings = self._folder / "sources" / str(self._fetched), self.findings
        if is_hub_dataset(location):
            return fetch_dataset(location, split, folder, findings.commits, findings.warn, self._on_bytes, self._guard)
        return fetch_source(location, folder, self._on_bytes, self._guard, findings.warn, self._edition)

    def _control_source(self, location: str, split: str) -> ControlSource:
        if location not in self.controls:
            _, files = self._list(self.fetch(location, split), [*self._target_folders, *self._control_folders])
            self.controls[location] = ControlSource(unsigned(location), files)
        return self.controls[location]

    def _list(self, root: Path, others: Collection[Path]) -> tuple[Path, dict[str, Path]]:
        """The source's folder, and its files by their paths in that, without the `others` that lie within it."""
        base = root if root.is_dir() else root.parent
        return base, {str(path.relative_to(base)): path for path in list_files(root, [*self._skip, *others])}


def _bad_media(dataset: Dataset, kind: DataKind, findings: Findings, on_bytes: OnBytes) -> dict[str, str]:
    """What is wrong with each file that cannot be used, by its hash."""
    problems = {}
    for sha256, names in dataset.media_names().items():
        if sha256 not in findings.decoded and (problem := kind.media_problem(dataset.media(sha256), ", ".join(names))):
            problems[sha256] = problem
        on_bytes(0)
    return problems


def _leave_out_bad(
    dataset: Dataset, kind: DataKind, findings: Findings, on_bytes: OnBytes, needs_validation: bool
) -> None:
    bad = _bad_media(dataset, kind, findings, on_bytes)
    findings.problems += bad.values()
    dataset.drop_media(bad)
    if all(sample.content.get("prior") for sample in dataset.read("train")):
        findings.refusals.append("Nothing is left to train on")
    elif needs_validation and not any(dataset.read("validation")):
        findings.refusals.append("Nothing is left of data.validation")
    else:
        findings.skip_problems()


def _hold_out(dataset: Dataset, fraction: float, findings: Findings) -> None:
    whole = Dataset(dataset.folder.with_name("whole"))
    whole.write("train", dataset.read("train"))
    own = [index for index, sample in enumerate(whole.read("train")) if not sample.content.get("prior")]
    held = {own[at] for at in permutation(len(own), derive_seed("validation"))[: max(1, round(len(own) * fraction))]}
    if len(held) == len(own):
        findings.problems.append(f"data.validation of {fraction} leaves none of the {len(own)} samples to train on")
    dataset.write("train", (sample for index, sample in enumerate(whole.read("train")) if index not in held))
    dataset.write("validation", (sample for index, sample in enumerate(whole.read("train")) if index in held))
    shutil.rmtree(whole.folder)


def _ticking(samples: Iterator[Sample], on_bytes: OnBytes) -> Iterator[Sample]:
    for sample in samples:
        on_bytes(0)
        yield sample
