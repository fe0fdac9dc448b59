"""A store, opened at one version."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from latentstore.errors import NotFoundError, UsageError
from latentstore.format.catalog import Catalog, CatalogRow
from latentstore.format.log import find_version
from latentstore.format.schema import Slot
from latentstore.storage.cache import ChunkCache
from latentstore.storage.location import Location
from latentstore.store.clip import Clip
from latentstore.store.names import choices, stream_list
from latentstore.store.reader import Reader
from latentstore.store.static_reads import read_static
from latentstore.store.table import ClipTable

if TYPE_CHECKING:
    import pandas

DEFAULT_CACHE_SIZE = "50GB"


def open(
    url: str | os.PathLike[str],
    *,
    version: int | str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
) -> Store:
    """Open the store at a local path or fsspec URL, at its latest version or at a number or tag.

    `cache_dir` keeps fetched chunks on a local disk, up to `cache_size` (bytes, or text such as `"200GB"`).
    """
    location, cache, folder = Location(url, storage_options), None, None
    if cache_dir is not None:
        root = _cache_root(cache_dir)
        cache = ChunkCache(root / "chunks", DEFAULT_CACHE_SIZE if cache_size is None else cache_size)
        folder = root / "catalog"
    elif cache_size is not None:
        raise UsageError("cache_size has no effect without cache_dir; pass the folder to cache in")
    return Store(Catalog(location, find_version(location, version), folder), cache)


def _cache_root(cache_dir: object) -> Path:
    text = os.fspath(cache_dir) if isinstance(cache_dir, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise UsageError(f"cache_dir = {cache_dir!r:.80} is not a path; pass a folder on a local disk, or None")
    # Before `Path` drops one of the two slashes, after which a URL would pass for a relative folder.
    if "://" in text:
        raise UsageError("cache_dir is a URL; give a folder on a local disk")
    try:
        return Path(text).expanduser().absolute()
    except RuntimeError:
        raise UsageError(f"cache_dir = {text!r:.80} names an unknown home folder; give the full path") from None


class Store:
    """Clips by id. It keeps the version it was opened at, whatever is written later, and it can be pickled."""

    def __init__(self, catalog: Catalog, cache: ChunkCache | None = None) -> None:
        self._catalog, self._cache = catalog, cache
        self._reader = Reader(catalog.location, catalog.version, cache)

    @property
    def url(self) -> str:
        """The store's URL, without any credentials."""
        return self._catalog.location.url

    @property
    def version(self) -> int:
        return self._catalog.version.number

    @property
    def ids(self) -> list[str]:
        """Every clip's id, sorted."""
        return self._catalog.column("id").to_pylist()

    @property
    def streams(self) -> dict[str, Mapping[str, Any]]:
        """Each stream name, with the provenance of its encoder."""
        return {name: slot.provenance for name, slot in self._catalog.schema.streams.items()}

    def __len__(self) -> int:
        return len(self._catalog)

    def __iter__(self) -> Iterator[str]:
        return (clip_id.as_py() for clip_id in self._catalog.column("id"))

    def __contains__(self, clip_id: object) -> bool:
        return self._find(clip_id) is not None

    def __getitem__(self, clip_id: str) -> Clip:
        row = self._find(clip_id)
        if row is None:
            hint = "ids are strings" if not isinstance(clip_id, str) else "`store.ids` and `latentstore ls` list them"
            raise NotFoundError(f"{self.url} has no clip {clip_id!r} at version {self.version}; {hint}")
        return Clip(self._catalog, self._reader, row)

    def table(self, where: str | None = None, columns: Sequence[str] | None = None) -> pandas.DataFrame:
        """A row per clip: length, size, caption, metadata, and each stream's bytes, mean, std, min and max.

        `where` is a SQL expression over those columns. Naming `columns` fetches less from a large store.
        """
        names = None if columns is None else stream_list(columns, "columns", {})
        return self._table.select(names, where).to_pandas()

    def stats(self, stream: str, where: str | None = None) -> pandas.DataFrame:
        """A row per channel: the mean, std, min, max and count of the stream's finite values. No chunk is read."""
        from latentstore.store.stats import stream_stats

        return stream_stats(self._catalog, self._slot(stream), None if where is None else self._table.matches(where))

    def read_static(
        self, stream: str, ids: Iterable[str] | None = None, *, where: str | None = None
    ) -> dict[str, np.ndarray]:
        """A static stream of many clips, stacked, under the keys that `clip.read` gives.

        The rows follow `ids`; or, by default, those of `store.table(where)`. Every one of the clips must have it.
        """
        slot = self._slot(stream)
        if ids is None:
            positions: Sequence[Any] = (
                range(len(self)) if where is None else np.flatnonzero(self._table.matches(where)).tolist()
            )
        elif where is not None:
            raise UsageError("ids and where both choose clips; pass one of them")
        else:
            ids = [ids] if isinstance(ids, str) else list(ids)
            positions = self._positions_of(ids)
            if None in positions:
                self[ids[positions.index(None)]]  # This raises the usual error.
        return read_static(self._catalog, self._reader, slot, [self._catalog.row_at(at) for at in positions])

    def __repr__(self) -> str:
        from latentstore.explore.reprs import store_text

        return store_text(self)

    def _repr_html_(self) -> str:
        from latentstore.explore.reprs import store_html

        return store_html(self)

    # For the layers above, through `internals`.

    @property
    def _table(self) -> ClipTable:
        return ClipTable(self._catalog)

    def _at_version(self, version: int | str | None) -> Store:
        """The same store, options and cache at another version."""
        return Store(self._catalog.at(find_version(self._catalog.location, version)), self._cache)

    def _clip_at(self, position: int) -> Clip:
        return Clip(self._catalog, self._reader, self._catalog.row_at(position))

    def _positions_of(self, ids: Sequence[Any]) -> list[Any]:
        """None for an id that is not here."""
        texts = pa.array([each if isinstance(each, str) else None for each in ids], pa.large_string())
        return pc.index_in(texts, self._catalog.column("id").combine_chunks()).to_pylist()

    def _slot(self, stream: str) -> Slot:
        slots = self._catalog.schema.streams
        if not isinstance(stream, str) or stream not in slots:
            raise NotFoundError(f"{self.url} has no stream {stream!r}; {choices(stream, slots)}")
        return slots[stream]

    def _find(self, clip_id: object) -> CatalogRow | None:
        row = self._catalog.find(clip_id) if isinstance(clip_id, str) else None
        return None if row is None or self._catalog.is_deleted(row) else row


StoreLike = Store | str | os.PathLike[str]
