"""Finished writes on their way into the catalog: admitted to the schema, committed in batches, compacted, promoted."""

from __future__ import annotations

import collections
import dataclasses
import time
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from latentstore.errors import ConflictError
from latentstore.format import paths
from latentstore.format.catalog import Catalog
from latentstore.format.commit import COMMIT_CLIPS, COMMIT_SECONDS, Committer
from latentstore.format.log import Version
from latentstore.format.records import ClipRecord
from latentstore.storage.fanout import fan_out
from latentstore.storage.location import Location
from latentstore.store.write.past_packs import past_packs
from latentstore.store.write.shared_objects import SharedObjects

COLUMN_VALUES = {"bool": True, "int": 0, "float": 0.0, "text": ""}  # one of each type


class CommitQueue:
    """One writer's way into an existing store. Not thread-safe. Closing it commits nothing.

    `action` and `recipe` go into the log with each commit. `replace` names the streams whose encoder may change.
    A batch is due half a minute after the last commit; or, if the caller `polls`, after the batch's first write.
    """

    def __init__(
        self,
        location: Location,
        action: str = "write",
        *,
        replace: Collection[str] = (),
        recipe: Mapping[str, Any] | None = None,
        polls: bool = False,
    ) -> None:
        self.location, self.replace = location, frozenset(replace)
        self._action, self._recipe, self._polls = action, recipe, polls
        self._committer = Committer(location, replace)
        self.objects = SharedObjects(self.catalog)  # for each `ClipWrite`
        self.schema = self._reserved = self.catalog.schema  # with room for the writes that wait
        self.uncommitted: dict[str, ClipRecord] = {}  # each id's newest; always this one dict
        self._waiting: list[ClipRecord] = []
        self._bases: dict[str, ClipRecord] = {}  # by id, what the first of those follows
        self._since = time.monotonic()

    def __enter__(self) -> CommitQueue:
        return self

    def __exit__(self, *_: object) -> None:
        self._committer.close()

    @property
    def catalog(self) -> Catalog:
        """The latest version seen."""
        return self._committer.catalog

    @property
    def is_due(self) -> bool:
        waiting = len(self._waiting)
        return waiting >= COMMIT_CLIPS or (waiting > 0 and time.monotonic() - self._since >= COMMIT_SECONDS)

    def claim(self) -> None:
        """Call before writing any data: where storage cannot order commits, this refuses a second writer."""
        self._committer.claim()
        if not self._waiting:
            self.schema, self.objects.catalog = self.catalog.schema, self.catalog

    def newest(self, clip_id: str) -> ClipRecord | None:
        """The write, committed or not, that this clip's next one follows."""
        return self.uncommitted.get(clip_id) or self.catalog.record(clip_id)

    def reserve(self, meta: Mapping[str, Any]) -> None:
        """Before work on a clip: raise `ConflictError` if its metadata clashes with the store's or another's."""
        self._reserved = self._reserved.with_meta(meta)

    def add_columns(self, columns: Mapping[str, str]) -> None:
        """Before any write: give metadata columns their types, which would otherwise go by the first value to come."""

        def change(catalog: Catalog) -> Version | None:
            schema = catalog.schema.with_meta({key: COLUMN_VALUES[kind] for key, kind in columns.items()})
            return None if schema is catalog.schema else dataclasses.replace(catalog.version, schema=schema)

        self._committer.publish(self._action, change)
        self.schema, self.objects.catalog = self.catalog.schema, self.catalog

    def add(self, record: ClipRecord, base: ClipRecord | None = None) -> None:
        """Queue a finished write. One that does not fit the schema is withdrawn, with a `ConflictError`.

        Given `base`, the write that it follows, it is committed even if the clip is packed first.
        """
        try:
            self.schema = self._committer.admit(self.schema, record)
        except ConflictError:
            self.withdraw([record])
            raise
        if self._polls and not self._waiting:
            self._since = time.monotonic()
        if base and record.id not in self.uncommitted:
            self._bases[record.id] = base
        self._waiting.append(record)
        self.uncommitted[record.id] = record

    def commit(self) -> dict[str, str]:
        """Make what waits visible, and return the reason for each clip left out. After an error, it all still waits."""
        refused = self._committer.commit(self._waiting, self._action, self._recipe) if self._waiting else {}
        while self._follow_packs(refused):
            refused = self._committer.commit(self._waiting, self._action, self._recipe)
        self._waiting, self._bases, self._since = [], {}, time.monotonic()
        self.uncommitted.clear()
        self.schema, self.objects.catalog = self.catalog.schema, self.catalog
        return refused

    def _follow_packs(self, refused: Collection[str]) -> bool:
        """Put the writes that only a pack has overtaken behind it. Returns whether there are any."""
        waiting = collections.defaultdict(list)
        for record in self._waiting:
            waiting[record.id].append(record)
        found = {each: now for each in refused if each in self._bases and (now := self.catalog.record(each))}
        made = fan_out(lambda each: past_packs(self.objects, waiting[each], self._bases[each], found[each]), found)
        moved = {each: writes for each, writes in zip(found, made, strict=True) if writes}
        for each, writes in moved.items():
            self._bases[each], self.uncommitted[each] = found[each], writes[-1]
        if moved:
            self._waiting = [record for each in refused for record in moved.get(each, waiting[each])]
        return bool(moved)

    def tidy(self) -> None:
        """After a commit: merge the catalog's segments if that is due."""
        self._committer.compact(only_if_due=True)
        self.objects.catalog = self.catalog

    def settle(self) -> dict[str, str]:
        """`commit` and `tidy`, withdrawing what is refused. For writers that write each clip once."""
        batch = self._waiting
        refused = self.commit()
        self.withdraw(record for record in batch if record.id in refused)
        self.tidy()
        return refused

    def commit_all(self, records: Iterable[ClipRecord]) -> dict[str, str]:
        """Commit one write each of many clips, as they come. Returns the reason for each that is left out."""
        refused: dict[str, str] = {}
        for record in records:
            try:
                self.add(record)
            except ConflictError as error:
                refused[record.id] = str(error)
            if self.is_due:
                refused |= self.settle()
        return refused | self.settle()

    def withdraw(self, records: Iterable[ClipRecord]) -> None:
        """Unfinish writes that will never be committed, or `repair` might take them for ones that counted."""
        self.location.delete(f"{record.group}/{paths.METADATA}" for record in records)

    def record_recipe(self) -> None:
        """Make the recipe the store's even if no clip was committed."""
        self._committer.commit([], self._action, self._recipe)

    def promote(self) -> dict[str, int]:
        """At the end: switch readers to each complete replacement. Returns how many clips the others still lack."""
        return self._committer.promote()
