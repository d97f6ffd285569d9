"""What a model draws, and the file that it becomes."""

from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from PIL.Image import Image

if TYPE_CHECKING:
    from numpy import uint8
    from numpy.typing import NDArray

_QUALITY = "18"  # x264's constant rate factor, at which the loss is hard to see


class Video(NamedTuple):
    """A sample of more than one frame."""

    frames: "NDArray[uint8]"  # frames, height, width, RGB
    fps: float


def save_sample(made: Image | Video, stem: Path) -> Path:
    """Writes a PNG or an MP4, and returns its path."""
    if isinstance(made, Video):
        _write_mp4(made, path := stem.with_name(f"{stem.name}.mp4"))
    else:
        made.save(path := stem.with_name(f"{stem.name}.png"))
    return path


def _write_mp4(video: Video, path: Path) -> None:
    """In the form that every browser plays: H.264 in 4:2:0, with its colours named and its index first."""
    import av
    from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc

    with av.open(str(path), "w", "mp4", container_options={"movflags": "faststart"}) as file:
        stream = file.add_stream("libx264", Fraction(video.fps).limit_denominator(1001), {"crf": _QUALITY})
        assert isinstance(stream, av.VideoStream)
        stream.height, stream.width = video.frames.shape[1:3]
        stream.pix_fmt, stream.color_range, stream.colorspace = "yuv420p", ColorRange.MPEG, Colorspace.ITU709
        stream.color_primaries, stream.color_trc = ColorPrimaries.BT709, ColorTrc.IEC61966_2_1
        for pixels in video.frames:
            frame = av.VideoFrame.from_ndarray(pixels.copy(), "rgb24")  # a copy is contiguous
            frame = frame.reformat(format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
