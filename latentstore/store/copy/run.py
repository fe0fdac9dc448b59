"""`latentstore.copy`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from latentstore.errors import ConflictError, CorruptDataError, LatentStoreError, UsageError
from latentstore.format.catalog import Catalog
from latentstore.format.commit import create_store
from latentstore.format.log import Version, latest_version, raise_if_collected
from latentstore.format.nodes import find_root
from latentstore.format.records import ClipRecord, StreamRecord
from latentstore.format.shards import Put
from latentstore.storage.fanout import map_ahead
from latentstore.storage.location import Location
from latentstore.storage.sizes import format_size
from latentstore.storage.urls import parse_url
from latentstore.store.commands import Progress, check_progress, listing, opened
from latentstore.store.copy import origin
from latentstore.store.copy.objects import THREADS, Mover
from latentstore.store.copy.selection import SourceClips, check_encoder, check_ids, joint_recipe, joint_schema, select
from latentstore.store.names import stream_list
from latentstore.store.store import Store, StoreLike
from latentstore.store.write.clip_write import ORIGIN, ClipWrite, carried_facts
from latentstore.store.write.commit_queue import CommitQueue

_AHEAD = 512  # clips; so that a long one does not hold up those after it


@dataclass(repr=False)
class Copied:
    """What `copy` did. `refused` gives the reason for each clip that it could not copy."""

    copied: int = 0
    skipped: int = 0  # up to date already
    nbytes: int = 0  # of the copied clips' own streams; shared ones are not counted
    refused: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    version: int = 0

    def __repr__(self) -> str:
        counts = f"{self.copied:,} copied ({format_size(self.nbytes)}), {self.skipped:,} up to date"
        reasons = [f"clip {clip_id!r}: {reason}" for clip_id, reason in self.refused.items()]
        return listing(f"Version {self.version}: {counts}, {len(self.refused):,} refused", [*self.notes, *reasons])


def copy(
    sources: StoreLike | Iterable[StoreLike],
    dest: str | os.PathLike[str],
    *,
    where: str | None = None,
    streams: str | Iterable[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> Copied:
    """Copy the clips of one or several stores into `dest`, which is made if the folder is new or empty.

    Nothing is decoded, and every checksum is checked. Run again, it copies only what is new or has changed. Clashing
    ids, encoders or column types raise `ConflictError` before anything is written.

    Args:
        sources: URLs or open stores. Open one to give it a version, or storage options of its own.
        where: SQL over the clip table. By default all clips are copied.
        streams: By default all.
        storage_options: For `dest`, and for source URLs of its protocol (of any one, if `dest` is a local path).
        progress: Called with the number of clips done and their total.
    """
    check_progress(progress)
    names = None if streams is None else stream_list(streams)
    if names == []:
        raise UsageError("streams is empty; name at least one, or leave it out to copy all")
    if isinstance(dest, Store):
        raise UsageError("dest is an open store, which stays at its version; pass its URL")
    location = Location(dest, storage_options)
    selections = select(_catalogs(sources, dest, location.storage_options), where, names)
    before = Catalog(location, latest_version(location) if find_root(location) else Version(""))
    if any((_place(each.catalog), each.catalog.version) == (_place(before), before.version) for each in selections):
        raise UsageError(f"{location.url} is both a source and the destination, which comes last; choose another")
    copies, schema = check_ids(selections, before), joint_schema(selections, before)
    recipe, notes = joint_recipe(selections, before, copies)
    result = Copied(notes=[*(note for selection in selections for note in selection.notes), *notes])

    create_store(location)
    with CommitQueue(location, "copy", recipe=recipe) as queue:
        queue.claim()
        queue.add_columns(schema.columns)
        _CopyRun(queue, before, result, progress).run(selections)
        queue.record_recipe()
        queue.promote()
        result.version = queue.catalog.version.number
    return result


def _place(catalog: Catalog) -> str:
    location = catalog.location
    return os.path.realpath(location.local_path) if location.local_path else location.url


def _catalogs(sources: Any, dest: str | os.PathLike[str], options: Mapping[str, Any]) -> list[Catalog]:
    lone = isinstance(sources, str | os.PathLike | Store) or not isinstance(sources, Iterable)
    given = [sources] if lone else list(sources)
    if not given:
        raise UsageError("there is no store to copy from; give at least one")
    urls = [dest, *(source for source in given if not isinstance(source, Store))]
    meant = next((protocol for url in urls if (protocol := parse_url(url).protocol)), "s3")
    options = {"only_for": meant, **options}
    return [opened(source, None if isinstance(source, Store) else options)._catalog for source in given]


class _Job(NamedTuple):
    source: Catalog
    clip: ClipRecord
    previous: ClipRecord | None
    moved: Sequence[StreamRecord]
    kept: Sequence[StreamRecord]


class _CopyRun:
    """Each write follows the clip as `before` has it, since that is what was checked."""

    def __init__(self, queue: CommitQueue, before: Catalog, result: Copied, progress: Progress | None) -> None:
        self._queue, self._before, self._result, self._progress = queue, before, result, progress
        self._mover = Mover()
        self._sent: dict[str, int] = {}  # bytes, by the id of a clip that waits for its commit
        self._done = self._total = 0

    def run(self, selections: Sequence[SourceClips]) -> None:
        self._total = sum(len(selection.positions) for selection in selections)
        jobs = (job for selection in selections for job in self._jobs(selection))
        try:
            # The mover closes first, so that clips under way end at once.
            with (
                contextlib.closing(map_ahead(self._write, jobs, THREADS, _AHEAD)) as ended,
                contextlib.closing(self._mover),
            ):
                for job, outcome in ended:
                    self._take(job, outcome)
        except BaseException:
            with contextlib.suppress(LatentStoreError):
                self._queue.commit()  # So that the next run need not copy these again.
            raise
        self._commit()

    def _jobs(self, selection: SourceClips) -> Iterator[_Job]:
        slots = selection.catalog.schema.streams
        for clip in selection.clips():
            previous = self._before.record(clip.id)
            try:
                work = origin.work(clip, selection.slots, previous)
                for stream in work[0] if work else ():
                    check_encoder(slots[stream.name], selection.url, self._before.schema, self._queue.location.url)
            except ConflictError as error:
                self._result.refused[clip.id] = str(error)
            else:
                if work:
                    yield _Job(selection.catalog, clip, previous, *work)
                    continue
                self._result.skipped += 1
            self._advance()

    def _write(self, job: _Job) -> tuple[_Job, ClipRecord | str]:
        """On a thread: the clip's new record, or why there is none."""
        source, clip, objects = job.source.location, job.clip, self._queue.objects
        draft = ClipWrite(objects, clip.id, job.previous)

        def shared(stream: StreamRecord) -> StreamRecord:
            def write(put: Put, group: str) -> tuple[StreamRecord, dict[str, Any]]:
                moving = self._mover.start(source, stream, put, group)
                return moving.record, moving.wait()

            return objects.copied_static(stream, write)

        try:
            own = [
                self._mover.start(source, s, objects.location.put, draft.group) for s in job.moved if not s.spec.static
            ]
            streams = [*job.kept, *(shared(stream) for stream in job.moved if stream.spec.static)]
            for moving in own:
                draft.include(moving.wait())
                streams.append(moving.record)
        except CorruptDataError as error:
            raise_if_collected(source, job.source.version.number)
            return job, f"{error}; mend the source, beginning with `latentstore verify --deep --drop`"
        order = [stream.name for stream in clip.streams]
        streams.sort(key=lambda stream: order.index(stream.name))
        sources = {**clip.sources, ORIGIN: origin.note(job.source.version, clip, streams)}
        return job, draft.finish(clip.fps, clip.num_frames, streams, **carried_facts(clip) | {"sources": sources})

    def _take(self, job: _Job, outcome: ClipRecord | str) -> None:
        try:
            if isinstance(outcome, str):
                raise ConflictError(outcome)
            self._queue.add(outcome)
            self._sent[outcome.id] = sum(stream.nbytes for stream in job.moved if not stream.spec.static)
        except ConflictError as error:
            self._result.refused[job.clip.id] = str(error)
        if self._queue.is_due:
            self._commit()
        self._advance()

    def _commit(self) -> None:
        refused, sent, self._sent = self._queue.settle(), self._sent, {}
        self._result.refused |= refused
        self._result.copied += len(sent) - len(refused)
        self._result.nbytes += sum(nbytes for clip_id, nbytes in sent.items() if clip_id not in refused)

    def _advance(self) -> None:
        self._done += 1
        if self._progress:
            self._progress(self._done, self._total)
