"""What goes with a clip (videos, images, npy, npz, folders), each as a numbered series of pictures."""

from __future__ import annotations

import math
import os
import zipfile
import zlib
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from fractions import Fraction
from tokenize import TokenError
from typing import IO, Any, Literal, Protocol

import numpy as np

from latentstore.errors import MediaError
from latentstore.media import limits
from latentstore.media.container import FilePath, damaged, open_file, truncated
from latentstore.media.geometry import Size
from latentstore.media.mask_survey import Layers
from latentstore.media.numbered import PICTURES, numbered_files
from latentstore.media.pictures import Pictures, is_limited_yuv
from latentstore.media.series import open_track
from latentstore.media.shallow import unstretched

Mode = Literal["rgb", "mask", "labels"]

_ARRAY_NAMES = {"rgb": ("frames", "video", "depth"), "mask": ("mask", "masks"), "labels": ("labels", "label")}
_MAX_FORTRAN_BYTES = 1 << 30
_LOSSY = {"mjpeg", "mpeg1video", "mpeg2video", "mpeg4", "vp8", "theora", "prores", "h263"}
_MAYBE_LOSSY = {"h264", "hevc", "vp9", "av1", "webp"}


class SideFile(Protocol):
    """`fps` is None for a file without times. A `still` file has one picture, which goes with every frame.

    `lossless` is None where the file does not say.
    """

    name: str
    notes: list[str]
    size: Size
    still: bool
    fps: Fraction | None
    lossless: bool | None

    def __len__(self) -> int: ...

    def seconds(self) -> np.ndarray:
        """When each picture begins, counting from the first, and then when the last ends."""

    def pictures(self, first: int = 0) -> Generator[Any, None, None]:
        """Upright pictures from number `first` on: uint8 `[h, w, 3]` for "rgb", `[h, w]` for "labels", or `Layers`."""


def open_side_file(path: FilePath, mode: Mode, name: str) -> SideFile:
    """The kind of file is told by its content, whatever its extension."""
    if os.path.isdir(path):
        return _PictureFolder(path, mode, name)
    with open_file(path, name) as file:
        head = file.read(6)
    if head == b"\x93NUMPY" or head.startswith(b"PK"):
        return _ArrayFile(path, mode, name, zipped=head.startswith(b"PK"))
    return _PictureFile(path, mode, name)


class _PictureFolder:
    """A file for each picture. It has no times, so its length says how it goes with a clip."""

    fps: Fraction | None = None
    still = False

    def __init__(self, path: FilePath, mode: Mode, name: str) -> None:
        self._path, self._mode, self.name = path, mode, name
        self._files, self.notes = numbered_files(path, name, (*PICTURES, ".npy", ".npz"))
        first = self._open(self._files[0])
        self.size, self.lossless = first.size, first.lossless
        self.notes += first.notes

    def __len__(self) -> int:
        return len(self._files)

    def seconds(self) -> np.ndarray:
        return np.empty(0)

    def pictures(self, first: int = 0) -> Generator[Any, None, None]:
        for file in map(self._open, self._files[first:]):
            if file.size != self.size:
                raise MediaError(
                    f"{file.name}: it is {file.size[1]}x{file.size[0]}, but the folder's first picture is "
                    f"{self.size[1]}x{self.size[0]}; save them all at one size"
                )
            yield from file.pictures()

    def _open(self, member: str) -> SideFile:
        file = open_side_file(os.path.join(self._path, member), self._mode, f"{self.name.rstrip('/')}/{member}")
        if not file.still:
            raise MediaError(f"{file.name}: it holds {len(file)} pictures; in a folder, each file is one frame's")
        return file


class _PictureFile:
    def __init__(self, path: FilePath, mode: Mode, name: str) -> None:
        self._track = track = open_track(path, name)
        self._mode = mode
        pictures = Pictures(track)
        self._convert: Any = {"rgb": pictures.rgb, "mask": pictures.layers, "labels": pictures.values}[mode]
        self.name, self.notes, self.size = name, track.notes, pictures.size
        self.still = track.is_image and len(track) == 1
        self.fps: Fraction | None = track.fps
        limits.check_seconds(track.claimed_seconds, name)
        # H.264 is lossless only in its 4:4:4 profiles.
        lossy = track.codec in _LOSSY or (track.codec == "h264" and "4:4:4" not in (track.profile or "4:4:4"))
        unsure = track.codec in _MAYBE_LOSSY or is_limited_yuv(track.first.item)
        self.lossless = False if lossy else None if unsure else True
        if mode == "labels":
            self._check_exact()

    def __len__(self) -> int:
        count = len(self._track)
        self._track.check_whole()  # Its length says how it is read, so all of it is needed.
        return count

    def seconds(self) -> np.ndarray:
        zero, seconds = self._track.first.time, np.empty(len(self) + 1)
        for time, end, number, _ in map(self._track.timing, range(len(self))):
            seconds[number : number + 2] = time - zero, end - zero
        return seconds

    def pictures(self, first: int = 0) -> Generator[Any, None, None]:
        if self.still:
            self._track.check(self._track.first)
            picture = self._convert(self._track.first.item)
            yield unstretched(picture, self._track.path, self.name) if self._mode == "labels" else picture
            return
        start = self._track.timing(first).time if first else None
        with closing(self._track.frames(start)) as frames:
            yield from (self._convert(frame.item) for frame in frames if start is None or frame.time >= start)

    def _check_exact(self) -> None:
        codec, first = self._track.codec, self._track.first.item
        remedy = "save labels as PNG, npy, or grey FFV1 in MKV"
        if self.lossless is False:
            raise MediaError(f"{self.name}: {codec} is lossy here, so its label values are not exact; {remedy}")
        if is_limited_yuv(first) and self._convert(first).min() >= 16:
            raise MediaError(f"{self.name}: its label values were squeezed into YUV's limited range; {remedy}")
        if codec in _MAYBE_LOSSY:
            self._track.note(f"labels in {codec} are exact only if it was encoded losslessly")


