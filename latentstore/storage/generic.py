"""A folder on any other fsspec file system: gs://, az://, https://, memory:// and so on."""

import contextlib
import shutil
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, BinaryIO

from latentstore.errors import UsageError
from latentstore.storage.backend import Buffer, ObjectInfo, ShortObjectError
from latentstore.storage.options import Tuning
from latentstore.storage.process import count
from latentstore.storage.redaction import redact
from latentstore.storage.retry import Retrier
from latentstore.storage.scatter import fill

_TIME_FIELDS = ("mtime", "LastModified", "last_modified", "updated", "created")


class GenericBackend:
    def __init__(self, url: str, options: dict[str, Any], tuning: Tuning) -> None:
        import fsspec

        try:
            self._fs, root = fsspec.url_to_fs(url, **{"use_listings_cache": False, **options})
        except (ImportError, ValueError, TypeError) as error:
            raise UsageError(
                f"cannot use {redact(url)}: {redact(str(error))}; check the URL's protocol and the storage options"
            ) from None
        self._root = root.rstrip("/") + "/" if root else ""
        self._retrier = Retrier(tuning.deadline_seconds)

    def get(self, key: str) -> bytes:
        data = self._call(self._fs.cat_file, self._root + key)
        count(size=len(data))
        return data

    def read_into(self, key: str, offset: int, buffers: Sequence[Buffer], size: int) -> None:
        def attempt() -> bytes:
            data = self._fs.cat_file(self._root + key, start=offset, end=offset + size)
            if len(data) == size:
                return data
            if self._fs.size(self._root + key) < offset + size:
                raise ShortObjectError
            raise ConnectionError(f"asked for {size} bytes and got {len(data)}")

        fill(buffers, self._call(attempt))
        count(size=size)

    def put(self, key: str, data: bytes | Path, exclusive: bool) -> bool:
        path = self._root + key
        if exclusive and self.stat(key):
            return False
        mode = {"mode": "create"} if exclusive else {}
        # Object stores have no folders, and making one there can mean creating a bucket.
        if not self._fs.async_impl:
            with contextlib.suppress(FileExistsError):
                self._call(self._fs.makedirs, path.rpartition("/")[0], exist_ok=True)
        try:
            if isinstance(data, Path):
                self._call(self._fs.put_file, str(data), path, **mode)
            else:
                self._call(self._fs.pipe_file, path, bytes(data), **mode)
        except FileExistsError:
            if not exclusive:
                raise
            return False
        return True

    def stat(self, key: str) -> ObjectInfo | None:
        try:
            details = self._call(self._fs.info, self._root + key)
        except FileNotFoundError:
            return None
        return None if details["type"] == "directory" else _info(key, details)

    def children(self, prefix: str) -> list[str]:
        return [name for name, _ in self._list(prefix)]

    def walk(self, prefix: str) -> Iterator[ObjectInfo]:
        for name, details in self._list(prefix):
            key = f"{prefix}/{name}" if prefix else name
            if details["type"] == "directory":
                yield from self.walk(key)
            else:
                yield _info(key, details)

    def delete(self, keys: list[str]) -> None:
        for key in keys:
            with contextlib.suppress(FileNotFoundError):
                self._call(self._fs.rm_file, self._root + key)

    def download(self, key: str, file: BinaryIO) -> None:
        def attempt() -> None:
            file.seek(0)
            file.truncate()
            with self._fs.open(self._root + key, "rb") as source:
                shutil.copyfileobj(source, file, 8 << 20)

        self._call(attempt)
        count(size=file.tell())

    def _list(self, prefix: str) -> list[tuple[str, dict[str, Any]]]:
        folder = self._root + prefix
        try:
            entries = self._call(self._fs.ls, folder, detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return []
        below = [entry for entry in entries if entry["name"].strip("/") != folder.strip("/")]
        return [(entry["name"].rstrip("/").rpartition("/")[2], entry) for entry in below]

    def _call(self, method: Any, *arguments: Any, **keywords: Any) -> Any:
        count(1)
        return self._retrier.run(lambda: method(*arguments, **keywords))


def _info(key: str, details: dict[str, Any]) -> ObjectInfo:
    when = next((details[name] for name in _TIME_FIELDS if details.get(name)), 0)
    if isinstance(when, str):
        try:
            when = datetime.fromisoformat(when)
        except ValueError:
            when = 0
    etag = str(details.get("ETag") or details.get("etag") or "").strip('"') or None
    return ObjectInfo(key, details.get("size") or 0, when.timestamp() if isinstance(when, datetime) else when, etag)
