"""A recipe as a `Converter` of stored clips: it copies what the source has already, and makes the rest from that."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from latentstore.errors import CorruptDataError, MediaError
from latentstore.format.records import ClipRecord, StreamRecord
from latentstore.format.shards import Put
from latentstore.ingestion.clip_job import ClipJob, Output
from latentstore.ingestion.clip_settings import ClipSettings
from latentstore.ingestion.converter import Converter
from latentstore.ingestion.deriving.job import Derivation, identity
from latentstore.ingestion.deriving.materials import Materials, is_audio_only
from latentstore.ingestion.deriving.planner import Planner
from latentstore.ingestion.kinds.base import (
    Extent,
    PictureProducer,
    SoundProducer,
    TextProducer,
    by_framing,
)
from latentstore.ingestion.pending_clip import PendingClip, StoredRows, WritableClip
from latentstore.ingestion.recipe import Recipe
from latentstore.ingestion.recipe_converter import RecipeConverter
from latentstore.ingestion.sound import ClipSound
from latentstore.ingestion.sources import Item
from latentstore.store.copy.objects import Mover
from latentstore.store.internals import catalog_of, reader_of
from latentstore.store.store import Store


class StoredClipConverter(Converter):
    """The arguments after `source` are those of `Planner`."""

    def __init__(
        self, recipe: Recipe, device: str, source: Store, materials: Materials, in_place: bool, replace: Collection[str]
    ) -> None:
        self._inner = RecipeConverter(recipe, device, source.streams)
        self._recipe, self._reader = recipe, reader_of(source)
        self._planner = Planner(self._inner, catalog_of(source).schema, materials, in_place, replace)
        self.provenances, self.uses_models = self._planner.provenances, self._inner.uses_models
        self.columns = {} if in_place else catalog_of(source).schema.columns

    def on_device(self, device: str) -> StoredClipConverter:
        moved = copy.copy(self)
        moved._inner = self._inner.on_device(device)
        return moved

    def outputs(self, item: Item) -> Mapping[str, Output | str]:
        return {}  # They depend on the clip's last write.

    def planned(self, job: ClipJob) -> ClipJob | str:
        return self._planner.job(job)

    def make(self, clip: WritableClip) -> None:
        work: Derivation = clip.item.payload
        source, producers = work.clip, self._inner.producers
        making = {name: work.materials[name] for name in clip.names if name in work.materials}
        clip.attrs |= work.attrs
        facts = self._facts(source)
        for settings, group in by_framing(p for name in making if isinstance(p := producers[name], PictureProducer)):
            self._make_pictures(clip, settings, group, facts["valid_frames"])
        clip.facts |= facts
        for name, streams in making.items():
            if isinstance(producer := producers[name], SoundProducer):
                self._make_sound(clip, producer, streams[0])
            elif isinstance(producer, TextProducer):
                producer.write(clip)
        self._copy(clip, [work.copies[name] for name in clip.names if name in work.copies])

    def make_dependent(self, clip: WritableClip, name: str, sources: Sequence[StoredRows], inputs: str) -> None:
        outside = clip.item.payload.clip.streams  # In place too, though then the two stores are one.
        sources = [StoredRows(self._reader, clip.item.id, s.stream) if s.stream in outside else s for s in sources]
        self._inner.make_dependent(clip, name, sources, inputs)

    def _facts(self, source: ClipRecord) -> dict[str, Any]:
        from latentstore.ingestion.deriving.footage import placement, timeline

        facts = {key: getattr(source, key) for key in ("fps", "num_frames", "valid_frames", "height", "width")}
        if not self._planner.in_place and not is_audio_only(source):
            fps, numbers, valid = timeline(source, self._recipe)
            facts |= {"fps": fps, "num_frames": len(numbers), "valid_frames": valid}
            if source.height and source.width:
                height, width = placement((source.height, source.width), self._recipe, source.id).size
                facts |= {"height": height, "width": width}
        return facts | {"loudness_db": source.loudness_db}

    def _make_pictures(
        self, clip: WritableClip, settings: ClipSettings, producers: list[PictureProducer[Any]], valid: int
    ) -> None:
        from latentstore.ingestion.deriving.footage import StoredFootage, StoredSide
        from latentstore.ingestion.picture_pass import PicturePass

        work: Derivation = clip.item.payload
        sides = {
            side.name: StoredSide(stream, getattr(side.stream, "size", None), side.stream.kind == "labels")
            for producer in producers
            for side, stream in zip(producer.sides, work.materials[producer.name][1:], strict=True)
        }
        with contextlib.ExitStack() as held:
            footage = StoredFootage(
                self._reader, work.clip, settings, held, work.materials[producers[0].name][0], sides
            )
            PicturePass(clip, footage, producers, [], valid).run(ClipSettings(), ClipSound(clip, footage))

    def _make_sound(self, clip: WritableClip, producer: SoundProducer[Any], stream: StreamRecord) -> None:
        from latentstore.ingestion.deriving.footage import StoredFootage

        source = clip.item.payload.clip
        with contextlib.ExitStack() as held:
            sound = ClipSound(clip, StoredFootage(self._reader, source, self._recipe, held, sound=stream))
            sound.has_pictures, sound.seconds = not is_audio_only(source), clip.facts["num_frames"] / clip.facts["fps"]
            wave = sound.at(producer.rate)
            assert wave is not None
            producer.write(clip, wave, sound)

    def _copy(self, clip: WritableClip, streams: list[StreamRecord]) -> None:
        """Chunks are moved as they are."""
        source = clip.item.payload.clip
        with contextlib.closing(Mover()) as mover:
            for stream in streams:

                def write(put: Put, group: str, stream: StreamRecord = stream) -> tuple[StreamRecord, dict[str, Any]]:
                    moving = mover.start(self._reader.location, stream, put, group)
                    return moving.record, moving.wait()

                try:
                    clip.adopt(dataclasses.replace(stream, inputs=stream.inputs or identity(source, stream)), write)
                except CorruptDataError as error:
                    raise MediaError(f"{error}; mend the source, beginning with `latentstore verify --deep`") from None

    def estimate(self, clip: PendingClip) -> tuple[int, int]:
        work: Derivation = clip.item.payload
        facts = self._facts(work.clip)
        size = (facts["height"] or 0, facts["width"] or 0)
        extent = Extent(facts["num_frames"] / facts["fps"], facts["num_frames"], facts["fps"], size)
        made = [self._inner.producers[name] for name in clip.names if name not in work.copies]
        copied = [work.copies[name] for name in clip.names if name in work.copies]
        nbytes = sum(each.estimate_bytes(extent) for each in made) + sum(stream.nbytes for stream in copied)
        return round(nbytes), sum(each.estimate_arrays() for each in made) + sum(len(each.arrays) for each in copied)
