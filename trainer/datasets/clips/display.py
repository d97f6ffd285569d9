"""Turns a clip's frames into the pictures that a player shows: upright, with square pixels and in RGB."""

import struct
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from PIL import Image

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream

_TURNS = {  # by the signs of the display matrix
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}
_NO_MATRIX = 2  # FFmpeg's AVCOL_SPC_UNSPECIFIED


def shown_size(frame: "VideoFrame", stream: "VideoStream") -> tuple[int, int]:
    size = max(round(frame.width * (stream.sample_aspect_ratio or 1)), 1), frame.height
    return size[::-1] if _signs(frame)[0] == 0 else size


class Screen:
    """Shows the frames of one clip, scaled to cover `size` and cropped about the centre, as stills are."""

    def __init__(self, first: "VideoFrame", stream: "VideoStream", size: tuple[int, int]) -> None:
        self._size, self._turn = size, _TURNS.get(_signs(first))
        shown = shown_size(first, stream)
        zoom = max(size[0] / shown[0], size[1] / shown[1])
        self._margins = [max(1 - kept / (whole * zoom), 0) / 2 for kept, whole in zip(size, shown, strict=True)]

    def show(self, frame: "VideoFrame") -> Image.Image:
        image = self._in_rgb(frame)
        image = image if self._turn is None else image.transpose(self._turn)
        left, top = self._margins[0] * image.width, self._margins[1] * image.height
        return image.resize(self._size, Image.Resampling.LANCZOS, (left, top, image.width - left, image.height - top))

    def _in_rgb(self, frame: "VideoFrame") -> Image.Image:
        from av.video.reformatter import ColorPrimaries, Colorspace, ColorTrc, Interpolation

        options: dict[str, Any] = {}
        if frame.colorspace == _NO_MATRIX and not frame.format.is_rgb:  # players go by the size
            is_hd = frame.width >= 1280 or frame.height > 576
            options["src_colorspace"] = Colorspace.ITU709 if is_hd else Colorspace.ITU601
        is_wide = frame.color_primaries in (ColorPrimaries.BT2020, ColorPrimaries.SMPTE432)
        if is_wide or frame.color_trc in (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67):
            options |= {"dst_color_trc": ColorTrc.BT709, "dst_color_primaries": ColorPrimaries.BT709}
        exact = Interpolation.BICUBIC | Interpolation.FULL_CHR_H_INT | Interpolation.ACCURATE_RND
        has_alpha = any(component.is_alpha for component in frame.format.components)
        reformatter = _reformatter(frame.width, frame.height, frame.format.name, frame.color_trc, frame.color_primaries)
        converted = reformatter.reformat(
            frame, format="rgba" if has_alpha else "rgb24", interpolation=exact | Interpolation.BITEXACT, **options
        )
        image = Image.fromarray(converted.to_ndarray())
        if has_alpha:
            return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
        return image


@lru_cache(maxsize=8)
def _reformatter(*form: object) -> Any:
    """One for each form of frame, since setting one up for HDR takes seconds."""
    from av.video.reformatter import VideoReformatter

    return VideoReformatter()


def _signs(frame: "VideoFrame") -> tuple[int, int, int, int]:
    """Of the nearest quarter turn. `frame.rotation` would take a mirror for a turn."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1, 0, 0, 1
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    if abs(a) >= abs(b):
        return -1 if a < 0 else 1, 0, 0, -1 if d < 0 else 1
    return 0, -1 if b < 0 else 1, -1 if c < 0 else 1, 0