class _ArrayFile:
    """Rows are read one by one, so neither a large npy nor a compressed npz is ever whole in memory."""

    fps: Fraction | None = None
    lossless: bool | None = True

    def __init__(self, path: FilePath, mode: Mode, name: str, zipped: bool) -> None:
        self._path, self._mode, self._zipped = path, mode, zipped
        self.name, self.notes = name, list[str]()
        with self._open() as (_, stored, _, dtype):
            pass
        if dtype.kind not in "biuf":
            raise MediaError(
                f"{name}: it holds {dtype} items, not numbers (pickles are never loaded); save a plain array"
            )
        if mode == "rgb" and dtype != np.uint8:
            raise MediaError(f"{name}: it holds {dtype}, but pictures must be uint8; scale it to 0..255 and convert it")
        shape = list(stored)
        self._colour = mode == "rgb" and len(shape) > 2 and shape[-1] == 3
        if self._colour or (len(shape) > 2 and shape[-1] == 1):
            shape.pop()
        if len(shape) == 4 and shape[1] == 1:
            shape.pop(1)
        if len(shape) not in (2, 3) or min(shape) < 1:
            raise MediaError(f"{name}: its shape is {list(stored)}; save [frames, height, width] or [height, width]")
        self._count = shape[0] if len(shape) == 3 else 1
        self.size, self.still = (shape[-2], shape[-1]), self._count == 1
        limits.check_size(*self.size, name)

    def __len__(self) -> int:
        return self._count

    def seconds(self) -> np.ndarray:
        return np.empty(0)

    def pictures(self, first: int = 0) -> Generator[Any, None, None]:
        shape = (*self.size, 3) if self._colour else self.size
        with self._open() as (stream, stored, fortran, dtype):
            row_bytes = math.prod(shape) * dtype.itemsize
            if fortran:
                if row_bytes * self._count > _MAX_FORTRAN_BYTES:
                    raise MediaError(
                        f"{self.name}: too large to read in Fortran order; save np.ascontiguousarray of it"
                    )
                whole = self._read(stream, row_bytes * self._count, dtype).reshape(stored, order="F")
                yield from map(self._convert, whole.reshape(self._count, *shape)[first:])
                return
            stream.seek(stream.tell() + first * row_bytes)
            for _ in range(first, self._count):
                yield self._convert(self._read(stream, row_bytes, dtype).reshape(shape))

    def _read(self, stream: IO[bytes], count: int, dtype: np.dtype) -> np.ndarray:
        data = stream.read(count)
        if len(data) < count:
            raise truncated(self.name)
        return np.frombuffer(data, dtype)

    def _convert(self, row: np.ndarray) -> np.ndarray | Layers:
        if self._mode == "rgb":
            return row if self._colour else np.repeat(row[..., None], 3, axis=2)
        if row.dtype.kind == "f" and not np.isfinite(row).all():
            raise MediaError(f"{self.name}: it holds NaN or infinity; replace those values")
        if self._mode == "mask":
            return Layers(row.astype(np.uint8 if row.dtype in (np.uint8, bool) else np.float32))
        if row.min() < 0 or int(row.max()) > 65535 or (row.dtype.kind == "f" and (row % 1).any()):
            raise MediaError(f"{self.name}: labels must be whole numbers from 0 to 65535; renumber them")
        return row.astype(np.uint8 if row.dtype.itemsize == 1 else np.uint16)

    @contextmanager
    def _open(self) -> Iterator[tuple[IO[bytes], tuple[int, ...], bool, np.dtype]]:
        """The array's bytes, with its shape, whether it is in Fortran order, and its dtype."""
        try:
            with ExitStack() as stack:
                stream: IO[bytes] = stack.enter_context(open_file(self._path, self.name))
                if self._zipped:
                    archive = stack.enter_context(zipfile.ZipFile(stream))
                    stream = stack.enter_context(archive.open(self._member(archive.namelist())))
                major, _ = np.lib.format.read_magic(stream)
                read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
                yield stream, *read_header(stream)
        except (zipfile.BadZipFile, zlib.error, TokenError, EOFError, ValueError, OSError, RuntimeError) as error:
            raise damaged(self.name, f"it is not a readable NumPy array ({error})") from None

    def _member(self, members: list[str]) -> str:
        arrays = [member.removesuffix(".npy") for member in members if member.endswith(".npy")]
        chosen = arrays if len(arrays) == 1 else [key for key in _ARRAY_NAMES[self._mode] if key in arrays]
        if not chosen:
            wanted = _ARRAY_NAMES[self._mode][0]
            raise MediaError(f"{self.name}: its arrays are {arrays[:10]}; save just one, or call one {wanted!r}")
        return f"{chosen[0]}.npy"
