"""One write of one clip, from its first row to the record that a commit takes."""

from __future__ import annotations

import dataclasses
import math
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any

from latentstore.errors import UsageError
from latentstore.format import paths
from latentstore.format.nodes import clip_attributes
from latentstore.format.packs import with_whole_packs
from latentstore.format.records import ClipRecord, StreamRecord
from latentstore.storage.fanout import fan_out
from latentstore.store.names import check_id
from latentstore.store.write.shared_objects import SharedObjects
from latentstore.store.write.sink import Encoding, StreamSink
from latentstore.timeline import HEADS, MAIN, Timing

ORIGIN = "origin"  # the section of a copied clip's `sources` that says where it came from
_SPARE_SECONDS = Fraction(1, 4)  # Audio codecs pad, and centred features add a row.


def check_rows(name: str, timing: Timing, rows: Mapping[str, int], num_frames: int, fps: Fraction) -> None:
    """Refuse a stream whose length does not fit the clip: its windows would be out of step."""
    if timing.length and timing.first_frames[-1] + timing.length > num_frames:
        raise UsageError(
            f"stream {name!r}: the segment at {timing.first_frames[-1]} runs past the clip's {num_frames} frames"
        )
    spare = math.ceil(max(_SPARE_SECONDS, 1 / fps) * timing.hz) if timing.hz else 0
    for part, needed in timing.rows(num_frames, fps, HEADS in rows).items():
        if not needed <= rows.get(part, 0) <= needed + spare:
            raise UsageError(
                f"stream {name!r} has {rows.get(part, 0)} rows{part and f' of {part}'}, but {num_frames} frames at "
                f"{fps} fps with {timing} need {needed}; check the timing, or cut or pad the array (time comes first)"
            )


def check_paths(streams: Iterable[tuple[str, Iterable[str], str]]) -> None:
    """Refuse arrays, given as name, parts and codec, that would share a folder, also where case is ignored."""
    owners: dict[str, str] = {}
    for name, parts, codec in streams:
        arrays = [paths.array_name(name, part, codec).lower() for part in parts]
        for path in arrays:
            if owners.setdefault(path, name) != name:
                raise UsageError(f"streams {owners[path]!r} and {name!r} would both be stored as {path!r}; rename one")
    if paths.VIDEO in owners and any("/" in path for path in owners):
        raise UsageError(f"a lossless stream named {owners[paths.VIDEO]!r} cannot go beside lossy frames; rename it")


def carried_facts(clip: ClipRecord) -> dict[str, Any]:
    """What `ClipWrite.finish` needs, beside a rate, a length and streams, to describe the same clip."""
    return {name: getattr(clip, name) for name in ("valid_frames", "height", "width", "loudness_db", "meta", "sources")}


class ClipWrite:
    """Nothing here is visible until the finished record is committed. An abandoned draft is left for `gc`."""

    def __init__(self, objects: SharedObjects, clip_id: str, previous: ClipRecord | None, afresh: bool = False) -> None:
        """`afresh` says that this is another clip under the same id, which the annotations of the last do not fit."""
        self._objects, self._previous = objects, previous
        generation, follows = (previous.generation + 1, previous.write) if previous else (1, None)
        born = 0 if previous is None else generation if afresh or previous.deleted else previous.born
        self._record = ClipRecord(check_id(clip_id), os.urandom(10).hex(), generation, follows, time.time(), born=born)
        self._sinks: list[StreamSink] = []
        self._finished: dict[StreamSink, StreamRecord] = {}
        self._documents: dict[str, Any] = {}

    @property
    def group(self) -> str:
        """The folder of this write's objects."""
        return self._record.group

    def open(self, name: str, timing: Timing, encoding: Encoding) -> StreamSink:
        """Begin a stream that is not static."""
        self._sinks.append(StreamSink(self._objects.location.put, self._record.group, name, timing, encoding))
        return self._sinks[-1]

    def include(self, documents: Mapping[str, Any]) -> None:
        """Take in the metadata, by path in the group, of arrays that were put there whole."""
        self._documents |= documents

    def finish_stream(self, name: str, fps: Fraction, num_frames: int) -> StreamRecord | None:
        """Complete one stream ahead of the others, so that it can be read. None if it was not opened."""
        records = self._finish([sink for sink in self._sinks if sink.name == name], fps, num_frames)
        return records[0] if records else None

    def _finish(self, sinks: Sequence[StreamSink], fps: Fraction, num_frames: int) -> list[StreamRecord]:
        unfinished = [sink for sink in sinks if sink not in self._finished]
        for sink in unfinished:
            check_rows(sink.name, sink.timing, sink.rows, num_frames, fps)
            for part in (MAIN, *sink.timing.rows(num_frames, fps, False)):
                sink.ensure(part)
        check_paths((sink.name, sink.rows, sink.encoding.codec) for sink in self._sinks)
        self._finished |= zip(unfinished, fan_out(StreamSink.finish, unfinished), strict=True)
        return [self._finished[sink] for sink in sinks]

    def finish(self, fps: Fraction, num_frames: int, others: Sequence[StreamRecord] = (), **facts: Any) -> ClipRecord:
        """Complete the write. `others` are static streams and those carried over; `facts` are `ClipRecord` fields."""
        streams = (*self._finish(self._sinks, fps, num_frames), *with_whole_packs(others))
        facts = {"valid_frames": num_frames} | facts
        old = self._previous
        if old and ORIGIN in old.sources and any(not stream.new for stream in others):
            # A write that keeps some of a copied clip's streams is still that clip.
            facts["sources"] = {ORIGIN: old.sources[ORIGIN], **facts.get("sources", {})}
        return self._close(fps=fps, num_frames=num_frames, streams=streams, **facts)

    def revise(self, others: Sequence[StreamRecord], **facts: Any) -> ClipRecord:
        """As `finish`, keeping the previous write's rate, length and whatever `facts` leave out."""
        old = self._previous
        assert old is not None and not old.deleted
        return self.finish(old.fps, old.num_frames, others, **carried_facts(old) | facts)

    def tombstone(self) -> ClipRecord:
        """A write that removes the clip. It is an object like any other, so that `repair` finds it."""
        return self._close(deleted=True)

    def _close(self, **fields: Any) -> ClipRecord:
        record = dataclasses.replace(self._record, **fields)
        arrays = {path: document for sink in self._sinks for path, document in sink.documents.items()}
        self._objects.finish_group(record.group, clip_attributes(record), self._documents | arrays)
        return record
