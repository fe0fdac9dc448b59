"""Every clip's whole record, read from the segments themselves rather than from this machine's copy of them."""

from __future__ import annotations

from collections.abc import Iterator

from latentstore.format import rows
from latentstore.format.catalog import Catalog
from latentstore.format.records import ClipRecord

_STREAM_FIELDS = (*rows.READ_FIELDS, *rows.FIGURE_FIELDS)


def newest_records(catalog: Catalog) -> Iterator[ClipRecord]:
    """Clips and tombstones, in no useful order. One segment is in memory at a time."""
    columns, slots = rows.column_types(catalog.schema), catalog.schema.slots
    for segment, numbers in zip(catalog.segments, catalog.newest_by_segment(), strict=True):
        for batch in segment.read(columns).take(numbers).to_batches(1024):
            for row in batch.to_pylist():
                streams = (rows.stream_from_values(s, [row[s.column(f)] for f in _STREAM_FIELDS]) for s in slots)
                yield rows.clip_from_values({key: row[key] for key in rows.CLIP_COLUMNS}, list(filter(None, streams)))
