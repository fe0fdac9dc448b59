"""A recipe as a `Converter`: it opens a clip's footage, and runs the streams' producers on pictures, sound and text."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

from latentstore.errors import ModelError, UsageError
from latentstore.ingestion.clip_job import FACE_TRACK, ClipJob, Output
from latentstore.ingestion.clip_settings import ClipSettings, Sizes
from latentstore.ingestion.converter import Converter
from latentstore.ingestion.crop_transform import CROP_TRANSFORM, CropTransformStream
from latentstore.ingestion.fetching import is_only_pictures
from latentstore.ingestion.footage import Footage
from latentstore.ingestion.kinds.base import (
    Extent,
    PictureProducer,
    Producer,
    ProducerContext,
    SideProducer,
    SoundProducer,
    TextProducer,
    by_framing,
)
from latentstore.ingestion.kinds.dependent import DependentProducer
from latentstore.ingestion.pending_clip import PendingClip, StoredRows, WritableClip
from latentstore.ingestion.recipe import Recipe
from latentstore.ingestion.recipe_errors import about_stream, suggest
from latentstore.ingestion.sound import DEFAULT_RATE, ClipSound
from latentstore.ingestion.sources import Input, Item

_SILENT = "no audio track"


class RecipeConverter(Converter):
    """`stored` has the provenance of a store's streams, which those of the recipe may depend on."""

    def __init__(
        self, recipe: Recipe, device: str = "auto", stored: Mapping[str, Mapping[str, Any]] | None = None
    ) -> None:
        self.recipe, self._stored = recipe, _needed_of(stored or {}, recipe)
        producers: dict[tuple[str, Sizes], Producer[Any]] = {}

        def producer(name: str, clip: ClipSettings) -> Producer[Any]:
            """A mask is made again for each size at which it is needed."""
            stream = recipe.streams[name]
            clip = stream.framed(clip)
            if (key := (name, clip.sizes)) not in producers:
                needed = {other: producer(other, clip) for other in stream.needs if other in recipe.streams}
                context = ProducerContext(name, clip, needed, device, self._stored)
                try:
                    producers[key] = stream.producer(context)
                    producers[key].provenance()
                except (ModelError, UsageError) as error:
                    raise about_stream(error, name) from None
            return producers[key]

        for name in recipe.streams:
            producer(name, recipe)
        # These were made in an order in which each follows what it needs.
        self.dependents = {p.name: p for p in producers.values() if isinstance(p, DependentProducer)}
        others = {name: producer(name, recipe) for name in recipe.streams if name not in self.dependents}
        self.producers = others | self.dependents
        self.provenances = {name: each.provenance() for name, each in self.producers.items()}
        if CROP_TRANSFORM not in self.producers and any(
            isinstance(each, PictureProducer) for each in producers.values()
        ):
            unasked = CropTransformStream().producer(ProducerContext(CROP_TRANSFORM, recipe, {}, device))
            self.producers[CROP_TRANSFORM] = unasked
            self.provenances |= {CROP_TRANSFORM: unasked.provenance()}
        self.uses_models = any(each.uses_model for each in producers.values())
        roles = [role for each in producers.values() for role in each.length_roles]
        self.length_roles = tuple(dict.fromkeys(roles + ["audio"] * recipe.pad_to_audio))

    def __getstate__(self) -> dict[str, Any]:
        """A user's class may not pickle. `on_device` makes the producers again."""
        return self.__dict__ | {"producers": {}, "dependents": {}}

    def on_device(self, device: str) -> RecipeConverter:
        moved = RecipeConverter(self.recipe, device, self._stored)
        if changed := [name for name in moved.producers if moved.encoder_of(name) != self.encoder_of(name)]:
            raise ModelError(
                f"stream {changed[0]!r}: a worker finds other weights than this machine does; give every machine the "
                f"same copy, or pin one with --set streams.{changed[0]}.revision=COMMIT"
            )
        return moved

    def prepare(self, item: Item) -> Item:
        if self.recipe.mask is None or "mask" in item.inputs:
            return item
        return dataclasses.replace(item, inputs={**item.inputs, "mask": Input(self.recipe.mask)})

    def outputs(self, item: Item) -> Mapping[str, Output | str]:
        names = (name for name in self.producers if name in self.recipe.streams or FACE_TRACK in item.inputs)
        return {name: self.producers[name].output(item) for name in names}

    def planned(self, job: ClipJob) -> ClipJob:
        """Only the clip's last write tells of the streams that are needed, and are not the recipe's."""
        for name in [name for name in self.dependents if self._stored and name in job.outputs]:
            output = job.outputs[name]
            if absent := [
                other for other, by in output.streams if other not in job.outputs and not job.held(other, by)
            ]:
                job = job.without(name, f"no stream {absent[0]!r}")
                continue
            needs = {**job.recorded("needs"), **{other: each.needs for other, each in job.outputs.items()}}
            roles = tuple(dict.fromkeys(role for other, _ in output.streams for role in needs.get(other, ())))
            job = dataclasses.replace(job, outputs={**job.outputs, name: dataclasses.replace(output, needs=roles)})
        return job

    def make(self, clip: WritableClip) -> None:
        wanted = [self.producers[name] for name in clip.names]
        texts = [each for each in wanted if isinstance(each, TextProducer)]
        if len(texts) < len(wanted) or clip.retime or not clip.facts:
            with self._footage(clip) as footage:
                sound = ClipSound(clip, footage)
                self._make_pictures(clip, footage, sound, [p for p in wanted if isinstance(p, PictureProducer)])
                self._make_sound(clip, sound, [p for p in wanted if isinstance(p, SoundProducer)])
        for text in texts:
            text.write(clip)

    def make_dependent(self, clip: WritableClip, name: str, sources: Sequence[StoredRows], inputs: str) -> None:
        self.dependents[name].write(clip, sources, inputs)

    def unchanged(self, clip: PendingClip, earlier: Mapping[str, Any]) -> list[str]:
        """The video is only opened."""
        same = []
        for settings, group in by_framing(
            p for name in earlier if isinstance(p := self.producers[name], PictureProducer)
        ):
            with self._footage(clip, settings) as footage:
                same += [
                    producer.name
                    for producer in (group if footage.frames is not None else ())
                    if all(side.reads_alike(clip, footage, earlier[producer.name]) for side in producer.sides)
                ]
        return same

    def foreseen_lacks(self, job: ClipJob) -> Mapping[str, str]:
        video = job.item.inputs.get("video")
        if "audio" in job.item.inputs or not video or not is_only_pictures(video, job.stamps.get("video", "")):
            return {}
        sounds = (name for name in job.outputs if isinstance(self.producers[name], SoundProducer))
        return dict.fromkeys(job.with_dependents(sounds), _SILENT)

    def estimate(self, clip: PendingClip) -> tuple[int, int]:
        wanted = [self.producers[name] for name in clip.names]
        if clip.facts and not any(isinstance(each, PictureProducer | SoundProducer) for each in wanted):
            seconds, frames = clip.facts["num_frames"] / clip.facts["fps"], None
            rate = clip.facts["fps"] if clip.facts["height"] else None
        else:
            with self._footage(clip) as footage:
                seconds, frames, rate = footage.seconds(), footage.frames, None
        fps, size = (frames.fps, frames.size) if frames else (rate or self.recipe.fps or Fraction(25), (0, 0))
        extent = Extent(seconds, max(round(seconds * fps), self.recipe.min_frames or 1), fps, size)
        return round(sum(p.estimate_bytes(extent) for p in wanted)), sum(p.estimate_arrays() for p in wanted)

    @contextlib.contextmanager
    def _footage(self, clip: PendingClip, settings: ClipSettings | None = None) -> Iterator[Footage]:
        """The one place that decides where a clip's frames, sound and masks come from."""
        from latentstore.ingestion.file_footage import FileFootage  # A run with nothing to do loads no decoder.

        with contextlib.ExitStack() as held:
            yield FileFootage(clip, settings or self.recipe, held)

    def _make_pictures(
        self, clip: WritableClip, footage: Footage, sound: ClipSound, wanted: list[PictureProducer[Any]]
    ) -> None:
        """This also finds the clip's timeline."""
        from latentstore.ingestion.picture_pass import PicturePass

        if footage.frames is None:
            clip.lacks |= {producer.name: "no video" for producer in wanted}
            clocks = (p.rate for p in self.producers.values() if isinstance(p, SoundProducer) and p.sets_clock)
            sound.set_timeline(next(clocks, DEFAULT_RATE))
        else:
            possible = (self.producers[name] for name in clip.outputs if name in self.producers)
            limiting = [p for p in possible if isinstance(p, SideProducer) and p.length_roles]
            for settings, group in by_framing(wanted) or [(self.recipe, [])]:
                with contextlib.ExitStack() as held:
                    own = settings.sizes != self.recipe.sizes
                    framed = held.enter_context(self._footage(clip, settings)) if own else footage
                    # A side of that size takes the place of its namesake.
                    sides = {side.name: side for producer in group for side in producer.sides}
                    PicturePass(clip, framed, group, [sides.get(p.name, p) for p in limiting]).run(settings, sound)
            clip.facts |= dict(zip(("height", "width"), footage.frames.size, strict=True))

    def _make_sound(self, clip: WritableClip, sound: ClipSound, wanted: list[SoundProducer[Any]]) -> None:
        for producer in wanted:
            wave = sound.at(producer.rate)
            if producer is wanted[0]:
                clip.facts["loudness_db"] = None if wave is None else wave.loudness_db()
            if wave is None:
                clip.lacks[producer.name] = _SILENT
            else:
                producer.write(clip, wave, sound)
        if not any(isinstance(producer, SoundProducer) for producer in self.producers.values()):
            sound.measure_unused()


def _needed_of(stored: Mapping[str, Mapping[str, Any]], recipe: Recipe) -> dict[str, Mapping[str, Any]]:
    """The part of `stored` that the recipe needs and does not define."""
    outside = {other: name for name, each in recipe.streams.items() for other in each.needs}
    if other := next((other for other in outside if other not in recipe.streams and other not in stored), None):
        known = [name for name in {**recipe.streams, **stored} if name != outside[other]]
        raise UsageError(
            f"stream {outside[other]!r} is made from {other!r}, which is neither in the recipe nor stored; "
            f"{suggest(other, known) if known else 'add it to the recipe'}"
        )
    return {other: stored[other] for other in outside if other not in recipe.streams}
