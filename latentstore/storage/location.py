"""A folder of objects at a local path or any fsspec URL."""

import contextlib
import io
import itertools
import os
import queue
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote

from latentstore.errors import CorruptDataError, NotFoundError, UsageError
from latentstore.storage import process
from latentstore.storage.backend import Backend, Buffer, ObjectInfo, ShortObjectError
from latentstore.storage.clock import Clock
from latentstore.storage.failures import explain
from latentstore.storage.fanout import fan_out
from latentstore.storage.generic import GenericBackend
from latentstore.storage.local import LocalBackend, temporary_beside
from latentstore.storage.options import parse_storage_options, split_options
from latentstore.storage.redaction import redact
from latentstore.storage.scatter import total_size
from latentstore.storage.urls import Address, parse_url
from latentstore.storage.web import WebBackend

__all__ = ["Location", "ObjectInfo", "RangeFile", "locate", "parse_storage_options", "redact"]

_BAD_KEY = re.compile(r"(?:\A|/)\.{0,2}(?:/|\Z)|\x00")
_KEYS_PER_DELETE = 1000
_READ_AHEAD_BYTES = 1 << 20
_READ_THREADS = 16
# A change to one of these means another server or another account, so another client.
_AWS_VARIABLES = (
    *("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_DEFAULT_REGION", "AWS_PROFILE", "AWS_CA_BUNDLE"),
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
    *("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"),
)


