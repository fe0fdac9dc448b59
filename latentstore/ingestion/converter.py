"""Turning an item into a clip, by a recipe or an importer: the same code in this process, in a worker and on Ray."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from latentstore.errors import MediaError
from latentstore.format.provenance import encoder_id
from latentstore.format.records import StreamRecord
from latentstore.ingestion.clip_job import CUT, ClipJob, Outcome, Output
from latentstore.ingestion.fetching import Fetcher
from latentstore.ingestion.pending_clip import Files, PendingClip, StoredRows, Watch, WritableClip
from latentstore.ingestion.sources import Item
from latentstore.store.made_from import MADE_FROM
from latentstore.store.names import json_mapping
from latentstore.store.write.lineage import values_digest, without_outdated_dependents
from latentstore.store.write.shared_objects import SharedObjects

_TIMELINE = ("fps", "num_frames", "valid_frames")


class Converter(abc.ABC):
    """Makes a clip's streams from an item. It is pickled into each worker, whose threads share it."""

    # Every stream that it may make, with its encoder's provenance. Reading this loads no model.
    provenances: Mapping[str, Mapping[str, Any]]
    # If so, each device gets one process, whose threads share the models.
    uses_models: bool = False
    # Files, besides the video, that decide a clip's length. When one comes, goes or changes, `make` runs with `retime`.
    length_roles: tuple[str, ...] = ()
    # The types of metadata columns, where they are known beforehand.
    columns: Mapping[str, str] = {}

    def on_device(self, device: str) -> Converter:
        """This converter, with its models on `device`."""
        return self

    def encoder_of(self, name: str) -> str:
        return encoder_id(self.provenances[name])

    def prepare(self, item: Item) -> Item:
        """The item with any inputs that all clips have in common."""
        return item

    @abc.abstractmethod
    def outputs(self, item: Item) -> Mapping[str, Output | str]:
        """What the item should have, without reading a file. Text in place of an `Output` says why it cannot."""

    def planned(self, job: ClipJob) -> ClipJob | str:
        """The job as it is to be done, now that the clip's last write is known; or why it cannot be."""
        return job

    @abc.abstractmethod
    def make(self, clip: WritableClip) -> None:
        """Write, or declare lacking, each stream in `clip.names`, and set the timeline unless the clip has one."""

    def make_dependent(self, clip: WritableClip, name: str, sources: Sequence[StoredRows], inputs: str) -> None:
        """Write an output that has `streams`, from those. Such outputs are not among `clip.names`."""
        raise NotImplementedError

    def unchanged(self, clip: PendingClip, earlier: Mapping[str, Any]) -> list[str]:
        """Of the streams stored with these values from `Output.alike`, those that `make` would give again."""
        return []

    def foreseen_lacks(self, job: ClipJob) -> Mapping[str, str]:
        """For a dry run: the outputs that `make` would find lacking, and why, as far as the files' names tell."""
        return {}

    def estimate(self, clip: PendingClip) -> tuple[int, int]:
        """For a dry run: about how many bytes `make` would store, and in how many arrays."""
        needs = {role for name in clip.names for role in clip.outputs[name].needs if role in clip.item.inputs}
        return sum(clip.path(role).stat().st_size for role in needs), len(clip.names)


