"""The default frame codec: a chunk of RGB frames is one closed group of pictures, as self-contained H.264 Annex B.

Odd sides are padded to even by repeating the last row or column. The array's shape says how much of a picture is real.
Every call makes its own single-threaded codec context, so all of this is safe across threads and forks.
"""

from __future__ import annotations

from fractions import Fraction
from typing import TYPE_CHECKING, Any

import numpy as np

from latentstore.errors import CorruptDataError, UsageError

if TYPE_CHECKING:
    import av

COLOUR = {"pixel_format": "yuv420p", "matrix": "bt601", "range": "limited"}
DEFAULT_CRF = 12
MAX_SIDE = 16384  # x264's own limit.

# No B-frames: frames then decode in the order shown, so a read can stop at its last frame. They were no faster either.
_X264 = "bframes=0:scenecut=0:keyint=infinite:cpu-independent=1:colormatrix=smpte170m:fullrange=off"
_START_CODE = b"\0\0\1"
_SEI = 6
# FFmpeg's parser may read this far past the end of its input.
_INPUT_PADDING = bytes(64)
# From this many pixels on, OpenCV hands a conversion to its thread pool, which burns CPU and may hang after a fork.
_SERIAL_PIXELS = 320 * 240 - 1


def check_crf(crf: object) -> int:
    """`crf` as an int, or a `UsageError`."""
    if isinstance(crf, bool) or not isinstance(crf, int | np.integer) or not 0 <= crf <= 51:
        raise UsageError(f"crf = {crf!r} is not an H.264 quality; use a whole number from 0 (best) to 51")
    return int(crf)


def encode(frames: np.ndarray, crf: int) -> bytes:
    """Encode uint8 RGB `[n, H, W, 3]`. The same frames give the same bytes."""
    import av
    from av.video.reformatter import Interpolation, VideoReformatter

    if frames.dtype != np.uint8 or frames.ndim != 4 or frames.shape[3] != 3 or not frames.size:
        raise UsageError(f"H.264 takes uint8 [frames, height, width, 3], not {frames.dtype} {list(frames.shape)}")
    _, height, width, _ = frames.shape
    if max(height, width) > MAX_SIDE:
        raise UsageError(f"{width}x{height} is past H.264's {MAX_SIDE} pixels a side; use the lossless codec")
    context = av.CodecContext.create("libx264", "w")
    context.width, context.height, context.pix_fmt = width + width % 2, height + height % 2, COLOUR["pixel_format"]
    # x264's CRF depends on the frame rate; a fixed one gives every clip the same quality per frame.
    context.time_base, context.framerate = Fraction(1, 25), Fraction(25)
    context.thread_count = 1
    context.options = {"crf": str(check_crf(crf)), "preset": "veryfast", "tune": "fastdecode", "x264-params": _X264}
    scaler = VideoReformatter()
    exact = Interpolation.AREA | Interpolation.ACCURATE_RND | Interpolation.BITEXACT | Interpolation.FULL_CHR_H_INP
    packets = []
    for number, pixels in enumerate(frames):
        if height % 2 or width % 2:
            pixels = np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 0)), mode="edge")
        frame = scaler.reformat(
            av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24"),
            format=COLOUR["pixel_format"],
            dst_colorspace=av.video.reformatter.Colorspace.ITU601,
            dst_color_range="MPEG",
            interpolation=exact,
            threads=1,
        )
        frame.pts = number
        packets += context.encode(frame)
    units = b"".join(map(bytes, packets + context.encode(None))).split(_START_CODE)
    # x264 opens with 700 bytes that name its version and options.
    return _START_CODE.join([units[0], *(unit for unit in units[1:] if unit[0] & 0x1F != _SEI)])


def count_frames(data: Any) -> int:
    """How many frames the chunk in the buffer `data` holds, without decoding them."""
    return len(_open(data)[1])


def decode_into(data: Any, out: np.ndarray, wanted: range) -> None:
    """Write frame `wanted[i]` of the chunk in the buffer `data` to `out[i]`; `out` is uint8 RGB `[m, H, W, 3]`.

    Each `out[i]` must be contiguous. Decoding stops at the last wanted frame, and only wanted frames become RGB.
    """
    import av

    if len(out) != len(wanted) or out.dtype != np.uint8 or (len(out) and not out[0].flags.c_contiguous):
        raise UsageError(f"out must be {len(wanted)} contiguous uint8 frames, not {out.dtype} {list(out.shape)}")
    if not wanted:
        return
    last = max(wanted[0], wanted[-1])
    if min(wanted[0], wanted[-1]) < 0:
        raise UsageError(f"wanted = {wanted} has negative frames; count from the chunk's first")
    height, width = out.shape[1:3]
    coded = (height + height % 2, width + width % 2)
    chroma = np.empty((coded[0] // 2, coded[1] // 2, 2), np.uint8)
    even = None if coded == (height, width) else np.empty((*coded, 3), np.uint8)
    number = 0
    try:
        context, packets = _open(data)
        for packet in (*packets, None):
            for frame in context.decode(packet):
                if (frame.height, frame.width) != coded or frame.format.name != COLOUR["pixel_format"]:
                    found = f"{frame.width}x{frame.height} {frame.format.name}"
                    raise CorruptDataError(f"an H.264 chunk holds {found} pictures, not {width}x{height} yuv420p")
                if frame.is_corrupt:
                    raise CorruptDataError(f"frame {number} of an H.264 chunk is damaged")
                if number in wanted:
                    target = out[wanted.index(number)]
                    _to_rgb(frame, chroma, target if even is None else even)
                    if even is not None:
                        target[...] = even[:height, :width]
                if number == last:
                    return
                number += 1
    except av.FFmpegError as error:
        raise CorruptDataError(f"frame {number} of an H.264 chunk does not decode: {error.strerror}") from None
    raise CorruptDataError(f"an H.264 chunk ends after {number} frames, but should have at least {last + 1}")


def _open(data: Any) -> tuple[av.VideoCodecContext, list[av.Packet]]:
    import av

    context = av.CodecContext.create("h264", "r")
    context.thread_count = 1
    context.options = {"err_detect": "explode"}
    padded: Any = memoryview(b"".join((data, _INPUT_PADDING)))
    return context, context.parse(padded[: -len(_INPUT_PADDING)]) + context.parse(None)


def _to_rgb(frame: av.VideoFrame, chroma: np.ndarray, out: np.ndarray) -> None:
    # OpenCV rather than swscale: it writes in place, and swscale's fast path comes out one level too dark.
    import cv2

    y, u, v = (np.ndarray((p.height, p.width), np.uint8, p, strides=(p.line_size, 1)) for p in frame.planes)  # type: ignore[arg-type]
    cv2.merge((u, v), dst=chroma)
    rows = _SERIAL_PIXELS // frame.width & ~1
    for top in range(0, frame.height, rows):
        strip = slice(top, top + rows)
        cv2.cvtColorTwoPlane(y[strip], chroma[top // 2 : (top + rows) // 2], cv2.COLOR_YUV2RGB_NV12, dst=out[strip])
