"""The recipe of a run whose source is a store, and the one that its destination remembers afterwards."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from latentstore.errors import UsageError
from latentstore.ingestion.deriving.materials import Material, Materials
from latentstore.ingestion.options import IngestOptions
from latentstore.ingestion.recipe import Recipe, load_recipe
from latentstore.ingestion.recipe_choice import RecipeLike, remembered_recipe, stores_recipe
from latentstore.ingestion.recipe_tables import Override
from latentstore.storage.redaction import redact
from latentstore.store.internals import catalog_of
from latentstore.store.store import Store

_WITH_SIZE = ("fit", "interpolation")
_SETTLED = ("follow", "face_scale", "audio_channel")  # What these leave out is not stored.
_FRAMING = ("fps", "sizes", *_WITH_SIZE, "min_frames", "pad", "pad_to_audio", *_SETTLED)


def recipe_over(
    source: Store,
    materials: Materials,
    named: RecipeLike | None,
    overrides: Sequence[Override],
    options: IngestOptions,
) -> Recipe:
    """The named recipe, else the destination's, else the source's. What it leaves open is as it was for the source."""
    masks = {each.name: _masks_table(each) for each in materials.all.values() if each.is_of_kind("masks")}
    if named is not None:
        recipe = load_recipe(named, overrides, options.source_options, masks)
    elif remembered := remembered_recipe(options.store):
        recipe = stores_recipe(remembered, options.store.url, overrides, masks)
    elif catalog_of(source).version.recipe or not overrides:
        recipe = stores_recipe(catalog_of(source).version.recipe, source.url, overrides, masks)
    else:
        recipe = load_recipe({}, overrides, None, masks)
    if recipe.mask and redact(recipe.mask) != (catalog_of(source).version.recipe or {}).get("mask"):
        raise UsageError(
            f"the recipe's mask is a file, and with {source.url} as the source only its stored masks are read; remove "
            "that key, or first give its clips the mask with `Writer`, as a stream named 'masks'"
        )
    return _as_stored(recipe, materials)


def _masks_table(masks: Material) -> dict[str, Any]:
    settings = {key: value for key, value in masks.settings.items() if value is not None}
    ones = masks.specs[0].attrs.get("ones")
    return {"kind": "masks", **({"ones": ones} if ones in ("keep", "hide") else {}), **settings}


def stored_framing(materials: Materials) -> dict[str, Any]:
    best = [each for kind in ("waveform", "frames") for each in materials.choices(kind)[:1]]
    return {key: value for each in best for key, value in each.framing.items() if key in Recipe.model_fields}


def _as_stored(recipe: Recipe, materials: Materials) -> Recipe:
    framing = {key: value for key, value in stored_framing(materials).items() if value is not None}
    if isinstance(size := framing.get("size"), list) and len(size) == 1:
        framing["size"] = size[0]
    if recipe.sizes and recipe.sizes != Recipe.from_json({**framing, "streams": {"x": {"kind": "frames"}}}).sizes:
        framing = {key: value for key, value in framing.items() if key not in _WITH_SIZE}
    given = {key for key in recipe.model_fields_set if getattr(recipe, key) is not None}
    for key in given.intersection(_SETTLED) if framing else ():
        if getattr(recipe, key) != (stored := framing.get(key, Recipe.model_fields[key].default)):
            raise UsageError(
                f"the recipe says {key} = {getattr(recipe, key)!r}, but the source was stored with {stored!r}; leave "
                "that key out, or ingest the files"
            )
    changes: list[Override] = [(key, value) for key, value in framing.items() if key not in given]
    for name, stream in recipe.streams.items():
        # A mask that hides what it marks must not be taken for one that keeps it.
        if stream.kind == "masks" and "ones" not in stream.model_fields_set and getattr(stream, "input", "") == "mask":
            stored = materials.choices("masks", name, {})
            if stored and _masks_table(stored[0]).get("ones") == "hide":
                changes.append((f'streams."{name}".ones', "hide"))
    return recipe.changed(changes)


def refuse_other_rate(recipe: Recipe, materials: Materials, url: str) -> None:
    """In place, where the store's clips all have one rate."""
    stored = stored_framing(materials).get("fps", "source")
    if stored not in ("source", str(recipe.fps)):
        raise UsageError(
            f"the recipe says fps = {recipe.fps}, and {url} has {stored}; a clip's streams share one timeline, so "
            "leave fps out, or ingest into another store"
        )


def to_remember(recipe: Recipe, made: Collection[str], earlier: Mapping[str, Any] | None) -> Mapping[str, Any]:
    """In place, a recipe adds its streams to the store's, if new clips could be given them in the same run.

    That is not so if it frames them otherwise, or if some are not among those `made`, since the store has its own.
    """
    if earlier is None:
        return recipe.to_json()
    before = Recipe.from_json(earlier)
    if recipe.streams.keys() - set(made) or any(getattr(before, key) != getattr(recipe, key) for key in _FRAMING):
        return earlier
    added = {name: table for name, table in recipe.to_json()["streams"].items() if _is_new(name, recipe, before)}
    return {**earlier, "streams": {**earlier["streams"], **added}}


def _is_new(name: str, recipe: Recipe, before: Recipe) -> bool:
    return name not in before.streams or before.streams[name].model_dump() != recipe.streams[name].model_dump()
