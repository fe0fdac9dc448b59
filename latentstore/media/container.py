"""Opening a file with FFmpeg, safely, and choosing its streams."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, BinaryIO

import av
from av.container import InputContainer
from av.stream import Disposition

from latentstore.errors import MediaError
from latentstore.media import limits
from latentstore.media.truncation import is_truncated

FilePath = str | os.PathLike[str]

_IMAGES = ("png_pipe", "jpeg_pipe", "bmp_pipe", "tiff_pipe", "webp_pipe", "pgm_pipe", "ppm_pipe", "pbm_pipe")
# FFmpeg reads all of these, but recognises them only if a line break follows the two letters.
_NETPBM = {b"P1": "pbm", b"P4": "pbm", b"P2": "pgm", b"P5": "pgm", b"P3": "ppm", b"P6": "ppm"}
_VIDEOS = "mov,matroska,avi,mpeg,mpegts,flv,asf,ogg,mxf,nut,ivf,dv,rm,gif,apng,yuv4mpegpipe,h264,hevc,m4v,mpegvideo,obu"
_SOUNDS = "wav,w64,flac,mp3,aac,ac3,eac3,aiff,caf,au,amr,wv,ape,tta,dts,nistsphere"
# Playlists and scripts, which name other files and URLs, are not among these formats; and no protocol is allowed.
_OPTIONS = {
    "format_whitelist": ",".join((*_IMAGES, _VIDEOS, _SOUNDS)),
    "protocol_whitelist": "none",
    # Opening decodes a frame. The margin lets a file that is just too large be refused with its size.
    "max_pixels": str(2 * limits.MAX_PIXELS),
}


@dataclass(frozen=True)
class Probe:
    """What a file holds. Cover art and still images are not video. `duration_seconds` is only the header's claim."""

    has_video: bool
    has_audio: bool
    is_image: bool
    duration_seconds: Fraction | None


def probe(path: FilePath, *, name: str | None = None) -> Probe:
    """Look at a file's header. Raises `MediaError` if it is missing, empty, truncated or not media."""
    with open_container(path, name or os.fspath(path)) as container:
        image = is_image(container)
        return Probe(
            has_video=not image and best_stream(container, "video") is not None,
            has_audio=bool(container.streams.audio),
            is_image=image,
            duration_seconds=Fraction(container.duration, av.time_base) if container.duration else None,
        )


def open_file(path: FilePath, name: str) -> BinaryIO:
    """An ordinary, non-empty file, opened by descriptor so that FFmpeg never sees, or interprets, its name."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise MediaError(f"{name}: this is a folder, pipe or device; name an ordinary file")
        if not status.st_size:
            raise MediaError(f"{name}: the file is empty; copy or download it again")
        return open(os.open(path, os.O_RDONLY), "rb")
    except OSError as error:
        raise MediaError(f"{name}: cannot be opened ({error.strerror}); check its path and permissions") from None


@contextmanager
def open_container(path: FilePath, name: str) -> Iterator[InputContainer]:
    """The file as FFmpeg sees it. FFmpeg's errors inside the block become `MediaError`."""
    with open_file(path, name) as file:
        try:
            container = av.open(file, "r", _netpbm_format(file), options=_OPTIONS, metadata_errors="replace")
        except (av.FFmpegError, OSError, ValueError):
            if is_truncated(file.fileno(), None):
                raise truncated(name) from None
            raise MediaError(
                f"{name}: not a video, sound or image file that can be read (playlists are never followed); "
                "check that it is complete and plays, or convert it to MP4"
            ) from None
        with container:
            if is_truncated(file.fileno(), container.format.name):
                raise truncated(name)
            try:
                yield container
            except (av.FFmpegError, OSError) as error:
                raise damaged(name, f"cannot be read ({error.strerror})") from None


def _netpbm_format(file: BinaryIO) -> str | None:
    magic = re.match(rb"(P[1-6])\s+[#\d]", os.pread(file.fileno(), 64, 0))
    return f"{_NETPBM[magic[1]]}_pipe" if magic else None


def is_image(container: InputContainer) -> bool:
    return container.format.name in _IMAGES


def best_stream(container: InputContainer, kind: Any) -> Any:
    """FFmpeg's choice among the "video" or "audio" streams, passing over cover art; None if there is none."""
    art = Disposition.attached_pic | Disposition.timed_thumbnails
    streams: list[Any] = [s for s in container.streams if s.type == kind and not s.disposition & art]
    best = container.streams.best(kind)
    return next((s for s in streams if best is not None and s.index == best.index), streams[0] if streams else None)


def truncated(name: str) -> MediaError:
    return MediaError(f"{name}: the file is truncated: it stops before its declared end; copy or download it again")


def damaged(name: str, what: str) -> MediaError:
    return MediaError(f"{name}: the file is damaged or truncated: {what}; download it again, or re-encode it")
