"""Reading many entries of the log."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from latentstore.format.log import Version, surviving_version
from latentstore.storage.fanout import fan_out
from latentstore.storage.location import Location
from latentstore.store.upkeep.batches import batched


def versions(location: Location, numbers: Iterable[int]) -> Iterator[tuple[int, Version | None]]:
    """Each number, in the order given, with its entry; None if that is missing or damaged."""
    for batch in batched(numbers, 64):
        yield from zip(batch, fan_out(lambda number: surviving_version(location, number), batch), strict=True)
