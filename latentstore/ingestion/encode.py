"""`ls.encode`."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import pkgutil
import tempfile
import warnings
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

from latentstore.encoders.runtime import check_device_name
from latentstore.errors import LatentStoreWarning, MediaError, ModelError, UsageError
from latentstore.format.provenance import differences, encoder_id
from latentstore.ingestion.clip_job import Output
from latentstore.ingestion.converter import Converter, convert_clip
from latentstore.ingestion.deriving.materials import USUAL_NAMES
from latentstore.ingestion.deriving.source import as_store
from latentstore.ingestion.fetching import Fetcher
from latentstore.ingestion.kinds.custom import CustomStream
from latentstore.ingestion.kinds.encoded import Encoded
from latentstore.ingestion.pending_clip import StopRun, StoredRows, Watch, WritableClip
from latentstore.ingestion.recipe import BUILT_IN, Recipe, load_recipe
from latentstore.ingestion.recipe_choice import RecipeLike, stores_recipe
from latentstore.ingestion.recipe_converter import RecipeConverter
from latentstore.ingestion.recipe_tables import Override, as_overrides
from latentstore.ingestion.sample import sample_item
from latentstore.ingestion.sources import Item
from latentstore.ingestion.survey import survey
from latentstore.store.clip import Clip
from latentstore.store.in_memory import clip_of, empty_catalog
from latentstore.store.internals import catalog_of
from latentstore.store.made_from import MADE_FROM
from latentstore.store.names import choices, stream_list
from latentstore.store.store import Store
from latentstore.store.write.shared_objects import SharedObjects

_PADDING = ("min_frames", "pad", "pad_to_audio")  # They change which frames there are, and not how any is encoded.
_WITHOUT_MODELS = ("masks", "labels", "waveform")  # kinds that may decide a clip's length

_own_encoders: dict[tuple[type, str, str], Any] = {}


def encode(
    sample: Mapping[str, Any] | str | os.PathLike[str],
    recipe: RecipeLike | Store,
    *,
    streams: str | Iterable[str] | None = None,
    set: Mapping[str, Any] | None = None,
    pad_to_audio: bool | None = None,
    device: str = "auto",
    storage_options: Mapping[str, Any] | None = None,
) -> Clip:
    """One sample as a `Clip` in memory, with the values that `ingest` would store. Models stay loaded between calls.

    `sample` is a manifest's row, like `{"video": "a.mp4", "audio": "a.wav", "caption": "..."}`, or one file. In place
    of a file, `video` takes uint8 RGB frames, with `fps`; `audio` a waveform, with `sample_rate`; and `mask` and
    `labels` arrays. `recipe` is a name, a file, a dict, or a store or its URL: then weights and settings must be those
    that made the store. `streams` picks some, and loads only their models. `pad_to_audio` lengthens the video to its
    sound. `storage_options` serve for every URL.
    """
    check_device_name(device := str(device))
    overrides = as_overrides(set) + ([] if pad_to_audio is None else [("pad_to_audio", pad_to_audio)])
    store = None if isinstance(recipe, str) and recipe in BUILT_IN else as_store(recipe, storage_options)
    whole = _recipe(recipe, store, overrides, storage_options)
    names = list(whole.streams) if streams is None else stream_list(streams)
    converter = _with_kept_models(RecipeConverter(_narrowed(whole, names), device), device)
    if store is not None:
        _refuse_others(converter, _with_sources(converter, names), store)

    catalog, options = empty_catalog(), dict(storage_options or {})
    with tempfile.TemporaryDirectory(prefix="latentstore-") as folder, contextlib.closing(Fetcher(options)) as fetcher:
        wanted = list(converter.producers) if streams is None else names  # Some come unasked.
        chosen = _SampleConverter(converter, wanted)
        try:
            [(_, job)] = survey([sample_item(sample, Path(folder))], chosen, lambda: catalog, options)
            if isinstance(job, str):
                raise MediaError(job)
            _refuse_lacks(job.lacking, names, everything=streams is not None)
            outcome = convert_clip(job, chosen, SharedObjects(catalog), fetcher, Watch(), contextlib.nullcontext())
        except StopRun as stop:
            raise stop.error from None
        except MediaError as error:
            raise MediaError(str(error).replace(f"{folder}/", "")) from None
    for note in outcome.notes:
        warnings.warn(note.replace(f"{folder}/", ""), LatentStoreWarning, stacklevel=2)
    record = outcome.record
    assert record is not None
    _refuse_lacks({name: lack[1] for name, lack in record.sources["lacks"].items()}, names, streams is not None)
    return clip_of(catalog, dataclasses.replace(record, streams=tuple(s for s in record.streams if s.name in wanted)))


def _recipe(given: Any, store: Store | None, overrides: list[Override], options: Mapping[str, Any] | None) -> Recipe:
    if store is None:
        return load_recipe(given, overrides, options)
    if catalog_of(store).version.recipe is None:
        raise UsageError(f"{store.url} was not made by `ingest`, so it has no recipe; give a recipe's name or file")
    return stores_recipe(catalog_of(store).version.recipe, store.url, overrides)


def _narrowed(recipe: Recipe, names: list[str]) -> Recipe:
    """Without the streams that make no difference to these, so that their weights are not even looked for."""
    if not names:
        raise UsageError("streams is empty; name some, or leave it out for all")
    if unknown := [name for name in names if name not in recipe.streams]:
        raise UsageError(f"the recipe has no stream {unknown[0]!r}; {choices(unknown[0], recipe.streams)}")
    needed = list(names)
    for name in needed:
        needed += [other for other in recipe.streams[name].needs if other in recipe.streams and other not in needed]
    kept = {name: each for name, each in recipe.streams.items() if name in needed or each.kind in _WITHOUT_MODELS}
    return recipe.model_copy(update={"streams": kept})


def _with_sources(converter: RecipeConverter, names: list[str]) -> list[str]:
    """With the streams that these depend on, which must be stored for them."""
    found = list(names)
    for name in found:
        found += converter.dependents[name].stream.needs if name in converter.dependents else ()
    return list(dict.fromkeys(found))


def _with_kept_models(converter: RecipeConverter, device: str) -> RecipeConverter:
    """A class of the user's own holds its model, so it is made once. The built-in models stay in any case."""
    for producer in converter.producers.values():
        if isinstance(producer, Encoded) and isinstance(producer.stream, CustomStream):
            # By the class itself, which a notebook may define again.
            user_class = pkgutil.resolve_name(producer.stream.kind)
            key = (user_class, encoder_id(producer.own_provenance()), device)
            producer.encoder = _own_encoders.setdefault(key, producer.encoder)
    return converter


