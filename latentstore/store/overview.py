"""A summary of a store, from whole columns of its catalog. No clip's own objects are read."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pyarrow.compute as pc

from latentstore.format.catalog import Catalog
from latentstore.format.commit import clips_lacking
from latentstore.format.packs import packs_of
from latentstore.format.provenance import differences
from latentstore.format.records import StreamSpec, parse_spec
from latentstore.format.schema import Slot
from latentstore.store.clip import Clip
from latentstore.store.store import Store

T = TypeVar("T")


@dataclass(frozen=True)
class Replacement:
    """Another encoder that takes over a stream's name once `lacking` reaches 0."""

    encoder: str
    differences: tuple[str, ...]
    clips: int
    lacking: int
    nbytes: int


@dataclass(frozen=True)
class StreamOverview:
    """One stream over all clips. Each tuple holds the distinct values, the commonest first."""

    name: str
    clips: int
    nbytes: int  # as stored; an array that clips share counts once
    timings: tuple[str, ...]
    dtypes: tuple[str, ...]
    shapes: tuple[tuple[int | None, ...], ...]  # None for a time axis
    codecs: tuple[str, ...]
    encoder: str  # the model's name; empty if the provenance gives none
    provenance: Mapping[str, Any]
    exact: str | None  # for latents: which of them equal a fresh encode of the window
    note: str | None
    replacement: Replacement | None
    packed_clips: int
    packed_bytes: int  # of its copies in packs, which `nbytes` leaves out


@dataclass(frozen=True)
class Overview:
    url: str
    version: int
    clips: int
    hours: float
    nbytes: int
    recipe: str | None
    columns: Mapping[str, str]  # metadata: "bool", "int", "float" or "text"
    tags: Mapping[str, int]
    streams: tuple[StreamOverview, ...]


def overview(store: Store) -> Overview:
    catalog, version = store._catalog, store._catalog.version
    streams = tuple(_stream(catalog, slot) for slot in catalog.schema.streams.values())
    seconds = pc.sum(store._table.column("duration")).as_py() if len(store) else 0
    recipe = None if version.recipe is None else str(version.recipe.get("name", "recipe"))
    nbytes = sum(stream.nbytes for stream in streams)
    columns, tags = dict(catalog.schema.columns), dict(version.tags)
    return Overview(store.url, version.number, len(store), seconds / 3600, nbytes, recipe, columns, tags, streams)


def clip_facts(clip: Clip) -> dict[str, Any]:
    """One clip and its streams, as JSON values."""
    streams = {
        name: {
            "timing": str(stream.timing),
            "dtype": stream.dtype.name,
            "shape": stream.shape,
            "dims": stream.dims,
            "codec": stream.codec,
            "nbytes": stream.nbytes,
            "encoder": encoder_name(stream.provenance),
            "exact": exactness(stream.provenance, [clip._record(name).spec]),
            "note": stream.provenance.get("note"),
            "provenance": stream.provenance,
            "attrs": stream.attrs,
            "url": clip.url(name),
        }
        for name, stream in clip.streams.items()
    }
    facts = {name: getattr(clip._facts, name) for name in ("id", "num_frames", "valid_frames", "height", "width")}
    facts["meta"] = clip.meta
    packs = [
        {"streams": [stream.name for stream, _ in held], "nbytes": sum(held[0][1].sizes)}
        for held in packs_of(clip._chosen(None)).values()
    ]
    duration = float(clip.num_frames / clip.fps)
    return facts | {"fps": str(clip.fps), "duration": duration, "streams": streams, "packs": packs}


def encoder_name(provenance: Mapping[str, Any]) -> str:
    model = provenance.get("model")
    return str((model.get("name") if isinstance(model, Mapping) else model) or "")


def exactness(provenance: Mapping[str, Any], specs: Iterable[StreamSpec]) -> str | None:
    """The encoder's own word on which latents are exact, or else what follows from their timing."""
    if provenance.get("exact"):
        return str(provenance["exact"])
    texts = (spec.timing.exactness(spec.heads) for spec in specs)
    return "; in other clips, ".join(_distinct(filter(None, texts))) or None


def _stream(catalog: Catalog, slot: Slot) -> StreamOverview:
    specs = specs_of(catalog, slot)
    clips, nbytes = _totals(catalog, slot)
    packed = catalog.column(slot.column("packed")).drop_null().to_numpy() if clips else np.empty(0, int)
    return StreamOverview(
        slot.name,
        clips,
        nbytes,
        _distinct(spec.timing.brief() for spec in specs),
        _distinct(spec.dtype for spec in specs),
        _distinct((spec.static_rows, *spec.row_shape) for spec in specs),
        _distinct(spec.codec for spec in specs),
        encoder_name(slot.provenance),
        slot.provenance,
        exactness(slot.provenance, specs),
        str(slot.provenance["note"]) if slot.provenance.get("note") else None,
        _replacement(catalog, slot),
        len(packed),
        int(packed.sum()),
    )


def specs_of(catalog: Catalog, slot: Slot) -> list[StreamSpec]:
    """The distinct specs of a stream, the commonest first."""
    if not len(catalog):
        return []
    column = catalog.column(slot.column("spec")).combine_chunks()
    counts = np.bincount(column.indices.drop_null().to_numpy())
    return [parse_spec(column.dictionary[at].as_py()) for at in np.argsort(-counts, kind="stable") if counts[at]]


def _totals(catalog: Catalog, slot: Slot) -> tuple[int, int]:
    if not len(catalog):
        return 0, 0
    sizes, contents = (catalog.column(slot.column(field)) for field in ("bytes", "content"))
    _, firsts = np.unique(contents.drop_null().to_numpy(), return_index=True)
    shared = sizes.filter(contents.is_valid()).to_numpy()[firsts].sum()
    return len(sizes) - sizes.null_count, int(shared) + (pc.sum(sizes.filter(contents.is_null())).as_py() or 0)


def _replacement(catalog: Catalog, old: Slot) -> Replacement | None:
    new = catalog.schema.incoming.get(old.name)
    if new is None:
        return None
    clips, nbytes = _totals(catalog, new)
    changes = tuple(differences(old.provenance, new.provenance))
    return Replacement(encoder_name(new.provenance), changes, clips, clips_lacking(catalog, old.name), nbytes)


def _distinct(values: Iterable[T]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(values))
