"""Opens a clip, and finds the frames that a player shows at even intervals. PyAV is imported only for that."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from trainer.datasets.clips.display import shown_size
from trainer.datasets.kind import Timing
from trainer.errors import JobError

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream
    from av.container import InputContainer

SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".wmv", ".flv"),
    *(".mpg", ".mpeg", ".mts", ".m2ts"),
)
MAX_BYTES = 4_000_000_000
MAX_SECONDS = 600
MAX_SIDE = 8192
MAX_RATE = 1000  # frames a second

# Named, so that a playlist under the name of a clip can never have FFmpeg open other files or addresses.
_CONTAINERS = "mov,matroska,avi,asf,flv,mpeg,mpegts"
_ROUNDING = 0.0011  # seconds: Matroska keeps times in whole milliseconds
_THREADS = 4  # each holds frames of its own


class BadClip(Exception):
    """Its text completes a sentence that starts with the clip's name."""


class Clip(NamedTuple):
    """What can be told of a clip from its first frame and the times of the others."""

    size: tuple[int, int]  # as it is shown
    frames: int  # that it trains with
    seconds: float  # of the whole clip
    rate: float  # its own, over the part that trains
    is_interlaced: bool


def is_clip(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def require_pyav(purpose: str) -> None:
    if not find_spec("av"):
        raise JobError("setup_invalid", f"{purpose} needs PyAV: install train-lora's `video` extra")


def probe(path: Path, timing: Timing) -> Clip:
    """Raises `BadClip` for one that is unreadable, past the limits or too short."""
    with _opened(path) as (file, stream):
        if (first := next(file.decode(stream), None)) is None:
            raise BadClip("has no frame that can be decoded")
        size, is_interlaced = shown_size(first, stream), first.interlaced_frame
        start, stated = first.pts if _keeps_times(file) else None, _stated_seconds(stream)
    with _opened(path) as (file, stream):
        seconds, count = _span(file, stream, start, timing.lengths[-1] / timing.fps)
    filled = math.ceil((seconds - _ROUNDING) * timing.fps)
    if filled < timing.lengths[-1] and seconds < 0.9 * stated:
        raise BadClip(f"is cut off after {seconds:.2f} of its {stated:.2f} s. Copy it again.")
    if filled < timing.lengths[0]:
        gives = f"its {seconds:.2f} s give {filled} at {timing.fps:g} a second"
        raise BadClip(f"is too short: data.frames needs {timing.lengths[0]} frames, and {gives}")
    frames = max(length for length in timing.lengths if length <= filled)
    return Clip(size, frames, max(seconds, stated), count / seconds, is_interlaced)


def shown_frames(path: Path, fps: float, count: int) -> Iterator[tuple["VideoFrame", "VideoStream"]]:
    """The frame that is on the screen at each of `count` moments. Only as much of the clip is decoded."""
    with _opened(path) as (file, stream):
        given, shown, end = 0, None, 0.0
        for frame, begins, ends in _timed(file, stream):
            while shown is not None and given / fps + _ROUNDING < begins:
                yield shown, stream
                if (given := given + 1) == count:
                    return
            if frame.is_corrupt:
                raise BadClip(f"is damaged at {begins:.2f} s")
            shown, end = frame, ends
        if shown is None or end < (count - 2) / fps:  # containers differ on how long the last frame lasts
            raise BadClip(f"cannot be decoded past {end:.2f} s")
        for _ in range(count - given):
            yield shown, stream


@contextmanager
def _opened(path: Path) -> Iterator[tuple["InputContainer", "VideoStream"]]:
    import av

    if (size := path.stat().st_size) > MAX_BYTES:
        raise BadClip(f"is {size / 1e9:.1f} GB, and the limit is {MAX_BYTES / 1e9:.0f} GB. Cut it into scenes.")
    limits = {"max_pixels": str(MAX_SIDE**2)}
    try:
        file = av.open(
            f"file:{path}",
            options=limits,
            container_options={"format_whitelist": _CONTAINERS, "protocol_whitelist": "file"},
            metadata_errors="replace",
        )
    except av.FFmpegError as error:
        raise BadClip(_why_unopened(path, error)) from None
    with file:
        stream = file.streams.best("video")
        if not isinstance(stream, av.VideoStream) or av.stream.Disposition.attached_pic in stream.disposition:
            raise BadClip("holds no video")
        if stream.codec_context is None:
            raise BadClip("is in a codec that PyAV cannot decode. Convert it to H.264.")
        if max(stream.width, stream.height) > MAX_SIDE:
            raise BadClip(f"is {stream.width}x{stream.height}, and the limit is {MAX_SIDE} pixels a side")
        if (seconds := _stated_seconds(stream) or (file.duration or 0) / av.time_base) > MAX_SECONDS:
            raise BadClip(f"lasts {seconds:.0f} s, and the limit is {MAX_SECONDS} s. Cut it into scenes.")
        stream.codec_context.options = limits | {"flags": "+bitexact"}  # the same pixels on every processor
        stream.thread_type, stream.thread_count = av.codec.context.ThreadType.AUTO, _THREADS
        try:
            yield file, stream
        except av.FFmpegError as error:
            raise BadClip(f"cannot be decoded ({error.strerror})") from None


def _why_unopened(path: Path, error: Exception) -> str:
    if isinstance(error, PermissionError):
        return f"cannot be read ({error.strerror})"
    with path.open("rb") as file:
        start = file.read(100)
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the clip. Run `git lfs pull`."
    return "is not a video, or only a part of one" if start else "is empty"


def _stated_seconds(stream: "VideoStream") -> float:
    """Of the picture alone, since the sound may go on. 0 if the container does not say."""
    return float((stream.duration or 0) * (stream.time_base or 0))


def _keeps_times(file: "InputContainer") -> bool:
    """AVI and ASF have only the order of decoding, and FFmpeg's guesses at the order of showing are often wrong."""
    return file.format.name not in ("avi", "asf")


def _span(file: "InputContainer", stream: "VideoStream", start: int | None, enough: float) -> tuple[float, int]:
    """The seconds and the frames from `start`, until there are `enough`. Nothing is decoded."""
    seconds, count, tick = 0.0, 0, float(stream.time_base or 0)
    for packet in file.demux(stream):
        stamp = packet.pts if _keeps_times(file) else packet.dts
        if stamp is None or packet.is_discard:
            continue
        start, count = stamp if start is None else start, count + 1
        seconds = max(seconds, (stamp - start) * tick + _lasts(packet.duration, stream))
        if count > MAX_RATE * (seconds + 1):
            raise BadClip(f"has more than the limit of {MAX_RATE} frames a second")
        if seconds > enough:
            break
    return seconds, count


def _timed(file: "InputContainer", stream: "VideoStream") -> Iterator[tuple["VideoFrame", float, float]]:
    """Each frame, with the seconds at which it begins and ends."""
    start, end, tick = None, 0.0, float(stream.time_base or 0)
    for frame in file.decode(stream):
        stamp = frame.pts if _keeps_times(file) else frame.dts
        start = stamp if start is None else start
        begins = end if stamp is None or start is None else (stamp - start) * tick
        end = begins + _lasts(frame.duration, stream)
        yield frame, begins, end


def _lasts(ticks: int | None, stream: "VideoStream") -> float:
    if ticks and stream.time_base:
        return float(ticks * stream.time_base)
    return float(1 / (stream.guessed_rate or MAX_RATE))