def _refuse_others(converter: RecipeConverter, names: list[str], store: Store) -> None:
    def unpadded(provenance: Mapping[str, Any]) -> Mapping[str, Any]:
        if not isinstance(clip := provenance.get("clip"), Mapping):
            # The streams that it depends on are compared themselves.
            return {key: value for key, value in provenance.items() if key != MADE_FROM}
        return {**provenance, "clip": {key: value for key, value in clip.items() if key not in _PADDING}}

    for name in names:
        # Frames or sound that `Writer` stored say nothing of how they were read.
        is_own = converter.recipe.streams[name].kind in USUAL_NAMES and "clip" not in store.streams.get(name, {})
        if name in store.streams and not is_own:
            theirs, ours = dict(unpadded(store.streams[name])), unpadded(converter.provenances[name])
            was_resampled = theirs.pop("resampled_from", None)
            if encoder_id(theirs) != encoder_id(ours):
                raise ModelError(
                    f"stream {name!r} of {store.url} was made with other weights or settings "
                    f"({'; '.join(differences(theirs, ours))}); use the store's, as with "
                    f"set={{'streams.{name}.model': FOLDER}}, or leave the stream out with streams="
                )
            if was_resampled:
                warnings.warn(
                    f"stream {name!r} of {store.url} was derived from frames or sound that had been resampled already; "
                    "this sample is resampled only once, so its values differ a little from what the store would hold",
                    LatentStoreWarning,
                    stacklevel=3,
                )


def _refuse_lacks(lacks: Mapping[str, str], names: list[str], everything: bool) -> None:
    missing = [name for name in names if name in lacks]
    if missing and (everything or missing == names):
        raise UsageError(f"stream {missing[0]!r} cannot be made, since the sample has {lacks[missing[0]]}; add that")


class _SampleConverter(Converter):
    """Makes only `names`, and the streams that cut the clip short. It also takes a caption alone."""

    def __init__(self, inner: RecipeConverter, names: list[str]) -> None:
        self._inner, self.provenances, self.length_roles = inner, inner.provenances, inner.length_roles
        limiting = (name for name, producer in inner.producers.items() if producer.length_roles)
        self._names = {*_with_sources(inner, names), *limiting}

    def prepare(self, item: Item) -> Item:
        return self._inner.prepare(item)

    def outputs(self, item: Item) -> Mapping[str, Output | str]:
        return {name: output for name, output in self._inner.outputs(item).items() if name in self._names}

    def make(self, clip: WritableClip) -> None:
        if not clip.item.inputs.keys() & {"video", "audio"}:
            clip.set_timeline(self._inner.recipe.fps or Fraction(25), 1)
            clip.retime = False
        self._inner.make(clip)

    def make_dependent(self, clip: WritableClip, name: str, sources: Sequence[StoredRows], inputs: str) -> None:
        self._inner.make_dependent(clip, name, sources, inputs)
