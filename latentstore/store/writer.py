"""Writing clips from your own arrays or tensors."""

from __future__ import annotations

import logging
import os
import threading
import warnings
import weakref
from collections.abc import Collection, Iterable, Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from latentstore.errors import ConflictError, LatentStoreWarning, NotFoundError, UsageError
from latentstore.format.commit import create_store
from latentstore.format.provenance import compact_json, encoder_id
from latentstore.format.records import ClipRecord, StreamRecord
from latentstore.format.schema import Schema, column_type
from latentstore.storage.location import Location
from latentstore.store.names import check_id, check_stream_name, json_mapping, stream_list
from latentstore.store.stream import Stream, frames_covered, is_padded, stream_parts
from latentstore.store.write import lineage
from latentstore.store.write.clip_write import ClipWrite, check_paths, check_rows
from latentstore.store.write.commit_queue import CommitQueue
from latentstore.store.write.inferred_facts import inferred_facts
from latentstore.store.write.sink import describe
from latentstore.timeline import MAIN, MAX_FRAMES, RateLike, exact_rate, whole_number

Parts = dict[str, np.ndarray]
_MAX_META_BYTES = 1 << 29  # A Parquet page holds 2 GB.

log = logging.getLogger("latentstore")


class Writer:
    """Adds clips to the store at `url`, which it makes if the folder is new or empty.

    Clips become visible in commits: every half minute while clips are added, and on `commit()` or `close()`. Leaving
    the `with` block commits every finished clip, after an exception too. `add` may be called from several threads.

    `replace` names streams whose provenance may differ from the store's. Readers keep the old encoder's data until
    every clip that has the stream has been given the new.
    """

    def __init__(
        self,
        url: str | os.PathLike[str],
        *,
        storage_options: Mapping[str, Any] | None = None,
        replace: str | Iterable[str] | None = None,
    ) -> None:
        location, replaced = Location(url, storage_options), stream_list(() if replace is None else replace, "replace")
        create_store(location)
        self._queue = CommitQueue(location, replace=replaced)
        self._queue.claim()
        self._warned: set[str] = set()
        self._lock = threading.RLock()
        self._closed = False
        weakref.finalize(self, _report_uncommitted, location.url, self._queue.uncommitted, os.getpid())

    def __enter__(self) -> Writer:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def add(
        self,
        clip_id: str,
        streams: Mapping[str, Any],
        *,
        fps: RateLike | None = None,
        meta: Mapping[str, Any] | None = None,
        mode: str = "create",
        num_frames: int | None = None,
    ) -> None:
        """Write one clip. Each stream is a `Stream`, or a bare array or tensor with one row per frame.

        `mode="create"` refuses an id that exists; `"update"` adds or replaces these streams and metadata keys and keeps
        the rest; `"replace"` drops whatever the clip had. `num_frames` is needed only if no stream implies it.

        An update that changes the caption drops, with a warning, the streams that ingest made from the old one, unless
        it gives them too. It warns of any other stream that it keeps and that seems made from what it changes.
        """
        check_id(clip_id)
        try:
            record, previous = self._write(clip_id, streams, fps, json_mapping(meta, "meta"), mode, num_frames)
        except (UsageError, ConflictError) as error:
            raise type(error)(f"clip {clip_id!r}: {error}") from None
        with self._lock:
            self._enter(record, previous)
            if self._queue.is_due:
                self.commit()

    def commit(self) -> int:
        """Make the clips added so far visible, and return the store's version."""
        with self._lock:
            refused = self._queue.commit()
            self._queue.tidy()
            if refused:
                listed = "; ".join(f"clip {clip_id!r}: {reason}" for clip_id, reason in list(refused.items())[:10])
                raise ConflictError(f"{len(refused)} clip(s) were not committed, and all others were. {listed}")
            return self._queue.catalog.version.number

    def close(self) -> None:
        """Commit, and switch readers to each stream in `replace` that every clip now has."""
        if self._closed:
            return
        with self._queue:
            self.commit()
            lacking = self._queue.promote()
        self._closed = True
        for name in sorted(self._queue.replace & lacking.keys()):
            log.warning("readers keep the old stream %r until %d more clip(s) get the new one", name, lacking[name])

    def _write(
        self,
        clip_id: str,
        given: Mapping[str, Any],
        fps: RateLike | None,
        meta: dict[str, Any],
        mode: str,
        num_frames: int | None,
    ) -> tuple[ClipRecord, ClipRecord | None]:
        """The new write, and the one that it follows."""
        previous, base = self._starting_point(clip_id, mode)
        if not isinstance(given, Mapping) or not (given or base):
            raise UsageError("streams must be a dict with at least one name and array")
        streams = {check_stream_name(n): s if isinstance(s, Stream) else Stream(s) for n, s in given.items()}
        arrays = {name: stream_parts(name, stream) for name, stream in streams.items()}
        rate, frames = _length(streams, arrays, fps, num_frames, base)
        merged = {**base.meta, **meta} if base else meta
        if len(compact_json(merged)) > _MAX_META_BYTES:
            raise UsageError("its metadata is too large for the catalog; store arrays as streams")
        schema = self._admit(streams, arrays, meta, frames, rate)
        kept = [old for old in (base.streams if base else ()) if _outlives(old, streams, schema)]
        if base:
            self._refuse_hidden(base, meta)
            kept = self._still_true(base, meta, streams, kept)

        draft, statics = ClipWrite(self._queue.objects, clip_id, previous, afresh=base is None), []
        for name, stream in streams.items():
            values = arrays[name][MAIN]
            if stream.timing.static:
                padded = is_padded(stream, values)
                statics.append(self._queue.objects.static(name, values, stream._encoding, padded, stream.tokens))
                continue
            sink = draft.open(name, stream.timing, stream._encoding)
            for part, values in arrays[name].items():
                sink.append(values, part)
        given_rows = {name: (stream.timing, arrays[name][MAIN]) for name, stream in streams.items()}
        facts = inferred_facts(given_rows, rate, base) | {"meta": merged}
        if base:
            return draft.revise([*statics, *kept], **facts, sources=lineage.sources_after(base, meta)), previous
        return draft.finish(rate, frames, [*statics, *kept], **facts), previous

    def _refuse_hidden(self, base: ClipRecord, meta: Mapping[str, Any]) -> None:
        """An annotation lies over a clip's own value, so no reader would see a new one."""
        annotations = self._queue.catalog.annotations
        for key, value in annotations.of(base).items() if annotations and meta else ():
            if meta.get(key, value) != value:
                raise ConflictError(
                    f"metadata {key!r} is annotated as {value!r:.60}, which would hide the new value; change it with "
                    "`annotate`, or first clear it there with a blank cell"
                )

    def _still_true(
        self, base: ClipRecord, meta: Mapping[str, Any], written: Collection[str], kept: list[StreamRecord]
    ) -> list[StreamRecord]:
        """`kept` without the streams that the update is known to outdate, after a warning of those that it may."""
        stale = lineage.made_from_old_caption(base, meta, kept)
        retexted = [s for s in kept if lineage.column_of(s.provenance) in meta and lineage.is_of_other_text(s, meta)]
        standing = [stream for stream in kept if stream not in stale and stream not in retexted]
        kept = lineage.without_outdated_dependents(base.streams, standing, written)
        notes = [
            f"changes {what} but keeps {', '.join(names)}; if that was made from it, it is now out of date, so "
            "write it again (in the same `add`, to avoid this warning)"
            for what, names in lineage.in_doubt(base, meta, written, kept).items()
        ]
        if names := sorted({stream.name for stream in stale}):
            notes.append(
                f"changes the caption, and so drops {', '.join(names)}, which ingest made from the old one; write "
                "that too, or put the new caption in the source and run ingest again"
            )
        notes += [
            f"changes {lineage.column_of(stream.provenance)!r}, and so drops {stream.name}, which ingest made from the "
            "old text; run ingest again to make it from the new one"
            for stream in retexted
        ]
        if names := sorted({stream.name for stream in standing if stream not in kept}):
            notes.append(
                f"changes what ingest made {', '.join(names)} from, and so drops that; run ingest to remake it"
            )
        for note in notes:
            if note not in self._warned:
                message = f"the update of clip {base.id!r} {note}. This Writer will not say so again for other clips"
                warnings.warn(message, LatentStoreWarning, stacklevel=4)
                self._warned.add(note)
        return kept

    def _enter(self, record: ClipRecord, previous: ClipRecord | None) -> None:
        """Queue a clip that is written, which reserves its encoders and column types."""
        # A commit takes only each clip's last write, so it might not see the text that made this column text.
        columns, committed = self._queue.schema.columns, self._queue.catalog.schema.columns
        texts = [key for key in columns.keys() - committed.keys() if columns[key] == "text"]
        try:
            if any(column_type(record.meta.get(key)) not in (None, "text") for key in texts):
                self._commit_before(record)
            self._queue.add(record, previous)
        except ConflictError as error:
            raise ConflictError(f"clip {record.id!r} was not added: {error}") from None

    def _commit_before(self, record: ClipRecord) -> None:
        try:
            self.commit()
        except ConflictError:
            self._queue.withdraw([record])
            raise

    def _starting_point(self, clip_id: str, mode: str) -> tuple[ClipRecord | None, ClipRecord | None]:
        """The write that this one follows, and the same again if its content is to be kept."""
        if self._closed:
            raise UsageError("this Writer is closed; make a new one")
        if mode not in ("create", "update", "replace"):
            raise UsageError(f"mode = {mode!r} is unknown; use 'create', 'update' or 'replace'")
        with self._lock:
            previous = self._queue.newest(clip_id)
        exists = previous is not None and not previous.deleted
        if exists and mode == "create":
            raise ConflictError("it exists already; pass mode='update' to add to it, or mode='replace'")
        if not exists and mode == "update":
            raise NotFoundError(f"there is no clip {clip_id!r} to update; check the id, or pass mode='create'")
        return previous, previous if mode == "update" else None

    def _admit(
        self, streams: Mapping[str, Stream], arrays: Mapping[str, Parts], meta: dict, frames: int, fps: Fraction
    ) -> Schema:
        """Refuse what can be refused before any byte is written. Returns the schema that the clip would lead to."""
        for name, stream in streams.items():
            check_rows(name, stream.timing, {part: len(rows) for part, rows in arrays[name].items()}, frames, fps)
        check_paths((name, arrays[name], stream._encoding.codec) for name, stream in streams.items())
        schema = self._queue.schema.with_meta(meta)
        for name, stream in streams.items():
            values = arrays[name][MAIN]
            describe(name, stream.timing, values, stream._encoding)
            masked = stream.timing.static and is_padded(stream, values)
            second = f"{name}_mask" if masked else f"{name}_offsets" if stream.timing.ragged else None
            schema = schema.with_stream(name, stream._encoding.provenance, second, name in self._queue.replace)
        return schema


