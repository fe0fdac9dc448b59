"""The clips of one store that a dataset serves, sorted by bucket, as arrays that a whole machine shares."""

from __future__ import annotations

import collections
import dataclasses
import hashlib
import json
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import latentstore
from latentstore.errors import UsageError
from latentstore.format.chunks import crc32c
from latentstore.format.records import parse_spec
from latentstore.format.segment import GROUP_ROWS
from latentstore.store.clip import Clip
from latentstore.store.internals import catalog_of, clip_at, positions_of, table_of
from latentstore.store.store import Store
from latentstore.training.options import Filters
from latentstore.training.rule import WindowRule
from latentstore.training.windows import ClipForm, WindowStarts

_LAYOUT = 3  # Part of the table's key. Raise it when the same arguments would give another table.
_HASH_ROWS = 1 << 16


class Judge(Protocol):
    """The dataset's part in a selection."""

    _rule: WindowRule
    _filters: Filters
    _lengths: tuple[int, ...]
    _fit: str
    _mixes_lengths: bool
    _narrows_clips: bool
    _narrowed_reason: str

    def _key(self) -> Any: ...
    def _drops(self, store: Store, kept: np.ndarray) -> Iterator[tuple[str, np.ndarray]]: ...
    def _place(self, store: Store, kind: ClipForm, which: int) -> WindowStarts: ...
    def _starts(self, clip: Clip | None, placement: WindowStarts) -> Sequence[int]: ...
    def _bucket_of(self, kind: ClipForm, length: int) -> Any: ...


class Selection:
    """A *row* is a served clip, at one length. Rows are sorted by bucket, and then by id.

    `kinds` has a number for each row, equal for clips of one form at one length. Modulo the number of the dataset's
    lengths, it says which of those that is.
    """

    def __init__(self, store: Store, judge: Judge) -> None:
        self.store = store
        schema = catalog_of(store).schema
        # A filter may name any column, and what a name means depends on the whole schema.
        columns = [[slot.column("") for slot in schema.streams.values()], list(schema.columns.items())]
        given = [dataclasses.asdict(judge._rule), vars(judge._filters), judge._key()]
        key = ["selection", _LAYOUT, latentstore.__version__, columns, given]
        table = catalog_of(store).memo(key, lambda: _build(store, judge))
        summary = json.loads(table.schema.metadata[b"summary"])
        self.left_out: dict[str, int] = summary["left_out"]
        self.unservable: bool = summary["unservable"]
        self.buckets: dict[str, int] = summary["buckets"]  # how many rows each has, in order
        self.lengths: dict[str, int] = summary["lengths"]  # of each bucket's windows, if the dataset mixes lengths
        self.faults: dict[str, str] = summary["faults"]  # why no clip could have some of those lengths
        self.clips: int = summary["clips"]
        self.checksum: int = summary["checksum"]
        self.positions, self.kinds = table["position"].to_numpy(), table["kind"].to_numpy()
        # Running totals of each row's windows, and of its weight.
        self.windows = table["windows"].to_numpy()
        self.weights = table["weight"].to_numpy() if judge._filters.weights else None
        self.window_weights = table["window_weight"].to_numpy() if judge._filters.weights else None

    def rows_of(self, clip_ids: Sequence[str]) -> list[int]:
        return np.flatnonzero(_is_listed(self.store, clip_ids)[self.positions]).tolist()


def unserved(selections: Sequence[Selection], ids: Sequence[str], exclude: Sequence[str]) -> Iterator[str]:
    """A warning for each length, `ids` or `exclude` that names something which none of the stores has."""
    stores = [selection.store for selection in selections]
    for length, fault in selections[0].faults.items():
        if all(length in selection.faults for selection in selections):
            yield f"the length {length} is never served: a clip {fault}"
    found = zip(ids, *(positions_of(store, ids) for store in stores if ids), strict=True)
    absent = [each for each, *positions in found if set(positions) == {None}]
    # A clip that `rm` has removed since is still found, by its tombstone.
    unknown = [each for each in exclude if not any(catalog_of(store).find(each) for store in stores)]
    for option, missing in (("ids", absent), ("exclude", unknown)):
        if missing:
            yield f"{option} names {len(missing)} clip(s) that no store has, such as {missing[0]!r}"


