"""Telling that a source is a store, and its clips as items."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from latentstore.errors import NotFoundError
from latentstore.format import paths
from latentstore.format.nodes import NAMESPACE
from latentstore.ingestion.sources import Item
from latentstore.ingestion.sources import paths as source_paths
from latentstore.ingestion.sources.folder import classify
from latentstore.ingestion.sources.tables import is_table
from latentstore.storage.failures import DeniedError
from latentstore.storage.location import Location
from latentstore.store import store as stores
from latentstore.store.internals import catalog_of, table_of
from latentstore.store.store import Store


def as_store(given: Any, storage_options: Mapping[str, Any] | None) -> Store | None:
    """The store that `given` is or names; None for anything else. A remote name like a file's is taken for one."""
    if isinstance(given, Store) or not isinstance(given, str | os.PathLike):
        return given if isinstance(given, Store) else None
    location = Location(given, storage_options)
    name = location.url.rpartition("/")[2]
    if location.local_path and not os.path.isdir(location.local_path):
        return None
    is_file = is_table(name) or classify(name)[1] or name.endswith(".toml") or source_paths.is_archive(location.url)
    if not location.local_path and (is_file or any(mark in location.url for mark in ("*", "{", "::"))):
        return None
    try:
        if not location.is_web and location.stat(paths.METADATA) is None:
            return None
        root = location.get(paths.METADATA)
    except (NotFoundError, DeniedError):
        return None
    return stores.open(given, storage_options=storage_options) if f'"{NAMESPACE}"'.encode() in root else None


class StoredClips:
    """A `Source`. With `records`, each item's payload is the clip's record, with its annotations."""

    def __init__(self, store: Store, where: str | None, records: bool) -> None:
        self._store, self._records = store, records
        self._positions = np.arange(len(store)) if where is None else np.flatnonzero(table_of(store).matches(where))
        self.notes = [f"no clip of {store.url} matches {where}"] if where and not len(self._positions) else []

    def __len__(self) -> int:
        return len(self._positions)

    def __iter__(self) -> Iterator[Item]:
        catalog = catalog_of(self._store)
        ids = catalog.column("id")
        for position in map(int, self._positions):
            record = catalog.clip(catalog.row_at(position), streams=True) if self._records else None
            record = record and dataclasses.replace(record, meta=catalog.meta(record))
            yield Item(ids[position].as_py(), origin=self._store.url, payload=record)

    def close(self) -> None:
        pass
