"""Where an archive's members lie, the limits on them, and reading one by its byte range."""

from __future__ import annotations

import bz2
import contextlib
import gzip
import lzma
import shutil
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

from latentstore.errors import LatentStoreError, UsageError
from latentstore.storage.location import Location, RangeFile

MAX_MEMBERS = 2_000_000
MAX_MEMBER_BYTES = 64 * 2**30
# An archive may unpack to this many times its own size, and to this much more: masks shrink a great deal.
MAX_GROWTH, SPARE_BYTES = 200, 4 * 2**30

# A member's `method` is one of zip's own numbers, or one of these.
IN_TAR, IN_PACKED_TAR, UNREADABLE = -1, -2, -3

COPY_BYTES = 8 * 2**20
_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {b"\x1f\x8b": gzip.open, b"BZh91AY": bz2.open, b"\xfd7zXZ": lzma.open}
_ZIP_HEADER = struct.Struct("<4s22xHH")
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, struct.error)


class Member(NamedTuple):
    """`size` is in bytes once unpacked. `offset` is that of its data in a tar, and of its header in a zip."""

    size: int
    offset: int
    packed_size: int
    method: int
    crc: int = 0


@contextlib.contextmanager
def as_damage(name: str) -> Iterator[None]:
    try:
        yield
    except (*_DAMAGE, ValueError, OverflowError, NotImplementedError, RecursionError) as error:
        if isinstance(error, LatentStoreError) or getattr(error, "errno", None):  # the storage's fault, or the disk's
            raise
        raise UsageError(f"{name} cannot be unpacked ({error}); copy or write the archive again") from None


def past_limit(name: str, what: str) -> UsageError:
    return UsageError(f"{name} is past the limit of {what}; unpack it, or split it into smaller archives")


class RangeReader(RangeFile):
    """A request takes `ahead` more than is asked for, for the next read."""

    def __init__(self, location: Location, key: str, size: int, ahead: int = 0) -> None:
        super().__init__(location, key, size)
        self.ahead = ahead
        self._start, self._held = 0, b""

    def read(self, size: int | None = -1) -> bytes:
        at = self._position
        stop = self._size if size is None or size < 0 else min(self._size, at + size)
        if stop <= at:
            return b""
        if at < self._start or stop > self._start + len(self._held):
            kept = self._held[at - self._start :] if at >= self._start else b""
            more = min(self._size, stop + self.ahead) - at - len(kept)
            self._start, self._held = at, kept + self._location.get_range(self._key, at + len(kept), more)
        self._position = stop
        return self._held[at - self._start : stop - self._start]


def unpacker_of(tar: RangeReader) -> Callable[[Any], Any] | None:
    """What opens the tar as a stream, if it is compressed."""
    start = tar.read(8)
    tar.seek(0)
    return next((unpacker for magic, unpacker in _UNPACKERS.items() if start.startswith(magic)), None)


@contextlib.contextmanager
def unpacked_tar(location: Location, key: str) -> Iterator[IO[bytes]]:
    """A compressed tar as the stream of a plain one. Scanning it has shown that it is within the limits."""
    info = location.stat(key)
    packed = RangeReader(location, key, info.size if info else 0, COPY_BYTES)
    with as_damage(location.url_of(key)):
        if not (unpacker := unpacker_of(packed)):
            raise ValueError("it has changed during the run")
        with unpacker(packed) as stream:
            yield stream


def copy_member(location: Location, key: str, member: Member, name: str, target: IO[bytes]) -> None:
    """Write out a member of the archive `key`. `name` is for messages."""
    if member.method == UNREADABLE:
        raise UsageError(f"{name} is encrypted or stored sparsely, which cannot be read; unpack the archive first")
    if member.method == IN_PACKED_TAR:
        with unpacked_tar(location, key) as stream:
            stream.seek(member.offset)
            for done in range(0, member.size, COPY_BYTES):
                target.write(stream.read(min(COPY_BYTES, member.size - done)))
        return
    if member.method == IN_TAR:
        for done in range(0, member.size, COPY_BYTES):
            target.write(location.get_range(key, member.offset + done, min(COPY_BYTES, member.size - done)))
        return
    with as_damage(name):
        magic, *lengths = _ZIP_HEADER.unpack(location.get_range(key, member.offset, _ZIP_HEADER.size))
        if magic != b"PK\3\4":
            raise zipfile.BadZipFile("its header is not where the archive says")
        start = member.offset + _ZIP_HEADER.size + sum(lengths)
        packed: Any = RangeReader(location, key, start + member.packed_size, COPY_BYTES)
        packed.seek(start)
        info = zipfile.ZipInfo(name)
        info.file_size, info.compress_size = member.size, member.packed_size
        info.compress_type, info.CRC = member.method, member.crc
        # It gives no more than the declared size, and checks the CRC.
        shutil.copyfileobj(zipfile.ZipExtFile(packed, "r", info), target)
