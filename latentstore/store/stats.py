"""A stream's per-channel statistics over many clips, from the sums kept when each was written."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np
import pandas as pd

from latentstore.errors import CorruptDataError, NotFoundError, UsageError
from latentstore.format import moments, paths
from latentstore.format.catalog import Catalog
from latentstore.format.chunks import CHECKSUM_BYTES, is_intact
from latentstore.format.log import raise_if_collected
from latentstore.format.schema import Slot
from latentstore.storage.fanout import fan_out

_BATCH = 256


def stream_stats(catalog: Catalog, slot: Slot, chosen: np.ndarray | None) -> pd.DataFrame:
    """`chosen` is a bool per position, or None for all clips."""
    total: list[np.ndarray] = []
    packed = _packed_moments(catalog, slot, chosen)
    while batch := [moments.unpack_moments(item) for item in itertools.islice(packed, _BATCH)]:
        if len(widths := {item.shape[1] for item in (*total, *batch)}) > 1:
            raise UsageError(
                f"stream {slot.name!r} has {' or '.join(map(str, sorted(widths)))} channels, depending on the clip; "
                "choose clips of one kind with where="
            )
        total = [moments.pool(np.stack([*total, *batch]))]
    if not total:
        raise UsageError(f"no chosen clip has stream {slot.name!r}; loosen where=")
    count, mean, variance, low, high = total[0]
    table = pd.DataFrame({"mean": mean, "std": np.sqrt(variance), "min": low, "max": high})
    table[count == 0] = np.nan
    return table.assign(count=count.round().astype(np.int64)).rename_axis("channel")


def _packed_moments(catalog: Catalog, slot: Slot, chosen: np.ndarray | None) -> Iterator[bytes]:
    present = catalog.column(slot.column("bytes")).is_valid().to_numpy()
    positions = np.flatnonzero(present if chosen is None else present & chosen)
    column = catalog.column(slot.column("moments"))

    def beside_array(position: int) -> bytes:
        row = catalog.row_at(position)
        stream = catalog.stream(row, slot)
        assert stream is not None
        key = paths.moments_key(stream.path())
        try:
            if is_intact(np.frombuffer(data := catalog.location.get(key), np.uint8)):
                return data[:-CHECKSUM_BYTES]
        except NotFoundError:
            raise_if_collected(catalog.location, catalog.version.number)
        raise CorruptDataError(
            f"clip {catalog.timing(row)[0]!r}, stream {slot.name!r}: {catalog.location.url_of(key)} is missing or "
            "damaged; `latentstore verify --deep` lists the damage and says how to redo it"
        )

    for at in range(0, len(positions), _BATCH):
        batch = positions[at : at + _BATCH]
        held = column.take(batch).to_pylist()
        yield from filter(None, held)
        yield from fan_out(beside_array, [position for position, item in zip(batch, held, strict=True) if not item])
