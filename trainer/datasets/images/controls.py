"""The control images that a frozen sample holds, and the size at which each is trained."""

import math
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from trainer.datasets.frozen import Dataset
from trainer.datasets.images import decoding
from trainer.datasets.images.buckets import Buckets, Size
from trainer.recipe.schema import Data, Samples
from trainer.redact import unsigned
from trainer.sources.walk import list_files

MOST_CONTROLS = 8
_ROLES = [f"control {number}" for number in range(1, MOST_CONTROLS + 1)]
_SAME_SHAPE = 0.05  # the most by which two aspects differ


def as_media(hashes: Sequence[str]) -> dict[str, str]:
    """What a sample holds under `media`."""
    return dict(zip(_ROLES[: len(hashes)], hashes, strict=True))


def controls_in(content: Mapping[str, Any]) -> list[str]:
    """The hash of each, in order."""
    media = content.get("media", {})
    return [media[role] for role in _ROLES if role in media]


def has_same_shape(one: Size, other: Size) -> bool:
    return abs(one[0] * other[1] / (one[1] * other[0]) - 1) <= _SAME_SHAPE


def control_size(control: Size, target: Size, bucket: Size, buckets: Buckets) -> Size:
    """One of the target's shape is scaled and cropped with it. Any other is a reference, and keeps its own shape."""
    return bucket if has_same_shape(control, target) else buckets.nearest(control)


def pixels_with_controls(content: Mapping[str, Any], dataset: Dataset, data: Data) -> tuple[int, int]:
    """Those of a sample as it is trained, and of all of its controls."""
    buckets = Buckets.of(data, content.get("resolution"))
    files = map(dataset.media, [content["image"], *controls_in(content)])
    target, *controls = map(decoding.upright_size, files)
    bucket = buckets.nearest(target)
    return math.prod(bucket), sum(math.prod(control_size(control, target, bucket, buckets)) for control in controls)


def sample_controls(settings: Samples, dataset: Dataset | None) -> list[Path]:
    """The frozen copies of `samples.control`, or else the controls of the first sample that has any."""
    if dataset is None:
        return []
    if dataset.sample_controls:
        return dataset.sample_controls
    first = next(filter(None, (controls_in(sample.content) for sample in dataset.read("train"))), [])
    return [dataset.media(sha256) for sha256 in first]


def keep_sample_controls(locations: Sequence[str], fetch: Callable[[str], Path], dataset: Dataset) -> list[str]:
    """Copies the images of `samples.control` into the dataset, and returns what is wrong with them."""
    problems = []
    for number, location in enumerate(locations, 1):
        name, files = f"samples.control ({unsigned(location)})", list_files(fetch(location))
        if len(files) != 1 or not files[0].is_file():
            problems.append(f"{name}: must be one image, and holds {len(files)} files")
        elif problem := decoding.decode_problem(files[0], name):
            problems.append(problem)
        else:
            dataset.sample_folder.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(files[0], dataset.sample_folder / str(number))
    return problems


def listed(setting: str | Sequence[str] | None) -> list[str]:
    """A setting that is one location or several."""
    return [setting] if isinstance(setting, str) else list(setting or ())
