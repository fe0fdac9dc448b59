"""The rows of JSON Lines and Parquet files as items. No Parquet file's audio is read here."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import pickle
import posixpath
import re
import sqlite3
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from latentstore.errors import MediaError, UsageError
from latentstore.format.provenance import array_digest, digest
from latentstore.ingestion.sources import Input, Item, paths
from latentstore.ingestion.sources.listing import glob_listing, glob_matches, is_hidden, split_glob
from latentstore.ingestion.sources.rows import ManifestRow
from latentstore.ingestion.sources.spool import temporary_database
from latentstore.ingestion.sources.tables import table_rows
from latentstore.layouts.turns import forms, labels
from latentstore.layouts.turns.converter import Payload
from latentstore.layouts.turns.row_groups import BulkyCells, small_rows
from latentstore.storage.location import Location, locate, redact

_PARQUET = (".parquet", ".pq")
_JSON = (".jsonl", ".ndjson", ".jsonl.gz")
_HUB_REPOSITORY = re.compile(r"\Ahf://(?:datasets/|spaces/)?+[^/@]+/[^/@]+(?=/|\Z)")
_NOT_META = (*forms.COLUMNS, *labels.ALIASES, "source_file", "source_row")


@dataclass(frozen=True)
class Settings:
    source_root: str | None = None
    revision: str | None = None  # for hf:// URLs that name none
    split: str | None = None  # for rows that name none
    id_prefix: str = ""
    prefer_features: bool = False
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class _Record:
    row: ManifestRow
    folder: str  # the manifest's
    listed: tuple[str, int]  # the manifest's name, and the row's number in it
    cells: tuple[BulkyCells, ...] = ()  # the Parquet rows that it is made of, the overriding one last

    def failing(self, cause: object) -> _Record:
        return _Record(ManifestRow(self.row.origin, self.row.values, str(cause)), self.folder, self.listed)


def turn_items(source: str, settings: Settings, notes: list[str]) -> Iterator[Item]:
    """`source` is a file, a folder or a glob."""
    with_both = 0
    with contextlib.closing(temporary_database()) as database:
        database.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, uses INTEGER)")
        for record in _records(source, settings, notes):
            with_both += _may_have_both(record)
            yield _item(record, settings, database)
    if with_both and not settings.prefer_features:
        notes.append(
            f"{with_both:,} row(s) have columns for both audio and ready-made features, and their audio is stored; "
            "the original loader takes the features, as --prefer-features does"
        )


def _records(source: str, settings: Settings, notes: list[str]) -> Iterator[_Record]:
    with contextlib.closing(temporary_database()) as database:
        database.execute("CREATE TABLE waiting (url BLOB, row INTEGER, record BLOB)")
        for name, url in _manifests(_pinned(paths.absolute(source), settings), settings).items():
            for number, (row, cells) in enumerate(_rows(url, settings, notes)):
                record = _Record(row, paths.folder_of(url), (settings.id_prefix + name, number), cells)
                try:
                    place = _source_row(record, settings)
                except (MediaError, UsageError) as error:
                    record, place = record.failing(error), None
                if place is None:
                    yield record
                else:
                    waiting = place[0].encode(errors="surrogatepass"), place[1], pickle.dumps(record)
                    database.execute("INSERT INTO waiting VALUES (?, ?, ?)", waiting)
        # In the files' own order: a shuffled manifest would otherwise cost a row group for every row.
        ordered = database.execute("SELECT url, row, record FROM waiting ORDER BY url, row, rowid")
        for key, group in itertools.groupby(ordered, lambda entry: entry[0]):
            wanted = ((number, pickle.loads(data)) for _, number, data in group)
            yield from _joined(key.decode(errors="surrogatepass"), wanted, settings)


def _may_have_both(record: _Record) -> bool:
    """A Parquet file's bulky columns are not read here, so they count as filled."""
    filled = {name for name, value in record.row.values.items() if value is not None}
    filled.update(name for cell in record.cells for name in cell.columns)
    return not filled.isdisjoint(forms.AUDIO_COLUMNS) and not filled.isdisjoint(forms.FEATURE_COLUMNS)


def _pinned(url: str, settings: Settings) -> str:
    revision = settings.revision
    return _HUB_REPOSITORY.sub(lambda match: f"{match[0]}@{quote(revision, safe='')}", url) if revision else url


def _manifests(url: str, settings: Settings) -> dict[str, str]:
    """Each one's URL, by a name that stays when the dataset is moved."""

    def is_folder(path: str) -> bool:
        return bool(Location(path, settings.options).children())

    if paths.is_web(url):
        return {posixpath.basename(redact(url)): url}
    if "*" not in url and not url.endswith("/"):
        location, key = locate(url, settings.options)
        if "." in key and location.stat(key):
            return {posixpath.basename(key): url}
    folder, pattern = split_glob(url, is_folder)
    found = (info.key for info in glob_listing(Location(folder, settings.options), pattern) if not is_hidden(info.key))
    keys = [key for key in found if key.lower().endswith((*_PARQUET, *_JSON))]
    keys = sorted(key for key in keys if not pattern or glob_matches(pattern, key))
    if not keys:
        raise UsageError(f"{redact(url)} is no .jsonl or .parquet file, and holds or matches none; check the path")
    if not pattern and len({key.lower().endswith(_PARQUET) for key in keys}) > 1:
        raise UsageError(
            f"{redact(url)} holds both JSON Lines and Parquet files, which may be the same rows; "
            "name one file, or a quoted glob such as 'FOLDER/*.jsonl'"
        )
    return {key: paths.join(folder, key) for key in keys}


