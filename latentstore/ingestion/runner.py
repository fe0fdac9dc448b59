"""A whole run, as the commands and `ls.ingest` share it: from a source and a recipe to the summary."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from latentstore.errors import UsageError
from latentstore.ingestion import pipeline
from latentstore.ingestion.converter import Converter
from latentstore.ingestion.deriving.converter import StoredClipConverter
from latentstore.ingestion.deriving.materials import Materials
from latentstore.ingestion.deriving.recipe import recipe_over, refuse_other_rate, to_remember
from latentstore.ingestion.deriving.source import StoredClips, as_store
from latentstore.ingestion.dry_run import dry_run
from latentstore.ingestion.options import IngestOptions
from latentstore.ingestion.progress_bars import progress_bar
from latentstore.ingestion.recipe import Recipe
from latentstore.ingestion.recipe_choice import RecipeLike, choose_recipe
from latentstore.ingestion.recipe_converter import RecipeConverter
from latentstore.ingestion.recipe_tables import Override
from latentstore.ingestion.reporter import Reporter
from latentstore.ingestion.request import IngestRequest, current_catalog
from latentstore.ingestion.sources import Source, open_source
from latentstore.ingestion.summary import Summary
from latentstore.ingestion.table_source import as_rows
from latentstore.store.internals import catalog_of, with_catalog
from latentstore.store.store import Store


def run_recipe(
    source: Any,
    options: IngestOptions,
    named: RecipeLike | None,
    overrides: Sequence[Override],
    where: str | None = None,
    **reading: Any,
) -> Summary:
    """`reading` holds the keywords of `open_source`."""
    if (stored := as_store(source, options.source_options)) is not None:
        if flag := next((key for key, value in reading.items() if value), None):
            flag = "column" if flag == "columns" else flag
            raise UsageError(f"--{flag} is for files, and {stored.url} is a store; leave it out")
        return _derive(stored, options, named, overrides, where)
    if where is not None:
        raise UsageError("--where chooses among a store's clips, and the source is no store; leave it out")
    recipe = choose_recipe(named, overrides, options.store, options.source_options)
    options = _where_its_classes_are(recipe, options)
    clips = _open(source, options, reading)
    with contextlib.closing(clips):
        dependent = any(stream.needs_stored_rows for stream in recipe.streams.values())
        slots = current_catalog(options.store).schema.streams if dependent else {}
        converter = RecipeConverter(recipe, options.device, {name: slot.provenance for name, slot in slots.items()})
        return run_converter(clips, converter, options, "ingest", recipe.to_json())


def _derive(
    source: Store, options: IngestOptions, named: RecipeLike | None, overrides: Sequence[Override], where: str | None
) -> Summary:
    dest = current_catalog(options.store)
    # A folder that was copied by hand has the same UUID.
    places = {
        os.path.realpath(at.local_path) if at.local_path else at.url
        for at in (dest.location, catalog_of(source).location)
    }
    in_place = dest.version.store == catalog_of(source).version.store and len(places) == 1
    clips = StoredClips(source, where, records=not in_place)
    if in_place:
        source = with_catalog(source, dest)  # New streams must agree with the frames that they go beside.
    materials = Materials(catalog_of(source))
    recipe = recipe_over(source, materials, named, overrides, options)
    if in_place:
        refuse_other_rate(recipe, materials, source.url)
    options = _where_its_classes_are(recipe, options)
    if source.url.startswith("memory://"):
        options = dataclasses.replace(options, workers=0)
    converter = StoredClipConverter(recipe, options.device, source, materials, in_place, options.replace)
    remembered = to_remember(recipe, converter.provenances, dest.version.recipe if in_place else None)
    return run_converter(clips, converter, options, "ingest", remembered)


def run_converter(
    source: Source, converter: Converter, options: IngestOptions, action: str, recipe: Mapping[str, Any] | None
) -> Summary:
    """`recipe` is for the store to remember."""
    if options.store.url.startswith("memory://"):
        options = dataclasses.replace(options, workers=0)  # No other process can reach this one's memory.
    request = IngestRequest(**vars(options), source=source, converter=converter, recipe=recipe, action=action)
    with (
        progress_bar() if options.progress else contextlib.nullcontext() as bar,
        contextlib.closing(Reporter(options, bar)) as reporter,
    ):
        for note in source.notes:
            reporter.note(note)
        if options.device not in ("auto", "cpu") and not converter.uses_models:
            reporter.note(f"--device {options.device} has no effect, because this run has no models")
        summary = (dry_run if options.dry_run else pipeline.ingest)(request, reporter)
    summary.failures_file = reporter.listed
    return summary


def _open(source: Any, options: IngestOptions, reading: Mapping[str, Any]) -> Source:
    """The one place that tells the sorts of source apart."""
    return open_source(as_rows(source), options.source_options, **reading)


def _where_its_classes_are(recipe: Recipe, options: IngestOptions) -> IngestOptions:
    """Workers never run the user's script or notebook, and so cannot import a class that it defines."""
    kind = next((kind for kind in recipe.custom_kinds if kind.startswith("__main__:")), None)
    if kind is None:
        return options
    if options.workers or options.ray:
        raise UsageError(
            f"the class {kind!r} exists only in this process, so workers cannot use it; move it into a module that "
            "they can import, or leave out workers and ray"
        )
    return dataclasses.replace(options, workers=0)