def _report_uncommitted(url: str, waiting: Mapping[str, ClipRecord], pid: int) -> None:
    # Committing from here is not safe: it may run on any thread, or after the interpreter has stopped its pools.
    if waiting and pid == os.getpid():
        log.warning(
            "%d clip(s), such as %r, were never committed to %s; add them again in a `with Writer(...)` block",
            len(waiting),
            next(iter(waiting)),
            url,
        )


def _outlives(old: StreamRecord, streams: Mapping[str, Stream], schema: Schema) -> bool:
    """Whether an update keeps a stream: one it does not name, or the one that its replacement has yet to displace."""
    if old.name not in streams:
        return True
    return old.encoder == schema.streams[old.name].encoder != encoder_id(streams[old.name]._encoding.provenance)


def _length(
    streams: Mapping[str, Stream],
    arrays: Mapping[str, Parts],
    fps: RateLike | None,
    num_frames: int | None,
    base: ClipRecord | None,
) -> tuple[Fraction, int]:
    rate = None if fps is None else exact_rate(fps)
    frames = None if num_frames is None else whole_number(num_frames, "num_frames", 1)
    if base:
        if rate not in (None, base.fps) or frames not in (None, base.num_frames):
            raise UsageError(
                f"it has {base.num_frames} frames at {base.fps} fps, which an update cannot change; use mode='replace'"
            )
        return base.fps, base.num_frames
    if rate is None:
        raise UsageError("a new clip needs fps=; for an audio-only clip, pass its sample rate")
    frames = frames or frames_covered([(stream.timing, arrays[name]) for name, stream in streams.items()], rate)
    if not frames:
        raise UsageError("its streams cover no frames; add rows, or pass num_frames= if they are all static")
    if frames > MAX_FRAMES:
        raise UsageError(
            f"num_frames = {frames} is more than a clip can have ({MAX_FRAMES}); check it, fps and the streams' timings"
        )
    return rate, frames
