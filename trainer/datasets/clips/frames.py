"""The frames of a frozen sample. A clip has `clip`, with its `frames`, `fps` and `size`; a still is one frame."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from PIL import Image

from trainer.datasets.clips.decoding import shown_frames
from trainer.datasets.clips.display import Screen
from trainer.datasets.frozen import Dataset
from trainer.datasets.images import decoding
from trainer.datasets.images.buckets import Buckets, Size
from trainer.recipe.schema import Data, Samples

if TYPE_CHECKING:
    from numpy import uint8
    from numpy.typing import NDArray


class Extent(NamedTuple):
    """The bucket of a sample, in time and in space."""

    frames: int
    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}" + (f"x{self.frames}" if self.frames > 1 else "")


def extent_of(content: Mapping[str, Any], dataset: Dataset, data: Data) -> Extent:
    size = Buckets.of(data, content.get("resolution")).nearest(_own_size(content, dataset))
    return Extent(_length(content), *size)


def load_frames(content: Mapping[str, Any], dataset: Dataset, data: Data) -> "NDArray[uint8]":
    """Frames, height, width and RGB, in the sample's bucket. Raises `BadClip`."""
    import numpy

    count, width, height = extent_of(content, dataset, data)
    path, frames = dataset.media(content["image"]), numpy.empty((count, height, width, 3), numpy.uint8)
    if "clip" not in content:
        frames[0] = numpy.asarray(decoding.fit(decoding.load_upright(path), (width, height)))
        return frames
    screen = None
    for number, (frame, stream) in enumerate(shown_frames(path, content["clip"]["fps"], count)):
        screen = screen or Screen(frame, stream, (width, height))
        frames[number] = numpy.asarray(screen.show(frame))
    return frames


def middle_frame(content: Mapping[str, Any], dataset: Dataset) -> Image.Image:
    """Of the part that is trained, at its own size. Raises `BadClip`."""
    path = dataset.media(content["image"])
    if "clip" not in content:
        return decoding.load_upright(path)
    screen, middle = None, _length(content) // 2
    for number, (frame, stream) in enumerate(shown_frames(path, content["clip"]["fps"], middle + 1)):
        screen = screen or Screen(frame, stream, _own_size(content, dataset))
        if number == middle:
            picture = screen.show(frame)
    return picture


def sample_length(samples: Samples, dataset: Dataset) -> int:
    """The frames of what the model draws."""
    return samples.frames or max(_length(content) for _, content in dataset.read("train"))


def _length(content: Mapping[str, Any]) -> int:
    return content["clip"]["frames"] if "clip" in content else 1


def _own_size(content: Mapping[str, Any], dataset: Dataset) -> Size:
    if "clip" not in content:
        return decoding.upright_size(dataset.media(content["image"]))
    width, height = content["clip"]["size"]
    return width, height
