"""What every kind of storage provides to a `Location`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Protocol

# Anything with a writable, contiguous buffer: a uint8 array, a bytearray, a memoryview.
Buffer = Any


@dataclass(frozen=True)
class ObjectInfo:
    """An object's size in bytes, and its modification time in seconds since the epoch (0 if unknown)."""

    key: str
    size: int
    mtime: float
    etag: str | None
    mtime_ns: int | None = field(default=None, repr=False, compare=False)

    @property
    def stamp(self) -> str:
        """Text that changes when the object does: its size, and its ETag or else its modification time."""
        return f"{self.size}:{self.etag or self.mtime_ns or round(self.mtime * 1e9)}"


class ShortObjectError(Exception):
    """The object itself, not just one reply, ends before the range does."""


class Backend(Protocol):
    """One folder, in one process. Methods are those of `Location`, and retry by themselves.

    Keys have been checked; a `prefix` has no slash at either end. Failures are the underlying library's own.
    """

    def get(self, key: str) -> bytes: ...
    def read_into(self, key: str, offset: int, buffers: Sequence[Buffer], size: int) -> None: ...
    def put(self, key: str, data: bytes | Path, exclusive: bool) -> bool: ...
    def stat(self, key: str) -> ObjectInfo | None: ...
    def children(self, prefix: str) -> list[str]: ...
    def walk(self, prefix: str) -> Iterator[ObjectInfo]: ...
    def delete(self, keys: list[str]) -> None: ...
    def download(self, key: str, file: BinaryIO) -> None: ...
