"""One clip on its way into the store: its files, what has been found out about it, and the streams it is given."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from latentstore.errors import MediaError
from latentstore.format.plan import plan_rows
from latentstore.format.records import StreamRecord
from latentstore.format.shards import Put
from latentstore.ingestion.clip_job import ClipJob
from latentstore.ingestion.fetching import Fetcher, LocalFile
from latentstore.storage.location import redact
from latentstore.store.reader import Reader
from latentstore.store.write.clip_write import ClipWrite
from latentstore.store.write.shared_objects import SharedObjects
from latentstore.store.write.sink import Encoding, StreamSink
from latentstore.timeline import MAIN, Timing

T = TypeVar("T")
_FACTS = ("fps", "num_frames", "valid_frames", "height", "width", "loudness_db")


class StopRun(Exception):
    """Wraps an error that is no fault of the clip, such as a model that does not load."""

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error


class Flaw(NamedTuple):
    """Something amiss that fails no clip: the `file` does `what`, like "hides nothing", in some streams."""

    file: str
    what: str
    advice: str


class Watch:
    """When the decoder call that a clip is waiting for began, so that another thread can tell that it hangs."""

    def __init__(self) -> None:
        self.since: float | None = None
        self.cancelled = False


class Files(contextlib.ExitStack):
    """A job's inputs as local files, each fetched when first needed and held until the job ends."""

    def __init__(self, job: ClipJob, fetcher: Fetcher) -> None:
        super().__init__()
        self._job, self._fetcher = job, fetcher
        self._held: dict[str, LocalFile] = {}

    def get(self, role: str) -> LocalFile:
        if role not in self._held:
            local = self._fetcher.local(role, self._job.item.inputs[role], self._job.stamps.get(role, ""))
            self._held[role] = self.enter_context(local)
        return self._held[role]


class StoredRows:
    """A stream's values as readers get them, but with bfloat16 as float32, which holds it exactly."""

    def __init__(self, reader: Reader, clip_id: str, stream: StreamRecord) -> None:
        self._reader, self._clip_id, self.stream = reader, clip_id, stream

    def count(self, part: str) -> int:
        """Of padded text, the rows that its mask marks."""
        return (self.stream.tokens or 0) if self.stream.spec.padded else self.stream.arrays[part].rows

    def read(self, part: str, rows: range) -> np.ndarray:
        stored = range(rows.start, min(rows.stop, self.stream.arrays[part].rows))  # Text's last zeros are not.
        [values] = self._reader.read([plan_rows(self._clip_id, self.stream, [(part, stored)], len(rows))])
        return values.astype(np.float32) if values.dtype.name == "bfloat16" else values

    def whole(self) -> np.ndarray:
        return self.read(MAIN, range(self.count(MAIN)))


class PendingClip:
    """What a `Converter` works on. `names` are the streams to make; `facts` begin as those of the last write."""

    def __init__(self, job: ClipJob, names: Sequence[str], files: Files, watch: Watch | None = None) -> None:
        self.item, self.outputs, self.names = job.item, job.outputs, names
        self.facts: dict[str, Any] = {name: getattr(job.live, name) for name in _FACTS} if job.live else {}
        self.retime = False  # the timeline must be found again, even if no stream is made
        self.meta: dict[str, Any] = {}  # found in the files, beside the item's own
        self.stored_meta = job.live.meta if job.live else {}
        self.notes: list[str] = []
        self.flaws: dict[Flaw, list[str]] = {}  # with the streams that have each
        self.lacks: dict[str, str] = {}  # why the files do not give a stream
        self._files, self._watch = files, watch or Watch()

    def path(self, role: str) -> Path:
        return self._files.get(role).path

    def label(self, role: str) -> str:
        """The file's name for messages."""
        return redact(self.item.inputs[role].url) if role in self.item.inputs else f"its stored {role}"

    def all_notes(self) -> tuple[str, ...]:
        flaws = (f"{f.file}: it {f.what} in {' and '.join(names)}, {f.advice}" for f, names in self.flaws.items())
        return tuple(dict.fromkeys([*self.notes, *flaws]))

    def set_timeline(self, fps: Fraction, num_frames: int, valid_frames: int | None = None, **facts: Any) -> None:
        """`facts` may be `height`, `width` and `loudness_db`."""
        self.facts |= {"fps": fps, "num_frames": num_frames, "valid_frames": valid_frames or num_frames, **facts}

    @contextlib.contextmanager
    def decoding(self) -> Iterator[None]:
        """Around a call into a decoder: if it does not return in time, the clip fails and the worker is replaced."""
        if self._watch.cancelled:
            raise MediaError("the run was stopped")
        outer, self._watch.since = self._watch.since, time.monotonic()
        try:
            yield
        finally:
            self._watch.since = outer and time.monotonic()

    def decoded(self, batches: Iterable[T]) -> Iterator[T]:
        """`batches`, each fetched within `decoding()`."""
        source = iter(batches)
        while True:
            with self.decoding():
                batch = next(source, None)
            if batch is None:
                return
            yield batch


class WritableClip(PendingClip):
    """A clip whose streams are stored as they are made. `options` are fields of `Encoding`."""

    def __init__(
        self,
        job: ClipJob,
        names: Sequence[str],
        files: Files,
        watch: Watch,
        objects: SharedObjects,
        encoding: Callable[[str], dict[str, Any]],
    ) -> None:
        super().__init__(job, names, files, watch)
        self.write = ClipWrite(objects, job.item.id, job.previous)
        self.finished: list[StreamRecord] = []  # static streams, and copies
        self.attrs: dict[str, dict[str, Any]] = {}  # by stream, beside those of its producer
        self._objects, self._encoding = objects, encoding

    def open(self, name: str, timing: Timing, **options: Any) -> StreamSink:
        return self.write.open(name, timing, self._encoding_of(name, options))

    def static(
        self, name: str, values: np.ndarray, padded: bool = False, tokens: int | None = None, **options: Any
    ) -> None:
        self.finished.append(self._objects.static(name, values, self._encoding_of(name, options), padded, tokens))

    def adopt(self, stream: StreamRecord, copy: Callable[[Put, str], tuple[StreamRecord, dict[str, Any]]]) -> None:
        """Take another store's stream. `copy` puts it into a group, and gives its record and its arrays' metadata."""
        if stream.spec.static:
            self.finished.append(self._objects.copied_static(stream, copy))
        else:
            record, documents = copy(self._objects.location.put, self.write.group)
            self.write.include(documents)
            self.finished.append(record)

    def stored_rows(self, stream: StreamRecord) -> StoredRows:
        """Of a finished stream in the store that is being written."""
        return StoredRows(Reader(self._objects.location, self._objects.catalog.version), self.item.id, stream)

    def _encoding_of(self, name: str, options: dict[str, Any]) -> Encoding:
        attrs = {**options.get("attrs", {}), **self.attrs.get(name, {})}
        return dataclasses.replace(Encoding(**self._encoding(name) | options), attrs=attrs)
