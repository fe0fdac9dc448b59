"""YUV 4:2:0 in BT.601's limited range, as the video codecs hold it, and its way from and to RGB.

Odd sides are padded to even by repeating the last row or column. The array's shape says how much of a picture is real.
A frame's *planes* are uint8 `[H * 3 / 2, W]` of the even size: all of Y, then all of U, then all of V (I420).
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import av

COLOUR = {"pixel_format": "yuv420p", "matrix": "bt601", "range": "limited"}

# From this many pixels on, OpenCV hands a conversion to its thread pool, which burns CPU and may hang after a fork.
_SERIAL_PIXELS = 320 * 240 - 1
_CACHED_PIXELS = 512 * 512


def even(height: int, width: int) -> tuple[int, int]:
    return height + height % 2, width + width % 2


def planes_shape(height: int, width: int) -> tuple[int, int]:
    height, width = even(height, width)
    return height * 3 // 2, width


def from_rgb(frames: np.ndarray, size: tuple[int, int]) -> Iterator[av.VideoFrame]:
    """uint8 RGB `[n, H, W, 3]` as numbered pictures, padded to `size`."""
    import av
    from av.video.reformatter import Colorspace, Interpolation, VideoReformatter

    scaler = VideoReformatter()
    exact = Interpolation.AREA | Interpolation.ACCURATE_RND | Interpolation.BITEXACT | Interpolation.FULL_CHR_H_INP
    below, beside = size[0] - frames.shape[1], size[1] - frames.shape[2]
    for number, pixels in enumerate(frames):
        if below or beside:
            pixels = np.pad(pixels, ((0, below), (0, beside), (0, 0)), mode="edge")
        frame = scaler.reformat(
            av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24"),
            format=COLOUR["pixel_format"],
            dst_colorspace=Colorspace.ITU601,
            dst_color_range="MPEG",
            interpolation=exact,
            threads=1,
        )
        frame.pts = number
        yield frame


class PictureWriter:
    """Writes pictures to rows of `shape`: RGB if that is `(H, W, 3)`, and otherwise planes. `size` is the even one."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape, self._rgb = shape, len(shape) == 3
        height, width = self.size = even(*shape[:2]) if self._rgb else (shape[0] * 2 // 3, shape[1])
        self._sizes = [self.size, (height // 2, width // 2), (height // 2, width // 2)]
        if self._rgb:
            import cv2

            rows = (_CACHED_PIXELS if cv2.getNumThreads() == 1 else _SERIAL_PIXELS) // width & ~1
            self._strip = np.empty((min(rows, height), width, 3), np.uint8)
            self._chroma = np.empty((height // 2, width // 2, 2), np.uint8)

    def write(self, frame: av.VideoFrame, row: np.ndarray) -> None:
        """`row` is flat and contiguous. The picture must be at least of `size`."""
        y, u, v = (
            np.ndarray(size, np.uint8, plane, strides=(plane.line_size, 1))  # type: ignore[arg-type]
            for plane, size in zip(frame.planes, self._sizes, strict=True)
        )
        if self._rgb:
            self._convert(y, u, v, row.reshape(self._shape))
        else:
            row[: y.size].reshape(y.shape)[...] = y
            np.stack((u, v), out=row[y.size :].reshape(2, *u.shape))

    def _convert(self, y: np.ndarray, u: np.ndarray, v: np.ndarray, out: np.ndarray) -> None:
        """OpenCV rather than swscale, since its integer arithmetic is the same on every processor.

        It takes three times as long to write memory that is not in the processor's cache, where a plain copy is quick.
        """
        import cv2

        chroma, rows = cv2.merge((u, v), dst=self._chroma), len(self._strip)
        for top in range(0, len(y), rows):
            luma, target = y[top : top + rows], out[top : top + rows]
            strip = self._strip[: len(luma)]
            cv2.cvtColorTwoPlane(luma, chroma[top // 2 : (top + rows) // 2], cv2.COLOR_YUV2RGB_NV12, dst=strip)
            target[...] = strip[: len(target), : out.shape[1]]
