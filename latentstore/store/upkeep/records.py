"""Every clip's whole record, read from the segments themselves rather than from this machine's copy of them."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from latentstore.format import rows
from latentstore.format.catalog import Catalog
from latentstore.format.records import ClipRecord

_STREAM_FIELDS = (*rows.READ_FIELDS, *rows.FIGURE_FIELDS)


def newest_by_segment(catalog: Catalog) -> list[np.ndarray]:
    """For each segment, its rows that are their clip's newest, tombstones included."""
    newest = catalog.newest_rows()
    owners, numbers = newest["segment"].to_numpy(), newest["row"].to_numpy()
    return [numbers[owners == at] for at in range(len(catalog.segments))]


def newest_records(catalog: Catalog) -> Iterator[ClipRecord]:
    """Clips and tombstones, in no useful order. One segment is in memory at a time."""
    columns, slots = rows.column_types(catalog.schema), catalog.schema.slots
    for segment, numbers in zip(catalog.segments, newest_by_segment(catalog), strict=True):
        for batch in segment.read(columns).take(numbers).to_batches(1024):
            for row in batch.to_pylist():
                streams = (rows.stream_from_values(s, [row[s.column(f)] for f in _STREAM_FIELDS]) for s in slots)
                yield rows.clip_from_values({key: row[key] for key in rows.CLIP_COLUMNS}, list(filter(None, streams)))
