"""What the layers above may take from a `Store` or a `Clip`, beyond what users may. Their other members are private."""

from __future__ import annotations

from latentstore.format.catalog import Catalog
from latentstore.store.clip import Clip
from latentstore.store.reader import Reader
from latentstore.store.store import Store
from latentstore.store.table import ClipTable

at_version = Store._at_version
clip_at = Store._clip_at
positions_of = Store._positions_of
slot_of = Store._slot

find_record = Clip._find
record_of = Clip._record
records_of = Clip._chosen
plan_stream = Clip._plan_stream


def catalog_of(owner: Store | Clip) -> Catalog:
    return owner._catalog


def reader_of(owner: Store | Clip) -> Reader:
    return owner._reader


def table_of(store: Store) -> ClipTable:
    return store._table


def with_catalog(store: Store, catalog: Catalog) -> Store:
    """Another version, read through the same cache."""
    return Store(catalog, store._cache)
