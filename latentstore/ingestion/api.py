"""`ls.ingest`."""

from __future__ import annotations

import os
import signal
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from latentstore.errors import UsageError
from latentstore.ingestion.options import IngestOptions, options_for_sources, parse_shard
from latentstore.ingestion.recipe_choice import RecipeLike
from latentstore.ingestion.recipe_tables import as_overrides
from latentstore.ingestion.runner import run_recipe
from latentstore.ingestion.summary import Summary
from latentstore.storage.location import Location
from latentstore.store.internals import catalog_of
from latentstore.store.names import stream_list
from latentstore.store.store import Store

if TYPE_CHECKING:
    import pandas as pd


def ingest(
    source: str | os.PathLike[str] | Iterable[Mapping[str, Any]] | pd.DataFrame | Store,
    store: str | os.PathLike[str] | Store,
    recipe: RecipeLike | None = None,
    *,
    set: Mapping[str, Any] | None = None,
    where: str | None = None,
    columns: Mapping[str, str] | None = None,
    root: str | os.PathLike[str] | None = None,
    encoding: str | None = None,
    header: str | Sequence[str] | None = None,
    images: bool = False,
    workers: int | None = None,
    device: str = "auto",
    ray: str | None = None,
    shard: tuple[int, int] | str | None = None,
    replace: str | Sequence[str] | None = None,
    dry_run: bool = False,
    failures: str | os.PathLike[str] | None = None,
    decode_timeout: float = 300.0,
    storage_options: Mapping[str, Any] | None = None,
    source_options: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> Summary:
    """Encode clips into a store, as `latentstore ingest` does. Calling it again does only what has changed.

    `source` is a file, folder, glob or manifest, or a manifest's rows as dicts or a DataFrame. `recipe` is a built-in
    name, a TOML file or a dict; by default, the store's last. `set` changes its keys, as in `{"size": [480, 832],
    "streams.masks": None}`. The other arguments are the command's flags; see docs/ingest.md.

    If `source` is a store or its URL, the streams are made from its frames, sound, masks and captions, for the clips
    that match `where`. `store` may then be the same one.

    A bad clip raises nothing: the summary has the counts `stored`, `skipped` and `failed`, and `failures` gives each
    cause by id. Ctrl-C commits the finished clips before it raises `KeyboardInterrupt`.
    """
    location = _location(store, storage_options)
    named = os.fspath(source) if isinstance(source, str | os.PathLike) else ""
    causes: dict[str, str] = {}
    planned: dict[str, str] = {}
    options = IngestOptions(
        store=location,
        source_options=options_for_sources(source_options, location, named),
        workers=workers,
        device=str(device),
        ray=ray,
        shard=parse_shard(shard),
        replace=tuple(stream_list(() if replace is None else replace, "replace")),
        dry_run=dry_run,
        failures=None if failures is None else Path(failures).expanduser(),
        decode_timeout=decode_timeout,
        progress=progress,
        on_failure=causes.__setitem__,
        on_plan=planned.__setitem__,
    )
    summary = run_recipe(
        source,
        options,
        recipe,
        as_overrides(set),
        where,
        columns=columns,
        root=root,
        encoding=encoding,
        header=header,
        images=images,
    )
    summary.failures, summary.planned = causes, planned
    if summary.stopped:
        # The program's own handler is back in place, and has yet to hear of it.
        signal.raise_signal(signal.Signals[summary.stopped])
    return summary


def _location(store: str | os.PathLike[str] | Store, storage_options: Mapping[str, Any] | None) -> Location:
    if not isinstance(store, Store):
        return Location(store, storage_options)
    if storage_options:
        raise UsageError("storage_options has no effect on a store that is already open; pass its URL instead")
    return catalog_of(store).location
