"""A SpeakerVid clip as streams: those of a recipe, and the loudness of each frame."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from latentstore import media
from latentstore.errors import MediaError, UsageError
from latentstore.ingestion.clip_job import Output
from latentstore.ingestion.converter import Converter
from latentstore.ingestion.kinds.base import TextProducer
from latentstore.ingestion.kinds.frames import FramesStream
from latentstore.ingestion.kinds.masks import MasksStream
from latentstore.ingestion.kinds.waveform import WaveformStream
from latentstore.ingestion.pending_clip import PendingClip, StoredRows, WritableClip
from latentstore.ingestion.recipe import Recipe, load_recipe
from latentstore.ingestion.recipe_converter import RecipeConverter
from latentstore.ingestion.sources import Item
from latentstore.layouts.speakervid import energy
from latentstore.timeline import PerFrame

_RECIPE: dict[str, Any] = {
    "name": "speakervid",
    "fps": "source",
    "size": [720, 1072],
    "fit": "stretch",
    "interpolation": "linear",
    "streams": {
        "frames": {"kind": "frames"},
        "masks": {"kind": "masks", "input": "labels"},
        "audio": {"kind": "waveform"},
    },
}


def choose_recipe(named: str | None, overrides: Sequence[str], storage_options: Mapping[str, Any] | None) -> Recipe:
    """The layout's own recipe, with the keys and streams of the `named` one laid over it, and then `overrides`."""
    table = _RECIPE
    if named is not None:
        other = load_recipe(named, (), storage_options).model_dump(mode="json", exclude_unset=True)
        if other["streams"].get("masks", {}).get("input") != "labels":
            other["streams"].pop("masks", None)  # These clips have no mask file.
        table = table | other | {"streams": table["streams"] | other["streams"]}
    recipe = Recipe.from_json(table, overrides)
    for name, kind in (("frames", FramesStream), ("masks", MasksStream), ("audio", WaveformStream)):
        if not isinstance(recipe.streams.get(name), kind):
            wanted = _RECIPE["streams"][name]["kind"]
            raise UsageError(f"this layout needs the stream {name!r} with kind = {wanted!r}; leave it in the recipe")
    if energy.STREAM in recipe.streams:
        raise UsageError(f"this layout makes the stream {energy.STREAM!r} itself; give yours another name")
    return recipe


class SpeakerVidConverter(Converter):
    def __init__(self, inner: RecipeConverter) -> None:
        self._inner, self.uses_models = inner, inner.uses_models
        self.provenances = {**inner.provenances, energy.STREAM: {**inner.provenances["audio"], "kind": "energy"}}

    def on_device(self, device: str) -> SpeakerVidConverter:
        return SpeakerVidConverter(self._inner.on_device(device))

    def prepare(self, item: Item) -> Item:
        # A caption is an input only where it is encoded. As metadata, it outlives a later ingest that gives none.
        if any(isinstance(producer, TextProducer) for producer in self._inner.producers.values()):
            item = dataclasses.replace(item, caption=item.meta["caption"])
        return self._inner.prepare(item)

    def outputs(self, item: Item) -> Mapping[str, Output | str]:
        outputs = self._inner.outputs(item)
        return {**outputs, energy.STREAM: outputs["audio"]}

    def make(self, clip: WritableClip) -> None:
        with _recipes_names(clip):
            self._inner.make(clip)
        if "frames" in clip.lacks:
            raise MediaError(f"{clip.label('video')}: it has no pictures; check the clip's row in --keys")
        if energy.STREAM in clip.names:
            self._write_energy(clip)

    def make_dependent(self, clip: WritableClip, name: str, sources: Sequence[StoredRows], inputs: str) -> None:
        self._inner.make_dependent(clip, name, sources, inputs)

    def unchanged(self, clip: PendingClip, earlier: Mapping[str, Any]) -> list[str]:
        return self._inner.unchanged(clip, earlier)

    def estimate(self, clip: PendingClip) -> tuple[int, int]:
        with _recipes_names(clip):
            size, arrays = self._inner.estimate(clip)
        return size, arrays + (energy.STREAM in clip.names)

    def _write_energy(self, clip: WritableClip) -> None:
        recipe, fps, frames = self._inner.recipe, clip.facts["fps"], clip.facts["num_frames"]
        stream = recipe.streams["audio"]
        assert isinstance(stream, WaveformStream)
        # The span of sound that the recipe keeps.
        seconds = (frames if recipe.pad_to_audio else clip.facts["valid_frames"]) / fps
        with clip.decoding():
            wave = media.read_audio(clip.path("audio"), stream.rate, max_seconds=seconds, name=clip.label("audio"))
        assert wave is not None, "the recipe has read this file"
        with wave:
            kept = wave.cut(math.floor(seconds * wave.rate))
            values, clip.meta[energy.WAV_SAMPLES] = energy.frame_energy(kept, frames, fps), len(kept)
        clip.open(energy.STREAM, PerFrame(), in_catalog=True).append(values)


@contextlib.contextmanager
def _recipes_names(clip: PendingClip) -> Iterator[None]:
    names, clip.names = clip.names, [name for name in clip.names if name != energy.STREAM]
    try:
        yield
    finally:
        clip.names = names
