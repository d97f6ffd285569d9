"""The control images that a frozen sample holds, and the size at which each is trained."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trainer.datasets.frozen import Dataset
from trainer.datasets.images.buckets import Buckets, Size
from trainer.recipe.schema import Samples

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


def sample_controls(settings: Samples, dataset: Dataset | None) -> list[Path]:
    """The files of `samples.control`, which are local by now, or else those of the first sample that has any."""
    if settings.control:
        return [Path(path) for path in listed(settings.control)]
    if dataset is None:
        return []
    first = next(filter(None, (controls_in(sample.content) for sample in dataset.read("train"))), [])
    return [dataset.media(sha256) for sha256 in first]


def listed(setting: str | Sequence[str] | None) -> list[str]:
    """A setting that is one location or several."""
    return [setting] if isinstance(setting, str) else list(setting or ())
