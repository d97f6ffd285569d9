"""Writes small video files, as cameras and editors do."""

from fractions import Fraction

import numpy

_OPTIONS = {"libx264": {"crf": "10"}, "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8", "crf": "10"}}


def moving_pictures(frames=9, size=(32, 32), seed=0):
    """Coloured blocks that slide to the right."""
    blocks = numpy.random.default_rng(seed).integers(0, 256, (size[1] // 8 + 1, size[0] // 8 + 1, 3), numpy.uint8)
    picture = blocks.repeat(8, 0).repeat(8, 1)[: size[1], : size[0]]
    return [numpy.roll(picture, number, 1) for number in range(frames)]


def write_clip(path, frames=9, size=(32, 32), fps=16, seed=0):
    return encode_clip(path, moving_pictures(frames, size, seed), fps)


def encode_clip(path, pictures, fps=16, codec="libx264", times=None, prepare=None, pix_fmt="yuv420p", **conversion):
    """`times` are in milliseconds, `prepare` may tag the stream, and `conversion` goes to `VideoFrame.reformat`."""
    import av

    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, Fraction(fps), _OPTIONS.get(codec, {}).copy())
        stream.height, stream.width = pictures[0].shape[:2]
        stream.pix_fmt = pix_fmt
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        if prepare:
            prepare(stream)
        for number, picture in enumerate(pictures):
            frame = av.VideoFrame.from_ndarray(picture.copy(), "rgb24").reformat(format=pix_fmt, **conversion)
            if times:
                frame.pts, frame.time_base = times[number], Fraction(1, 1000)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path
