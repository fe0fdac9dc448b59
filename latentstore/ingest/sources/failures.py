"""The file of failed clips, which can be ingested again as a manifest."""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TextIO

from latentstore.errors import StorageError
from latentstore.ingest.sources.cuts import format_seconds
from latentstore.ingest.sources.item import Item
from latentstore.ingest.sources.metadata import json_value
from latentstore.storage.location import redact

# Metadata lives under this key too, because a sidecar's own keys may be "id" or "video".
FAILURE_KEY = "latentstore_failure"


class FailureLog:
    """JSON Lines at a local `path`, created at the first failure and flushed after each.

    A file already there, which may be the list being retried, is then kept as `previous.NAME`.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.count = 0
        self._file: TextIO | None = None
        self._lock = threading.Lock()

    def add(self, item: Item, cause: str | BaseException) -> None:
        line = json.dumps(_record(item, str(cause)), ensure_ascii=False)
        with self._lock:
            try:
                self._file = self._file or self._open()
                self._file.write(line + "\n")
                self._file.flush()
            except OSError as error:
                raise StorageError(f"cannot list failed clips in {self.path}: {error.strerror or error}") from None
            self.count += 1

    def close(self) -> None:
        with self._lock:
            file, self._file = self._file, None
            if file is not None:
                file.close()

    def _open(self) -> TextIO:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if not self.count and self.path.is_file():
            self.path.replace(self.path.with_name(f"previous.{self.path.name}"))
        # Half a surrogate pair becomes the very escape that JSON has for it.
        return self.path.open("a", encoding="utf-8", errors="backslashreplace", newline="\n")


def without_secrets(value: Any) -> Any:
    """A JSON value whose URLs have no password or signature. Plain queries, like `watch?v=...`, are data and stay."""
    if isinstance(value, str):
        if "://" not in value:
            return value
        # `redact` cuts every query from a web address, but only signed ones from other schemes.
        disguised = value.replace("://", "x://")
        return value if redact(disguised) == disguised else redact(value)
    if isinstance(value, Mapping):
        return {key: without_secrets(child) for key, child in value.items()}
    return [without_secrets(child) for child in value] if isinstance(value, list) else value


def _record(item: Item, cause: str) -> dict[str, Any]:
    record: dict[str, Any] = {"id": item.id}
    record |= {role: redact(file.url) if "://" in file.url else file.url for role, file in item.inputs.items()}
    for column, seconds in (("start_seconds", item.start_seconds), ("end_seconds", item.end_seconds)):
        record[column] = None if seconds is None else format_seconds(seconds)
    record |= without_secrets({"crop": item.crop, "caption": item.caption})
    failure = {"cause": redact(cause), "origin": redact(item.origin), "meta": without_secrets(json_value(item.meta))}
    if item.problem is not None:
        # What could not be read is not in this record, so a retry from it would store the clip without that.
        failure["incomplete"] = redact(item.problem)
    return {key: value for key, value in record.items() if value is not None} | {FAILURE_KEY: failure}
