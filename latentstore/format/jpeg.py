"""The frame codec for short windows: a chunk is one RGB frame as a plain JPEG file, so it decodes alone.

Every call makes its own libjpeg-turbo context and releases the GIL, so all of this is safe across threads and forks.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from latentstore.errors import CorruptDataError, UsageError

COLOUR = {"pixel_format": "yuv420p", "matrix": "bt601", "range": "full"}
DEFAULT_QUALITY = 95
MAX_SIDE = 65500  # libjpeg's own limit.


def check_quality(quality: object) -> int:
    """`quality` as an int, or a `UsageError`."""
    if isinstance(quality, bool) or not isinstance(quality, int | np.integer) or not 1 <= quality <= 100:
        raise UsageError(f"quality = {quality!r} is not a JPEG quality; use a whole number from 1 to 100 (best)")
    return int(quality)


def check_chunk_rows(rows: int) -> None:
    if rows != 1:
        raise UsageError(f"chunk_rows = {rows} does not go with JPEG, whose chunk is one frame; leave it out, or use 1")


def encode(frames: np.ndarray, quality: int) -> bytes:
    """Encode uint8 RGB `[1, H, W, 3]`. The same frame gives the same bytes."""
    import simplejpeg

    if frames.dtype != np.uint8 or frames.ndim != 4 or frames.shape[3] != 3 or not frames.size:
        raise UsageError(f"JPEG takes uint8 [frames, height, width, 3], not {frames.dtype} {list(frames.shape)}")
    count, height, width, _ = frames.shape
    check_chunk_rows(count)
    if max(height, width) > MAX_SIDE:
        raise UsageError(f"{width}x{height} is past JPEG's {MAX_SIDE} pixels a side; use the lossless codec")
    pixels = np.ascontiguousarray(frames[0])
    return simplejpeg.encode_jpeg(pixels, check_quality(quality), "RGB", colorsubsampling="420", fastdct=False)


def decode_into(data: Any, out: np.ndarray, shape: tuple[int, ...]) -> None:
    """Write the picture in the buffer `data`, which must be `shape = (H, W, 3)`, to that many contiguous uint8."""
    import simplejpeg

    if not len(data):  # simplejpeg does not check before it takes the first byte's address.
        raise CorruptDataError("a JPEG chunk is empty")
    try:
        found = simplejpeg.decode_jpeg(data, buffer=out).shape
    except ValueError as error:  # Also for a picture that is too large for `out`.
        raise CorruptDataError(f"a JPEG chunk does not decode as {shape[1]}x{shape[0]}: {error}") from None
    if found != shape:
        raise CorruptDataError(f"a JPEG chunk holds a {found[1]}x{found[0]} picture, not {shape[1]}x{shape[0]}")
