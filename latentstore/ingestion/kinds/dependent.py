"""Streams that are made, row for row, from the stored values of other streams."""

from __future__ import annotations

import abc
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from latentstore.encoders.base import as_stored
from latentstore.errors import MediaError
from latentstore.format.provenance import encoder_id
from latentstore.ingestion.clip_job import Output
from latentstore.ingestion.kinds.base import Producer, ProducerContext, StreamRecipe
from latentstore.ingestion.pending_clip import StoredRows, WritableClip
from latentstore.ingestion.sources import Item
from latentstore.store.made_from import LOSSY_SOURCE, MADE_FROM, made_from
from latentstore.timeline import MAIN

R = TypeVar("R", bound=StreamRecipe)

_READ_BYTES = 16 << 20


class DependentProducer(Producer[R]):
    """Runs last, on what its recipe `needs`, read back from the store. Its recipe says `needs_stored_rows`.

    Its stream has the timing and the parts of those, or with `pool` is the static mean of its rows.
    """

    batch = 64
    pool = False

    def __init__(self, stream: R, context: ProducerContext) -> None:
        super().__init__(stream, context)
        self._theirs = {name: each.provenance() for name, each in context.needed.items()} | dict(context.stored)

    @abc.abstractmethod
    def encode(self, *rows: np.ndarray) -> np.ndarray:
        """`[n, ...]` of each needed stream to `[n, ...]`, in the type to store."""

    def provenance(self) -> dict[str, Any]:
        return self.provenance_over(self._theirs)

    def provenance_over(self, provenances: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
        """Its provenance, if the needed streams have these."""
        own, theirs = self.own_provenance(), [provenances[name] for name in self.stream.needs]
        # A dataset keeps reference windows out of what a latent has seen, and these rows have seen the same.
        tables = [table for each in theirs if isinstance(table := each.get("settings"), Mapping)]
        if memories := [frames for table in tables if isinstance(frames := table.get("memory_frames"), int)]:
            own |= {"settings": own["settings"] | {"memory_frames": max(memories)}}
        pairs = [[name, encoder_id(each)] for name, each in zip(self.stream.needs, theirs, strict=True)]
        return own | ({"pool": True} if self.pool else {}) | {MADE_FROM: pairs}

    def output(self, item: Item) -> Output | str:
        roles: list[str] = []
        for needed in self.context.needed.values():
            if isinstance(output := needed.output(item), str):
                return output
            roles += output.needs
        return Output(tuple(dict.fromkeys(roles)), streams=made_from(self.provenance()))

    def estimate_arrays(self) -> int:
        return 1 if self.pool else max((each.estimate_arrays() for each in self.context.needed.values()), default=1)

    def write(self, clip: WritableClip, sources: Sequence[StoredRows], inputs: str) -> None:
        lead = self._lead(sources)
        spec = lead.stream.spec
        attrs: dict[str, Any] = {MADE_FROM: list(self.stream.needs)}
        for each in (source.stream.spec for source in sources):
            if codec := each.codec if each.lossy else each.attrs.get(LOSSY_SOURCE):
                attrs[LOSSY_SOURCE] = codec
        storage: dict[str, Any] = self.storage() | {"attrs": attrs, "inputs": inputs}

        if spec.static and not (spec.padded and len(sources) == 1):
            [values] = self.encode(*(source.whole()[None] for source in sources))
            clip.static(self.name, np.atleast_1d(values), **storage)
        elif self.pool:
            clip.static(self.name, self._mean(clip, sources, lead), **storage)
        elif spec.static:
            tokens = np.concatenate(list(self._encoded(sources, lead, MAIN)))
            padding = np.zeros(((spec.static_rows or 0) - len(tokens), *tokens.shape[1:]), tokens.dtype)
            clip.static(self.name, np.concatenate([tokens, padding]), padded=True, tokens=len(tokens), **storage)
        else:
            sink = clip.open(self.name, spec.timing, **storage)
            for part in lead.stream.arrays:
                for values in self._encoded(sources, lead, part):
                    sink.append(values, part)

    def _lead(self, sources: Sequence[StoredRows]) -> StoredRows:
        """The source whose rows the others go with."""
        lead, *others = [source for source in sources if not source.stream.spec.static] or sources[:1]
        name, timing = lead.stream.name, lead.stream.spec.timing
        where = f"stream {self.name!r} is made row for row from {name!r}"
        if timing.ragged:
            raise MediaError(f"{where}, which is ragged; name a stream with a fixed number of rows for each frame")
        if not lead.count(MAIN):
            raise MediaError(f"{where}, which has no rows in this clip; leave the clip out")
        for other in (source.stream for source in others):
            if other.spec.timing != timing or other.arrays.keys() != lead.stream.arrays.keys():
                theirs = other.spec.timing.brief()
                unlike = f"is {theirs}" if theirs != timing.brief() else "has other heads or starts"
                raise MediaError(
                    f"{where}, which is {timing.brief()}, and {other.name!r}, which {unlike}; "
                    "name streams of one timing, or static ones"
                )
        return min([lead, *others], key=lambda source: source.count(MAIN))  # A `Rate` may have rows to spare.

    def _encoded(self, sources: Sequence[StoredRows], lead: StoredRows, part: str) -> Iterator[np.ndarray]:
        """Where a batch begins does not depend on how the sources are chunked."""
        count = lead.count(part)
        fixed = {source: source.whole() for source in sources if source.stream.spec.static and source is not lead}
        row_bytes = sum(source.stream.spec.row_bytes for source in sources if source not in fixed)
        span = self.batch * max(1, _READ_BYTES // (self.batch * row_bytes))
        for first in range(0, count, span):
            rows = range(first, min(count, first + span))
            blocks = [
                np.broadcast_to(fixed[source], (len(rows), *fixed[source].shape))
                if source in fixed
                else source.read(part, rows)
                for source in sources
            ]
            for at in range(0, len(rows), self.batch):
                yield self.encode(*(block[at : at + self.batch].copy() for block in blocks))

    def _mean(self, clip: WritableClip, sources: Sequence[StoredRows], lead: StoredRows) -> np.ndarray:
        """Over the main part, without the rows that end in the clip's padding."""
        timing, fps, total, counted, at = lead.stream.spec.timing, clip.facts["fps"], np.zeros(()), 0, 0
        end = np.inf if timing.static else float(clip.facts["valid_frames"] * timing.row_rate(fps) / fps)
        for values in self._encoded(sources, lead, MAIN):
            real = timing.ticks(MAIN, np.arange(at, at + len(values))) < end
            total = total + values[real].astype(np.float64).sum(axis=0)
            counted, at = counted + int(real.sum()), at + len(values)
        return as_stored(np.atleast_1d(total / counted), values.dtype.name)
