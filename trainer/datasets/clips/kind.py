"""The data kind of video models."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from trainer.datasets.clips.decoding import BadClip, Clip, is_clip, probe, require_pyav, shown_frames
from trainer.datasets.clips.frames import extent_of
from trainer.datasets.findings import Findings, Sample
from trainer.datasets.frozen import Dataset
from trainer.datasets.images import decoding
from trainer.datasets.images.cells import has_column
from trainer.datasets.images.kind import Images
from trainer.datasets.images.samples import freeze_images
from trainer.datasets.kind import DataKind, Source, Timing
from trainer.datasets.text import tables
from trainer.recipe.schema import Data

NO_VIDEO_MODEL = (
    "Clips train only a video model, such as Wan, and model.name is not known to be one. "
    "For a video model in an archive, set data.fps and data.frames."
)
_COLUMNS = ("video", "video_path")
_TABLES_TRIED, _ROWS_TRIED = 20, 10_000  # the rows of stills may come first


@dataclass(frozen=True)
class Clips(Images):
    """Clips and stills, which are captioned, repeated and masked alike."""

    name = "video clips"
    description = "clips"

    timing: Timing | None = None  # of the one that reads a source

    def includes(self, other: DataKind) -> bool:
        return isinstance(other, Images)

    def recognises(self, source: Source) -> bool:
        """For any other model, a video among its images or rows is a file like any that is unused."""
        return any(map(is_clip, source.files.values())) and source.video() is not None

    def reader_of(self, source: Source) -> DataKind:
        return Clips(source.video())

    def read(self, source: Source, data: Data, dataset: Dataset, findings: Findings) -> Iterator[Sample]:
        assert self.timing
        require_pyav(f"{source.name} holds video clips, and reading them")
        if source.subset.masks == "alpha":
            findings.refusals.append(
                f"{source.name} holds clips, whose masks cannot be `alpha`. Give an image for each."
            )
        noted = defaultdict[str, list[str]](list)
        samples = freeze_images(_with_video_column(source), data, dataset, findings, _is_trained, self.media_problem)
        for name, content in samples:
            if not is_clip(Path(name)):
                yield Sample(name, content)
                continue
            try:
                clip = probe(dataset.media(content["image"]), self.timing)
            except BadClip as error:
                findings.problems.append(f"{name}: {error}")
                continue
            for heading in _doubts(clip, self.timing):
                noted[heading].append(name)
            yield Sample(name, content | {"clip": {"frames": clip.frames, "fps": self.timing.fps, "size": clip.size}})
        for heading, names in noted.items():
            findings.warn_about(heading, names)

    def media_problem(self, path: Path, name: str) -> str | None:
        """A clip is decoded as far as it trains. The mask of one bears its name, and is an image."""
        if not (problem := super().media_problem(path, name)) or not is_clip(Path(name)):
            return problem
        assert self.timing
        try:
            for _ in shown_frames(path, self.timing.fps, probe(path, self.timing).frames):
                pass
        except BadClip as error:
            return f"{name}: {error}"
        return None

    def count_buckets(self, dataset: Dataset, data: Data) -> Counter[str]:
        counts = Counter[str]()
        for _, content in dataset.read("train"):
            counts[str(extent_of(content, dataset, data))] += content["repeats"]
        return counts

    def bucket(self, sample: Sample, dataset: Dataset, data: Data) -> list[int]:
        frames, width, height = extent_of(sample.content, dataset, data)
        return [width, height, frames] if frames > 1 else [width, height]


def _is_trained(path: Path) -> bool:
    return is_clip(path) or decoding.is_image(path)


def _with_video_column(source: Source) -> Source:
    """Tables of clips call the column of files otherwise than those of images do."""
    if "image" in source.columns:
        return source
    paths = [path for path in source.files.values() if path.suffix.lower() in tables.SUFFIXES]
    for path in paths[:_TABLES_TRIED]:
        records = tables.read_records(path, "", lambda header: bool(_video_column(header)), Findings())
        for _, record in islice(records, _ROWS_TRIED):
            if isinstance(record, dict) and (column := _video_column(record)):
                return replace(source, columns=source.columns | {"image": column})
    return source


def _video_column(columns: Collection[str]) -> str | None:
    return next((column for column in _COLUMNS if has_column(column, columns)), None)


def _doubts(clip: Clip, timing: Timing) -> Iterator[str]:
    if clip.seconds > 2 * timing.lengths[-1] / timing.fps:
        yield f"Long clips train on their first {timing.lengths[-1] / timing.fps:.1f} s; cut them into scenes"
    if clip.rate < 0.9 * timing.fps:
        yield f"Clips with fewer than {timing.fps:g} frames a second (data.fps) repeat some"
    if clip.is_interlaced:
        yield "Interlaced clips train with both fields in each frame; deinterlace them"
