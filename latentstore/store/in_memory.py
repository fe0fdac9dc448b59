"""A store of one clip that lives in memory, for as long as something refers to it."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from latentstore.format import paths
from latentstore.format.catalog import Catalog
from latentstore.format.log import Version
from latentstore.format.nodes import root_document
from latentstore.format.records import ClipRecord
from latentstore.format.rows import to_table
from latentstore.format.schema import Schema
from latentstore.format.segment_writer import write_segment
from latentstore.storage.backend import Buffer
from latentstore.storage.location import Location
from latentstore.storage.scatter import fill
from latentstore.store.clip import Clip
from latentstore.store.store import Store


class _HeldObjects(dict[str, bytes]):
    """As much of a `Backend` as writing and reading a clip takes."""

    def get(self, key: str) -> bytes:  # type: ignore[override]
        return self[key]

    def read_into(self, key: str, offset: int, buffers: Sequence[Buffer], size: int) -> None:
        fill(buffers, self[key][offset : offset + size])

    def put(self, key: str, data: bytes | Path, exclusive: bool) -> bool:
        if exclusive and key in self:
            return False
        self[key] = data.read_bytes() if isinstance(data, Path) else bytes(data)
        return True


class _PrivateLocation(Location):
    """fsspec's `memory://` belongs to the process: it would neither free a clip, nor be pickled with it."""

    def __init__(self) -> None:
        super().__init__("memory://encoded")
        self._objects = _HeldObjects()

    def _connect(self) -> Any:
        return self._objects


def empty_catalog() -> Catalog:
    """Where to write the clip."""
    location, store_id = _PrivateLocation(), str(uuid.uuid4())
    location.put(paths.METADATA, root_document(store_id))
    return Catalog(location, Version(store_id))


def clip_of(catalog: Catalog, record: ClipRecord) -> Clip:
    """The clip that has been written to an `empty_catalog`."""
    schema = Schema().with_meta(record.meta)
    for stream in record.streams:
        schema = schema.with_stream(stream.name, stream.provenance, stream.spec.companion(stream.name))
    segment = write_segment(catalog.location, to_table([record], schema))
    version = Version(catalog.version.store, 1, clips=1, segments=(segment,), schema=schema)
    return Store(catalog.at(version))[record.id]
