"""Reading many entries of the log."""

from __future__ import annotations

import datetime
from collections.abc import Iterable, Iterator
from typing import Any

from latentstore.format.log import Version, latest_version, surviving_version
from latentstore.storage.fanout import fan_out
from latentstore.storage.location import Location
from latentstore.store.upkeep.batches import batched


def versions(location: Location, numbers: Iterable[int]) -> Iterator[tuple[int, Version | None]]:
    """Each number, in the order given, with its entry; None if that is missing or damaged."""
    for batch in batched(numbers, 64):
        yield from zip(batch, fan_out(lambda number: surviving_version(location, number), batch), strict=True)


def log_entries(location: Location, limit: int | None) -> tuple[int, Iterator[dict[str, Any]]]:
    """How many versions there are, and what the last `limit` did, as JSON values, the latest first."""
    head = latest_version(location)
    numbers = range(head.number, -1, -1)[:limit]
    return head.number + 1, (
        {
            "version": number,
            "time": entry and datetime.datetime.fromtimestamp(entry.time, datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
            "action": entry.action if entry else "(entry lost)",
            "clips": entry and entry.clips,
            "summary": entry.summary if entry else {},
            "tags": sorted(name for name, tagged in head.tags.items() if tagged == number),
            "collected": head.is_collected(number),
        }
        for number, entry in versions(location, numbers)
    )
