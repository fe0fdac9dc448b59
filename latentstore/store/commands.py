"""`latentstore.tag`, `remove` and `verify`, and `compact`: the upkeep commands as Python calls."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from latentstore.errors import UsageError
from latentstore.format.commit import Committer
from latentstore.format.log import latest_version
from latentstore.storage.location import Location
from latentstore.storage.sizes import format_size
from latentstore.store.store import Store, StoreLike, open
from latentstore.store.upkeep import drop as dropping
from latentstore.store.upkeep import remove as removing
from latentstore.store.upkeep import verify as verifying
from latentstore.store.upkeep.tags import delete_tag, set_tag

Progress = Callable[[int, int], object]  # told the clips done, and their total
_SHOWN = 10


def opened(store: StoreLike, storage_options: Mapping[str, Any] | None) -> Store:
    if not isinstance(store, Store):
        return open(store, storage_options=storage_options)
    if storage_options:
        raise UsageError("an open store has its storage options already; pass them to `open`, or pass a URL here")
    return store


def check_progress(progress: object) -> None:
    """Before any work. `ingest` takes a flag of this name."""
    if progress and not callable(progress):
        raise UsageError(
            f"progress = {progress!r:.80} is not a function; pass one that takes (done, total), like print"
        )


def tag(
    store: StoreLike,
    name: str | None = None,
    version: int | str | None = None,
    *,
    force: bool = False,
    delete: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> dict[str, int]:
    """Name a version, which also keeps it from `gc`. Returns `{name: number}`; with no `name`, every tag.

    `version` is by default that of an open store, or a URL's latest. `force` moves a tag that exists.
    """
    if delete and (name is None or version is not None):
        raise UsageError("--delete takes a tag's name and no version")
    if name is None and version is not None:
        raise UsageError("a version is given, and no name for it; pass one")
    if not isinstance(name, str | None):
        raise UsageError(f"tag {name!r:.80} is not a string; pass a name such as 'run-17'")
    seen = opened(store, storage_options)
    location = seen._catalog.location
    if name is None:
        return dict(sorted(latest_version(location).tags.items()))
    if delete:
        return {name: delete_tag(location, name)}
    return {name: set_tag(location, name, seen.version if version is None else version, force)}


@dataclass(frozen=True, repr=False)
class Removed:
    """What `remove` did or, in a dry run, would do. `refused` gives the reason for each clip that stays."""

    dry_run: bool
    removed: list[str]
    refused: dict[str, str]

    def __repr__(self) -> str:
        ids = ", ".join([*map(repr, self.removed[:_SHOWN]), *["..."] * (len(self.removed) > _SHOWN)])
        head = f"{'Would remove' if self.dry_run else 'Removed'} {len(self.removed):,} clip(s){ids and ': '}{ids}"
        return listing(head, [f"clip {clip_id!r} stays: {reason}" for clip_id, reason in self.refused.items()])


def remove(
    store: StoreLike,
    ids: str | Iterable[str] | None = None,
    *,
    where: str | None = None,
    dry_run: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Removed:
    """Remove the clips with these ids, all of which must exist, or those that match the SQL in `where`.

    Earlier versions keep them until `gc` collects those. A clip that has changed since `store` was opened stays.
    """
    seen = opened(store, storage_options)
    chosen = removing.choose(seen, ids, where)
    refused = {} if dry_run else removing.remove(seen, chosen)
    return Removed(dry_run, [clip_id for clip_id in chosen if clip_id not in refused], refused)


@dataclass(frozen=True, repr=False)
class Verified(verifying.Verdict):
    """What `verify` found. `damage` is empty if all is well; each item has `clip`, `stream`, `key` and `cause`."""

    deep: bool
    dropped: int  # streams
    refused: dict[str, str]  # the reason for each damaged clip that `drop` left as it is

    def __repr__(self) -> str:
        clips = len({item.clip for item in self.damage})
        head = (
            f"Version {self.version}: checked the {'checksums' if self.deep else 'sizes'} of {self.streams:,} "
            f"stream(s) ({format_size(self.nbytes)}) in {self.clips:,} clip(s); "
            + (f"found damage in {clips:,}" if clips else "found no damage")
            + (f"; dropped {self.dropped:,} stream(s)" if self.dropped else "")
        )
        stays = [f"clip {clip_id!r} is left as it is: {reason}" for clip_id, reason in self.refused.items()]
        return listing(head, [*stays, *(f"clip {item.clip!r}: {item.key} {item.cause}" for item in self.damage)])


def verify(
    store: StoreLike,
    *,
    deep: bool = False,
    drop: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> Verified:
    """Check that every object is there at its right size; with `deep`, read every byte and check every checksum.

    `drop` takes damaged streams out of their clips, for ingest to make again. `progress` is called with the number of
    clips done and their total.
    """
    check_progress(progress)
    catalog, done = opened(store, storage_options)._catalog, 0

    def advance(clips: int) -> None:
        nonlocal done
        done += clips
        if progress:
            progress(done, len(catalog))

    verdict = verifying.verify(catalog, deep, advance)
    refused = dropping.drop(catalog, verdict.damage) if drop else {}
    dropped = sum(item.stream is not None and item.clip not in refused for item in verdict.damage) if drop else 0
    return Verified(**vars(verdict), deep=deep, dropped=dropped, refused=refused)


def compact(location: Location) -> tuple[int, int, int]:
    """Merge the catalog's segments. Returns how many there were, how many there are, and the files replaced."""
    with Committer(location) as committer:
        before, replaced = len(committer.catalog.segments), committer.compact()
        return before, len(committer.catalog.segments), replaced


def listing(head: str, lines: list[str]) -> str:
    """A result as it prints: one line, and the first of its details."""
    more = [f"and {len(lines) - _SHOWN:,} more"] * (len(lines) > _SHOWN)
    return "\n  ".join([head, *lines[:_SHOWN], *more])