def convert_clip(
    job: ClipJob,
    converter: Converter,
    objects: SharedObjects,
    fetcher: Fetcher,
    watch: Watch,
    turn: contextlib.AbstractContextManager[Any],
) -> Outcome:
    """Fetch, make and upload. Only the making holds `turn`, so other clips' transfers overlap with it."""
    with Files(job, fetcher) as files:
        digests = job.known_digests()
        digests |= {role: files.get(role).digest for role in job.stamps if role not in digests}
        if earlier := job.made_alike(digests):
            with turn:
                same = converter.unchanged(PendingClip(job, list(earlier), files, watch), earlier)
            job = job.keeping(same, digests)

        def encoding(name: str) -> dict[str, Any]:
            return {"provenance": converter.provenances[name], "inputs": job.inputs_of(name, digests), "finite": True}

        def attempt(stale: list[str]) -> WritableClip:
            names = [name for name in stale if name not in job.borrowed and not job.is_dependent(name)]
            clip = WritableClip(job, names, files, watch, objects, encoding)
            for role in job.files_for(clip.names):
                files.get(role)
            clip.retime = job.length_in_doubt(digests)
            if clip.names or clip.retime or not job.live or job.outside:
                with turn:
                    converter.make(clip)
            return clip

        stale = job.stale(digests)
        clip = attempt(stale)
        carried, withdrawn = job.carried(digests, stale), set()
        if job.live and any(clip.facts[name] != getattr(job.live, name) for name in _TIMELINE):
            # Whatever runs in time was made for another clip length, and would be out of step.
            timed = [stream for stream in carried if not stream.spec.static]
            timed = [stream for stream in timed if stream.name in job.outputs or MADE_FROM not in stream.spec.attrs]
            _refuse_others(job, clip.facts, timed)
            withdrawn = {stream.name for stream in timed if stream.encoder != job.encoders[stream.name]}
            if again := [stream.name for stream in timed if stream.encoder == job.encoders[stream.name]]:
                stale = job.with_dependents([*stale, *again])
                clip = attempt(stale)
            carried = without_outdated_dependents(job.live.streams, [s for s in carried if s.spec.static], stale)

    borrowed = [job.borrowed[name] for name in stale if name in job.borrowed]
    clip.lacks = job.known_lacks(stale) | clip.lacks
    for name in filter(job.is_dependent, stale):
        _make_dependent(job, converter, clip, name, [*borrowed, *carried], turn)
    lacks = clip.lacks
    made = tuple(name for name in stale if name not in lacks)
    if not made and not carried:
        reasons = ", ".join(dict.fromkeys([*lacks.values(), *job.lacking.values()]))
        raise MediaError(f"none of the streams can be made ({reasons}); check its files, or choose another recipe")
    record = clip.write.finish(
        others=[*clip.finished, *borrowed, *carried],
        meta=job.meta() | json_mapping(clip.meta, "metadata"),
        sources=job.sources(digests, lacks),
        **clip.facts,
    )
    refilmed = bool(job.changed(digests) & {"video", "audio", CUT})
    if refilmed and (foreign := [s.name for s in carried if s.name not in record.sources["needs"]]):
        clip.notes.append(
            f"its video, sound or cut changed, but it keeps {', '.join(foreign)}, which ingest did not make; "
            "write that again if it came from them"
        )
    lost = job.lost(stream.name for stream in record.streams)
    flaws = tuple((name, flaw.what) for flaw, names in clip.flaws.items() for name in names)
    return Outcome(record, made, clip.all_notes(), tuple(lost), tuple(sorted(withdrawn)), refilmed, flaws)


def _make_dependent(
    job: ClipJob,
    converter: Converter,
    clip: WritableClip,
    name: str,
    others: Sequence[StreamRecord],
    turn: contextlib.AbstractContextManager[Any],
) -> None:
    """Its streams are read back even if they were made just now, so that every route gives it the same values."""
    at_hand = {(stream.name, stream.encoder): stream for stream in (*others, *clip.finished)}
    streams = []
    for other, encoder in job.outputs[name].streams:
        stream = job.outside.get(other) or at_hand.get((other, encoder))
        stream = stream or clip.write.finish_stream(other, clip.facts["fps"], clip.facts["num_frames"])
        if stream is None:
            clip.lacks[name] = clip.lacks.get(other, f"no stream {other!r}")
            return
        streams.append(stream)
    with turn:
        converter.make_dependent(clip, name, [clip.stored_rows(stream) for stream in streams], values_digest(streams))


def _refuse_others(job: ClipJob, facts: Mapping[str, Any], timed: Sequence[StreamRecord]) -> None:
    if job.live and (others := sorted({stream.name for stream in timed} - set(job.outputs))):
        raise MediaError(
            f"it now has {facts['num_frames']} frames at {facts['fps']} fps, but its stream {others[0]!r}, which this "
            f"run does not make, has {job.live.num_frames} at {job.live.fps}; match that rate and length, or remove "
            "the clip first with `latentstore rm`"
        )