def _is_listed(store: Store, clip_ids: Sequence[str]) -> np.ndarray:
    return pc.is_in(catalog_of(store).column("id"), pa.array(clip_ids, pa.large_string())).to_numpy()


def _build(store: Store, judge: Judge) -> pa.Table:
    left_out: collections.Counter[str] = collections.Counter()
    kept = np.ones(len(store), bool)
    weights = None if judge._filters.weights is None else _weights(store, judge._filters.weights)
    for drops in (_filtered(store, judge._filters, weights), judge._drops(store, kept)):
        for reason, dropped in drops:
            left_out[reason] += int((kept & dropped).sum())
            kept &= ~dropped
    positions = np.flatnonzero(kept)

    kinds, codes = _kinds(store, judge._rule.names, positions)
    counts, each = np.bincount(codes), max(1, len(judge._lengths))
    placements = [judge._place(store, kind, which) for kind in kinds for which in range(each)]
    fitting = np.array([len(placement.starts) > 0 for placement in placements], bool).reshape(len(kinds), each)
    for number in np.flatnonzero(~fitting.any(1)):
        left_out[placements[number * each].reason] += int(counts[number])
    if judge._fit == "longest":
        fitting &= fitting[:, ::-1].cumsum(1)[:, ::-1] == 1
    labels = [""] * len(placements)
    for number in np.flatnonzero(fitting):
        bucket = judge._bucket_of(kinds[number // each], length := placements[number].length)
        labels[number] = json.dumps([length, bucket] if judge._mixes_lengths else bucket)
    clips, which = np.nonzero(fitting[codes])
    positions, codes = positions[clips], codes[clips] * each + which
    windows = np.array([len(judge._starts(None, placement)) for placement in placements], np.int64)[codes]
    if judge._narrows_clips:
        narrowed = np.flatnonzero(windows)
        for at, clip in zip(narrowed, _clips(store, positions[narrowed]), strict=True):
            windows[at] = len(judge._starts(clip, placements[codes[at]]))
        left_out[judge._narrowed_reason] += int((windows[narrowed] == 0).sum())

    names, numbers = np.unique(np.array(labels, object), return_inverse=True)
    buckets, served = numbers[codes], np.flatnonzero(windows)
    order = served[np.argsort(buckets[served], kind="stable")]
    positions, windows = positions[order], windows[order]
    columns = {"position": positions.astype(np.int32), "kind": codes[order].astype(np.int32)}
    columns["windows"] = np.cumsum(windows)
    if weights is not None:
        columns |= {"weight": np.cumsum(weights[positions]), "window_weight": np.cumsum(weights[positions] * windows)}
    summary = {
        "left_out": {reason: count for reason, count in left_out.most_common() if count},
        "unservable": any(placement.unservable for placement in placements),
        "buckets": {name: n for name, n in zip(names, np.bincount(buckets[order]).tolist(), strict=False) if n},
        "lengths": {label: p.length for label, p in zip(labels, placements, strict=True) if judge._mixes_lengths},
        "faults": _faults(placements, each) if each > 1 else {},
        "clips": int(np.count_nonzero(np.bincount(positions))),
        "checksum": crc32c(b"".join(values.tobytes() for name, values in columns.items() if name != "kind")),
    }
    return pa.table(columns, metadata={"summary": json.dumps(summary)})


def _faults(placements: Sequence[WindowStarts], each: int) -> dict[str, str]:
    """For each length that the streams do not serve in any clip, the reason of one."""
    return {
        str(faulty[0].length): faulty[0].reason
        for same in (placements[which::each] for which in range(each))
        if (faulty := [p for p in same if p.unservable]) and not any(len(p.starts) for p in same)
    }


def _filtered(store: Store, filters: Filters, weights: np.ndarray | None) -> Iterator[tuple[str, np.ndarray]]:
    """Each reason to leave clips out, with a bool per position."""
    if not len(store):
        return
    if filters.ids is not None:
        yield "is not named in ids=", ~_is_listed(store, filters.ids)
    if filters.where is not None:
        yield f"does not match where={filters.where!r}", ~table_of(store).matches(filters.where)
    if filters.split is not None:
        groups = table_of(store).column(filters.split_by or "id")
        # A clip of an unknown speaker could be of one in the other split.
        yield f"has no {filters.split_by!r} to split by", groups.is_null().to_numpy()
        held_out = _hashes(groups) < np.uint64(filters.val_fraction * 2**64)
        yield f"is not in the {filters.split!r} split", held_out != (filters.split == "val")
    if weights is not None:
        yield f"has no {filters.weights!r} above zero to weigh it by", ~(weights > 0)


def _hashes(groups: pa.ChunkedArray) -> np.ndarray:
    """64 bits per value, which depend on nothing else: not the seed, the store or its other clips."""

    def digest(value: Any) -> bytes:
        # A column of whole numbers turns into floats when a fraction joins it.
        text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
        return hashlib.blake2b(text.encode(), digest_size=8).digest()

    slices = (groups.slice(at, _HASH_ROWS).to_pylist() for at in range(0, len(groups), _HASH_ROWS))
    return np.frombuffer(b"".join(b"".join(map(digest, values)) for values in slices), "<u8")


def _weights(store: Store, name: str) -> np.ndarray:
    column = table_of(store).column(name)
    if pa.types.is_large_string(column.type):
        raise UsageError(f"weights = {name!r} is a column of text; name a column of numbers")
    weights = column.cast(pa.float64(), safe=False).to_numpy()
    if len(bad := np.flatnonzero((weights < 0) | np.isinf(weights))):
        clip_id = clip_at(store, int(bad[0])).id
        raise UsageError(f"clip {clip_id!r} has the weight {name} = {weights[bad[0]]}; use finite numbers from zero up")
    return weights


def _kinds(store: Store, streams: Sequence[str], positions: np.ndarray) -> tuple[list[ClipForm], np.ndarray]:
    """The distinct kinds of these clips, and the number of each clip's."""
    if not len(positions):
        return [], np.zeros(0, np.int64)
    catalog = catalog_of(store)
    slots = {name: catalog.schema.streams[name] for name in streams if name in catalog.schema.streams}
    names = ["num_frames", "valid_frames", "fps", *(slot.column("spec") for slot in slots.values())]
    columns = [catalog.column(name).combine_chunks() for name in names]
    codes = np.zeros(len(positions), np.int64)
    for column in columns:
        encoded = column.dictionary_encode()
        values = encoded.indices.fill_null(len(encoded.dictionary)).to_numpy()[positions]
        pairs = pa.array(codes * (len(encoded.dictionary) + 1) + values)
        codes = pairs.dictionary_encode().indices.to_numpy().astype(np.int64)
    examples = np.empty(codes.max() + 1, np.int64)
    examples[codes] = positions
    kinds = []
    for frames, valid, fps, *texts in zip(*(column.take(examples).to_pylist() for column in columns), strict=True):
        specs = {name: parse_spec(text) for name, text in zip(slots, texts, strict=True) if text is not None}
        kinds.append(ClipForm(specs, frames, valid, Fraction(fps)))
    return kinds, codes


def _clips(store: Store, positions: np.ndarray) -> Iterator[Clip]:
    for at in range(0, len(positions), 16 * GROUP_ROWS):
        some = positions[at : at + 16 * GROUP_ROWS].tolist()
        catalog_of(store).preload(map(catalog_of(store).row_at, some), [])
        yield from (clip_at(store, at) for at in some)
