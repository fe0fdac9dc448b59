"""Which versions `gc` keeps. Sets of versions are sorted half-open runs, as in `Version.collected`."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Iterator

from latentstore.format.log import Version, surviving_version
from latentstore.storage.location import Location

Runs = tuple[tuple[int, int], ...]


def current_at(location: Location, head: Version, moment: float) -> int:
    """The version that was the latest at `moment`, or 0 if there was none yet. Times in the log never fall."""

    def made_later(number: int) -> bool:
        # A lost entry was made no later than the next, and going by that keeps more rather than less.
        entries = (surviving_version(location, later) for later in range(number, head.number))
        return next(filter(None, entries), head).time > moment

    return max(0, bisect.bisect_left(range(head.number + 1), True, key=made_later) - 1)


def collected_before(head: Version, oldest: int) -> Runs:
    """What is collected once every untagged version before `oldest` is."""
    tagged = _joined((number, number + 1) for number in head.tags.values())
    return _joined([*head.collected, *_gaps(tagged, oldest)])


def kept_numbers(collected: Runs, latest: int) -> Iterator[int]:
    return (number for run in _gaps(collected, latest + 1) for number in range(*run))


def size(runs: Runs) -> int:
    return sum(stop - first for first, stop in runs)


def _gaps(runs: Runs, end: int) -> Iterator[tuple[int, int]]:
    at = 0
    for first, stop in (*runs, (end, end)):
        if at < min(first, end):
            yield at, min(first, end)
        at = stop


def _joined(runs: Iterable[tuple[int, int]]) -> Runs:
    joined: list[tuple[int, int]] = []
    for first, stop in sorted(runs):
        if joined and first <= joined[-1][1]:
            first, earlier = joined.pop()
            stop = max(stop, earlier)
        joined.append((first, stop))
    return tuple(joined)