class Location:
    """A folder. Keys are literal, relative, and separated by "/".

    It is picklable and safe across threads and forks: clients belong to the process, not to this object. Failures
    that may pass are retried; the rest raise `StorageError`, `NotFoundError` or `UsageError`.
    """

    def __init__(self, url: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None) -> None:
        if not isinstance(storage_options, Mapping | None):
            raise UsageError(f"storage_options must be a dict, not {type(storage_options).__name__}")
        self.storage_options = dict(storage_options or {})
        self._address: Address = parse_url(url)
        self._tuning, self._options = split_options(self.storage_options, self._address.protocol)
        self._has_answered = False  # travels to workers, for which a failed first request is then an outage
        self._spellings: dict[str, str] = {}
        self.local_path = None if self._address.protocol else Path(self._address.path)
        self.url = self._address.printable
        self.is_web = self._address.is_web
        self._clock = Clock()
        self._opened: tuple[int, Backend] | None = None

    def __repr__(self) -> str:
        return f"Location({self.url!r})"

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_opened": None, "_clock": Clock()}

    @property
    def counters(self) -> process.Counters:
        """A snapshot of this process's `requests`, `bytes` read, `retries` and `hedges`, over all locations."""
        return process.counters()

    @property
    def in_memory(self) -> bool:
        """Whether this is a disk whose latest reads all came from the page cache, and so only copied."""
        return bool(self.local_path) and getattr(self._backend(), "in_memory", False)

    @property
    def imitates_put_if_absent(self) -> bool:
        """Whether a `put_if_absent` has had to look and then write, with nothing to keep others out in between."""
        return getattr(self._backend(), "imitates_put_if_absent", False)

    def now(self, afresh: bool = False) -> float:
        """Seconds since the epoch by the clock that dates the objects.

        Asking takes a request on S3 and a temporary object elsewhere, so an answer serves for a minute unless `afresh`.
        """
        with self._explained("write to", ""):
            return self._clock.now(self._backend(), afresh)

    def url_of(self, key: str) -> str:
        """The URL or path of `key`, safe to print."""
        return self._address.child(key).printable if key else self.url

    def get(self, key: str) -> bytes:
        """The whole object, in one request."""
        with self._explained("read", key):
            data = self._backend().get(_checked(key))
        self._has_answered = True
        return data

    def get_range(self, key: str, offset: int, size: int) -> bytes:
        """Exactly `size` bytes from `offset`."""
        if size < 0:
            raise UsageError(f"cannot read {size} bytes of {self.url_of(key)}: a size cannot be negative")
        data = bytearray(size)
        self.read_into(key, offset, [memoryview(data)])
        return bytes(data)

    def read_into(self, key: str, offset: int, buffers: Sequence[Buffer], size: int | None = None) -> None:
        """Fill writable, contiguous `buffers`, in order, with the bytes from `offset`, in one request.

        `size` is their total, if the caller knows it. Raises `CorruptDataError` if the object ends first.
        """
        size = size or total_size(buffers)
        if offset < 0:
            raise UsageError(f"cannot read {self.url_of(key)} from offset {offset}: it cannot be negative")
        if not size:
            return
        try:
            self._backend().read_into(_checked(key), int(offset), buffers, size)
        except Exception as error:
            raise self._read_failure(error, key, offset + size) from None

    def start_read(
        self, key: str, offset: int, buffers: Sequence[Buffer], size: int, done: Callable[[Exception | None], None]
    ) -> bool:
        """Like `read_into`, without a thread that waits. Returns False, having done nothing, where that cannot be.

        Otherwise `done` is called with the error or None, on another thread, and must not block.
        """

        def ended(error: Exception | None) -> None:
            done(error and self._read_failure(error, key, offset + size))

        try:
            start = getattr(self._backend(), "start_read", None)
            return bool(start and size and offset >= 0 and start(_checked(key), offset, buffers, size, ended))
        except Exception:
            return False  # `read_into` retries it, or explains it.

    def read_ranges(self, key: str, buffers: Mapping[int, memoryview]) -> None:
        """Fill each buffer from its offset, all at once."""
        outcomes: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
        others = [at for at, view in buffers.items() if not self.start_read(key, at, [view], view.nbytes, outcomes.put)]
        fan_out(lambda at: self.read_into(key, at, [buffers[at]]), others, _READ_THREADS)
        for _ in range(len(buffers) - len(others)):
            if error := outcomes.get():
                raise error

    def put(self, key: str, data: bytes | Path) -> None:
        """Write an object from bytes or from a file. Readers see all of it or none."""
        with self._explained("write", key):
            self._backend().put(_checked(key), data, False)

    def put_if_absent(self, key: str, data: bytes | Path) -> bool:
        """Like `put`, but return False if the key exists, which after a lost reply may be this call's own doing.

        Some servers ignore the condition, so callers that depend on it must probe for that.
        """
        with self._explained("write", key):
            return self._backend().put(_checked(key), data, True)

    def stat(self, key: str) -> ObjectInfo | None:
        """None if there is no such object. A folder is not an object."""
        with self._explained("inspect", key):
            return self._backend().stat(_checked(key))

    def children(self, prefix: str = "") -> list[str]:
        """Sorted names of the objects and folders directly in the folder `prefix`; none if it is absent.

        Where a server gives no listing, this and `walk` raise `DeniedError`: the folder may well be full.
        """
        with self._explained("list", prefix):
            return sorted(set(self._backend().children(_checked_prefix(prefix))))

    def walk(self, prefix: str = "") -> Iterator[ObjectInfo]:
        """Every object below the folder `prefix`, in no promised order, with keys relative to this location."""
        with self._explained("list", prefix):
            yield from self._backend().walk(_checked_prefix(prefix))

    def delete(self, keys: Iterable[str]) -> None:
        """Delete exactly these objects, where they exist, and local folders that this empties."""
        if isinstance(keys, str):
            raise UsageError(f"delete takes a list of keys, not the single string {keys!r}")
        remaining = iter(keys)
        while batch := [_checked(key) for key in itertools.islice(remaining, _KEYS_PER_DELETE)]:
            with self._explained("delete from", ""):
                self._backend().delete(batch)

    def download(self, key: str, path: str | os.PathLike[str]) -> None:
        """Copy an object to a local file, in bounded memory. The file appears only once it is whole."""
        target = Path(path)
        temporary = temporary_beside(target)
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with temporary.open("xb") as file, self._explained("read", key):
                self._backend().download(_checked(key), file)
            os.replace(temporary, target)
        except OSError as error:
            raise explain(error, "write", str(target)) from None
        finally:
            with contextlib.suppress(OSError):
                temporary.unlink()

    def open(self, key: str) -> BinaryIO:
        """The object as a seekable, read-only file."""
        if self.local_path:
            with self._explained("read", key):
                return (self.local_path / _checked(key)).open("rb")
        info = self.stat(key)
        if info is None:
            raise NotFoundError(f"{self.url_of(key)} does not exist")
        return io.BufferedReader(RangeFile(self, key, info.size), _READ_AHEAD_BYTES)

    def _backend(self) -> Backend:
        if self._opened is None or self._opened[0] != os.getpid():
            self._opened = os.getpid(), self._connect()
        return self._opened[1]

    def _connect(self) -> Backend:
        address, options, tuning = self._address, self._options, self._tuning
        if not address.protocol:
            return LocalBackend(address.path)
        if address.is_web:
            return WebBackend(str(address), options, tuning, self._spellings)
        if address.protocol not in ("s3", "s3a"):
            return GenericBackend(address, options, tuning)

        # Importing s3fs takes longer than all the rest of a short command.
        from latentstore.storage.s3.bucket import S3Backend
        from latentstore.storage.s3.client import Client

        identity = ("s3", repr(sorted(options.items())), tuning, *map(os.environ.get, _AWS_VARIABLES))
        bucket, _, prefix = address.path.partition("/")
        client = process.shared(identity, lambda: Client(options, tuning))
        if self._has_answered:
            client.retrier.has_worked()
        return S3Backend(client, bucket, prefix)

    def _read_failure(self, error: Exception, key: str, stop: int) -> Exception:
        if isinstance(error, ShortObjectError):
            return CorruptDataError(f"{self.url_of(key)} is cut short: it ends before byte {stop}")
        return explain(error, "read", self.url_of(key))

    @contextlib.contextmanager
    def _explained(self, action: str, key: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise explain(error, action, self.url_of(key)) from None


def locate(url: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None) -> tuple[Location, str]:
    """Split the URL or path of one file into its folder and its name."""
    address = parse_url(url)
    folder, spelling = address.split()
    if not spelling or (address.is_web and not folder.path):
        raise UsageError(f"{address.printable} names no file; give the whole path or URL of one")
    location = Location(str(folder), storage_options)
    name = unquote(spelling) if address.is_web else spelling
    location._spellings[name] = spelling
    return location, name


class RangeFile(io.RawIOBase):
    """The first `size` bytes of an object, a request for each read."""

    def __init__(self, location: Location, key: str, size: int) -> None:
        self._location, self._key, self._size = location, key, size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("it ends too soon")
        self._position = position
        return position

    def readinto(self, buffer: Buffer) -> int:
        view = memoryview(buffer).cast("B")[: max(0, self._size - self._position)]
        self._location.read_into(self._key, self._position, [view])
        self._position += len(view)
        return len(view)

    def readall(self) -> bytes:
        return self.read(max(0, self._size - self._position)) or b""


def _checked(key: str) -> str:
    if _BAD_KEY.search(key):
        raise UsageError(f"{key!r} is not a valid key: it must be a relative path with no empty, '.' or '..' part")
    return key


def _checked_prefix(prefix: str) -> str:
    return prefix and _checked(prefix.removesuffix("/"))
