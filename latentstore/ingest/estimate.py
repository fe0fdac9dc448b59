"""About how much a recipe would store for a clip, from its file's header."""

from __future__ import annotations

import math
from fractions import Fraction

import numpy as np

from latentstore import media
from latentstore.format import h264, jpeg
from latentstore.ingest.build import Build
from latentstore.ingest.making import open_video
from latentstore.ingest.recipe import FramesStream, VaeStream, WaveformStream
from latentstore.ingest.recipe_maker import RecipeMaker

# Stored bytes per pixel of camera footage. The first halves with every 6 of CRF.
_H264_AT_CRF_12 = 0.04
_JPEG_BY_QUALITY = {1: 0.02, 50: 0.06, 75: 0.09, 90: 0.14, 95: 0.2, 100: 0.45}
_LOSSLESS = 1.8
_MASK = 0.005
_SOURCE_RATE = 48_000


def estimate_streams(maker: RecipeMaker, build: Build) -> tuple[int, int]:
    """Bytes, before the compression of float streams, and arrays."""
    recipe, item = maker.recipe, build.item
    role = "video" if "video" in item.inputs else "audio"
    whole = media.probe(build.path(role), name=build.label(role)).duration_seconds or Fraction(0)
    seconds = max(Fraction(0), min(whole, item.end_seconds or whole) - (item.start_seconds or 0))
    video = open_video(recipe, build)
    fps, size = (video.fps, video.size) if video else (recipe.fps or Fraction(25), (0, 0))
    frames = max(round(seconds * fps), recipe.min_frames or 1)
    pixels, total, arrays = frames * math.prod(size), 0.0, len(build.names)
    for name in build.names:
        stream = recipe.streams[name]
        if name in maker.encoders:
            total += maker.encoders[name].estimate_bytes(frames, fps, size)
            if isinstance(stream, VaeStream) and stream.mode == "continuous":
                arrays += stream.phases - 1 + stream.heads
        elif isinstance(stream, WaveformStream):
            total += 4 * seconds * (stream.rate or _SOURCE_RATE)
        elif not isinstance(stream, FramesStream):
            total += pixels * _MASK
        else:
            total += frames_bytes(pixels, compress=stream.compress, **stream.codec_settings())
    return round(total), arrays


def frames_bytes(
    pixels: float,
    codec: str = "lossless",
    crf: int = h264.DEFAULT_CRF,
    quality: int = jpeg.DEFAULT_QUALITY,
    compress: bool = True,
) -> float:
    if codec == "jpeg":
        return pixels * float(np.interp(quality, list(_JPEG_BY_QUALITY), list(_JPEG_BY_QUALITY.values())))
    if codec == "h264":
        return pixels * _H264_AT_CRF_12 * 2 ** ((12 - crf) / 6)
    return pixels * (_LOSSLESS if compress else 3)