def _rows(url: str, settings: Settings, notes: list[str]) -> Iterator[tuple[ManifestRow, tuple[BulkyCells, ...]]]:
    name = redact(url)
    if not name.lower().endswith(_PARQUET):
        location, key = locate(url, settings.options)
        with location.open(key) as file:
            yield from ((row, ()) for row in table_rows(file, name, notes))
        return
    try:
        yield from ((row, (cell,)) for row, cell in small_rows(url, settings.options))
    except MediaError as error:
        yield ManifestRow(name, {}, str(error)), ()


def _source_row(record: _Record, settings: Settings) -> tuple[str, int] | None:
    """The Parquet file and row that a record names. In a row with `audio` of its own they only say where it is from."""
    values = record.row.values
    file, number = values.get("source_file"), values.get("source_row")
    if not file or values.get("audio") is not None or any("audio" in cell.columns for cell in record.cells):
        return None
    if not isinstance(file, str) or not re.fullmatch(r"[0-9]{1,18}(\.0)?", str(number)):
        raise MediaError(f"source_file is {file!r:.200} and source_row {number!r:.40}; give a path, and a row from 0")
    root = paths.absolute(settings.source_root) if settings.source_root else record.folder
    return _pinned(paths.resolve(root, file), settings), int(str(number).removesuffix(".0"))


def _joined(url: str, wanted: Iterator[tuple[int, _Record]], settings: Settings) -> Iterator[_Record]:
    """The records, which are in the order of their rows, with those rows' values over their own."""
    rows, count, fault = small_rows(url, settings.options), 0, None
    for number, record in wanted:
        try:
            while fault is None and count <= number:
                row, cell = next(rows)
                count += 1
        except StopIteration:
            fault = f"its source_row is past the {count} rows of {redact(url)}; rows count from 0"
        except MediaError as error:
            fault = str(error)
        merged = ManifestRow(record.row.origin, record.row.values | ({} if fault else row.values))
        yield record.failing(fault) if fault else _Record(merged, record.folder, record.listed, (*record.cells, cell))


def _item(record: _Record, settings: Settings, database: sqlite3.Connection) -> Item:
    values, origin = record.row.values, record.row.origin
    try:
        if record.row.problem:
            raise MediaError(record.row.problem)
        split = settings.split if values.get("split") is None else str(values["split"])
        plain = {key: value for key, value in values.items() if not isinstance(value, list | dict)}
        meta = {key: value for key, value in plain.items() if key not in _NOT_META}
        meta |= labels.labels_of(values) | {"split": split} | dict(zip(labels.LISTED, record.listed, strict=True))
        payload, inputs, identity = _payload(record, settings)
    except (MediaError, UsageError) as error:
        return Item(_unique(values, origin, settings, database), origin=origin, problem=str(error))
    return Item(_unique(values, identity, settings, database), inputs, meta=meta, origin=origin, payload=payload)


def _payload(record: _Record, settings: Settings) -> tuple[Payload, dict[str, Input], str]:
    """With the row's file if it has one, and what tells the row from others wherever the dataset is kept."""
    values = {name: record.row.values[name] for name in forms.COLUMNS if name in record.row.values}
    if cells := tuple(cell for cell in record.cells if cell.columns):
        place = f"{posixpath.basename(redact(cells[-1].file.url))}:{cells[-1].row}"
        state = [[cell.file.stamp, cell.row] for cell in cells], repr(values), settings.prefer_features
        return Payload(digest(state), None, cells, values, record.folder), {}, place
    content = forms.content_of(values, record.folder, settings.prefer_features)
    mark = identity = _mark(content, record.folder)
    if settings.prefer_features:
        # The id goes by the audio either way, or the option would store the row a second time.
        with contextlib.suppress(MediaError, UsageError):
            identity = _mark(forms.content_of(values, record.folder, False), record.folder)
    if isinstance(content.value, str):
        return Payload(str(content.rate), content), {content.stream: Input(content.value)}, identity
    return Payload(f"{mark}:{content.rate}", content), {}, identity


def _mark(content: forms.Content, folder: str) -> str:
    if isinstance(content.value, str):
        return redact(content.value).removeprefix(redact(folder).rstrip("/") + "/")
    if isinstance(content.value, bytes):
        return hashlib.sha256(content.value).hexdigest()
    return array_digest(content.value, None)


def _unique(values: Mapping[str, Any], identity: str, settings: Settings, database: sqlite3.Connection) -> str:
    """An id that stays when rows are added, moved or labelled anew. Only twin rows are told apart by their order."""
    name = labels.record_id(values)
    mark = digest([name, identity])[:12]
    query = "INSERT INTO ids VALUES (?, 1) ON CONFLICT (id) DO UPDATE SET uses = uses + 1"
    database.execute(query, (mark,))
    (uses,) = database.execute("SELECT uses FROM ids WHERE id = ?", (mark,)).fetchone()
    return f"{settings.id_prefix}{name[:200] or 'row'}-{mark}{f'-{uses}' if uses > 1 else ''}"
