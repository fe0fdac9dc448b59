"""Which of a recipe's streams a stored clip keeps, is given a copy of, or has derived, and from what. No I/O."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from latentstore.format.provenance import digest
from latentstore.format.records import ClipRecord, StreamRecord, StreamSpec
from latentstore.format.schema import Schema
from latentstore.ingestion.clip_job import CAPTION, ClipJob, Output
from latentstore.ingestion.deriving.job import Derivation, StoredClipJob, file_roles, identity, stream_role
from latentstore.ingestion.deriving.materials import USUAL_NAMES, Material, Materials, first_held, is_audio_only
from latentstore.ingestion.kinds.base import PictureProducer, Producer, SideProducer, SoundProducer, TextProducer
from latentstore.ingestion.kinds.encoded import EncodedSound
from latentstore.ingestion.recipe_converter import RecipeConverter
from latentstore.ingestion.sources import Item
from latentstore.store.made_from import LOSSY_SOURCE, MADE_FROM, made_from, with_lossy_note
from latentstore.store.write.lineage import values_digest

_Choices = list[tuple[str, list[Material]]]  # for each material of a stream: its kind, and the streams that would do
_Streams = tuple[StreamRecord, ...]


class Planner:
    """`in_place`, a clip's source is its own latest write. `replace` names the streams whose encoder may change."""

    def __init__(
        self, inner: RecipeConverter, source: Schema, materials: Materials, in_place: bool, replace: Collection[str]
    ) -> None:
        self._inner, self._recipe, self._materials, self.in_place = inner, inner.recipe, materials, in_place
        self._choices = {name: self._choices_for(inner.producers[name]) for name in inner.recipe.streams}
        held = {name for name in inner.provenances if source.slot(name, inner.encoder_of(name))}
        self.provenances = {
            name: about if name in held else self._derived_provenance(name)
            for name, about in inner.provenances.items()
            if (name in replace or not self._stands_in(name) if name in self._choices else name in held)
        }
        stored = {name: slot.provenance for name, slot in source.streams.items()}
        for name, dependent in inner.dependents.items():
            self.provenances[name] = dependent.provenance_over(stored | self.provenances)

    def _choices_for(self, producer: Producer[Any]) -> _Choices:
        materials = self._materials
        if isinstance(producer, SoundProducer):
            sounds = materials.choices("waveform")
            return [("waveform", sorted(sounds, key=lambda each: each.specs[0].timing.hz != producer.rate))]
        if not isinstance(producer, PictureProducer):
            return []
        frames = materials.choices("frames")
        sides = [(side.stream.kind, side.name, side.own_provenance()["settings"]) for side in producer.sides]
        found = [("frames", frames), *((side[0], materials.choices(*side)) for side in sides)]
        # Framed in another way, a stream may show another part of the picture.
        framing = frames[0].framing if frames else {}
        return [(kind, [m for m in choices if not framing or m.framing in ({}, framing)]) for kind, choices in found]

    def _stands_in(self, name: str) -> bool:
        """Whether the store's own frames, sound or masks of this name, which no recipe made, serve for the recipe's."""
        kind, held = self._recipe.streams[name].kind, self._materials.all.get(name)
        return self.in_place and kind in USUAL_NAMES and bool(held and not held.framing and held.is_of_kind(kind))

    def _derived_provenance(self, name: str) -> Mapping[str, Any]:
        """That of a run on the files, unless what is stored has been resampled in another way on its way from them."""
        about = dict(self._inner.provenances[name])
        if not (best := next((found[0] for _, found in self._choices[name][:1] if found), None)):
            return about
        earlier = dict(best.provenance.get("resampled_from", {}))
        if any(value != "source" and about["clip"].get(key) != value for key, value in best.framing.items()):
            earlier = {**best.framing, **({"from": earlier} if earlier else {})}
        about |= {"resampled_from": earlier} if earlier else {}
        lossy = next(filter(None, (self._lossy_codec(name, spec) for spec in best.specs)), None)
        return with_lossy_note(about, lossy) if lossy else about

    def _lossy_codec(self, name: str, frames: StreamSpec) -> str | None:
        """The codec that a stream's pixels have been through, in these frames or in those that they came from."""
        if isinstance(self._inner.producers[name], SideProducer):
            return None
        return frames.codec if frames.lossy else frames.attrs.get(LOSSY_SOURCE)

    def _attrs(self, name: str, materials: _Streams) -> dict[str, Any]:
        if not materials:
            return {}
        lossy = self._lossy_codec(name, materials[0].spec)
        return {MADE_FROM: [stream.name for stream in materials]} | ({LOSSY_SOURCE: lossy} if lossy else {})

    def job(self, bare: ClipJob) -> ClipJob | str:
        """From a job that has only its item and the destination's last write."""
        clip = bare.live if self.in_place else bare.item.payload
        if clip is None:
            return "it has been removed since the version that was given as the source"
        shown = {**clip.meta, **bare.annotations}
        caption = shown.get(CAPTION) if isinstance(shown.get(CAPTION), str) else None
        blanks = tuple(key for key in bare.recorded("meta") if key not in clip.meta)
        item = dataclasses.replace(bare.item, caption=caption, meta=shown, blanks=blanks)
        digests = self._digests(clip, item)
        changed, held = bare.changed(digests), bare.live.streams if bare.live else ()

        outputs: dict[str, Output] = {}
        lacking: dict[str, str] = {}
        needs: dict[str, list[str]] = {}
        materials: dict[str, _Streams] = {}
        copies: dict[str, StreamRecord] = {}
        for name, encoder in bare.encoders.items():
            if name in self._inner.dependents:
                continue
            output, streams = self._output(name, clip, item)
            theirs = clip.stream(name, encoder)
            copy = theirs if theirs and not _is_outdated(theirs, output, streams, clip, digests) else None
            if copy:
                output, streams = Output(), (copy,)
            if (copy and self.in_place) or output is None:
                continue
            ours = None if self.in_place or not bare.live else bare.live.stream(name, encoder)
            # What was made from the files is better than anything derived.
            is_better = ours and streams and _is_original(ours) and not (copy and _is_original(copy))
            if is_better and not changed.intersection(bare.recorded("needs").get(name, ())):
                continue
            if not isinstance(output, str):
                names = [stream.name for stream in streams]
                roles = [role for role in map(stream_role, names) if role in digests]
                outputs[name], needs[name] = output, [*output.needs, *file_roles(clip, names), *roles]
                copies |= {name: copy} if copy else {}
                materials |= {} if copy else {name: streams}
            elif not any(stream.name == name and not stream.spec.padded for stream in held):
                lacking[name] = output  # A stream outlives its materials, but text goes with its caption.
        if self.in_place and any(materials.values()) and (fault := self._other_timeline(clip)):
            return fault
        attrs = {name: self._attrs(name, streams) for name, streams in materials.items()}
        item = dataclasses.replace(item, meta=clip.meta, payload=Derivation(clip, materials, attrs, copies))
        fields: dict[str, Any] = vars(bare) | {"item": item, "outputs": outputs, "lacking": lacking}
        job = StoredClipJob(**fields, in_place=self.in_place, digests=digests, needs=needs)
        for name in self._inner.dependents:
            if isinstance(planned := self._with_dependent(job, name), str):
                return planned
            job = planned
        return job

    def _with_dependent(self, job: StoredClipJob, name: str) -> StoredClipJob | str:
        """It is made from the destination's streams. Those that the recipe does not name are read where they lie."""
        work: Derivation = job.item.payload
        clip, pairs = work.clip, made_from(self.provenances[name])
        theirs = {other: stream for other, encoder in pairs if (stream := clip.stream(other, encoder))}
        away = {} if self.in_place else {other: s for other, s in theirs.items() if other not in self.provenances}
        here = {other for other, by in pairs if other not in away and (other in job.outputs or job.held(other, by))}

        copy = None if self.in_place or not here <= work.copies.keys() else clip.stream(name, job.encoders[name])
        if copy and (len(theirs) < len(pairs) or copy.inputs == values_digest([*theirs.values()])):
            work, read = dataclasses.replace(work, copies={**work.copies, name: copy}), [copy]
        elif absent := next((other for other, _ in pairs if other not in away and other not in here), None):
            return job.without(name, job.lacking.get(absent, f"no stream {absent!r}"))
        else:
            read = list(away.values())
        if not all(stream.spec.static for stream in read) and (fault := self._other_timeline(clip, name)):
            return fault
        known = {**clip.sources.get("needs", {}), **job.needs}
        return dataclasses.replace(
            job,
            item=dataclasses.replace(job.item, payload=work),
            outputs={**job.outputs, name: Output(streams=pairs)},
            outside={**job.outside, **away},
            needs={**job.needs, name: [*dict.fromkeys(role for other, _ in pairs for role in known.get(other, ()))]},
        )

    def _digests(self, clip: ClipRecord, item: Item) -> dict[str, str]:
        caption = {} if item.caption is None else {CAPTION: digest(item.caption)}
        if self.in_place:
            texts = (each.output(item) for each in self._inner.producers.values() if isinstance(each, TextProducer))
            return caption if any(isinstance(text, Output) and text.needs for text in texts) else {}
        files = {role: seen[1] for role, seen in clip.sources.get("inputs", {}).items() if role != CAPTION}
        held = (first_held(clip, [each]) for each in self._materials.all.values())
        streams = {stream_role(stream.name): identity(clip, stream) for stream in held if stream}
        return {role: value for role, value in files.items() if ":" not in role} | streams | caption

    def _output(self, name: str, clip: ClipRecord, item: Item) -> tuple[Output | str | None, _Streams]:
        """What the stream would be made from, or why it cannot be made. None if the recipe does not ask for it."""
        producer = self._inner.producers[name]
        if name not in self._choices:
            return None, ()
        if isinstance(producer, TextProducer):
            return producer.output(item), ()
        if self.provenances[name]["clip"].get("long_sound"):
            return "no stored sound past its last frame, to squeeze", ()
        by_frame = isinstance(producer, EncodedSound) and not producer.encoder.timing.hz
        if by_frame and is_audio_only(clip) and not self._recipe.fps:
            return "no video, and no fps in the recipe", ()
        streams = []
        for kind, choices in self._choices[name]:
            if (stream := first_held(clip, choices)) is None:
                return self._materials.absence(kind), ()
            streams.append(stream)
        return Output(extra=[identity(clip, stream) for stream in streams]), tuple(streams)

    def _other_timeline(self, clip: ClipRecord, dependent: str | None = None) -> str | None:
        recipe, remedy = self._recipe, "a clip's streams share one timeline, so leave that out or use another store"
        if dependent:
            remedy = f"{dependent!r} follows stored rows, so leave that out, or add what it is made from to the recipe"
        if is_audio_only(clip):
            return None
        if recipe.fps not in (None, clip.fps):
            return f"it has {clip.fps} fps, and the recipe says fps = {recipe.fps}; {remedy}"
        if clip.num_frames < (recipe.min_frames or 0):
            return f"it has {clip.num_frames} frames, and the recipe says min_frames = {recipe.min_frames}; {remedy}"
        return None


def _is_original(stream: StreamRecord) -> bool:
    return MADE_FROM not in stream.spec.attrs


def _is_outdated(
    stream: StreamRecord, output: Output | str | None, materials: _Streams, clip: ClipRecord, digests: Mapping[str, str]
) -> bool:
    """Whether one of a clip's streams is known to come from other text, or other materials, than it now holds."""
    if not isinstance(output, Output):
        return False
    if materials:
        # Derived frames may be worse than those that the stream was made from.
        names = [each.name for each in materials]
        comparable = stream.spec.attrs.get(MADE_FROM) == names and _is_original(materials[0])
    else:
        comparable = stream.inputs is not None and stream.name in clip.sources.get("needs", {})
    return comparable and stream.inputs != output.inputs(digests)
