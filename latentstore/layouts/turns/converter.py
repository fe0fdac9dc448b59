"""Storing one row's audio, at its own rate, or its ready-made features."""

from __future__ import annotations

import contextlib
import math
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from latentstore import media
from latentstore.errors import MediaError
from latentstore.ingestion.clip_job import Output
from latentstore.ingestion.converter import Converter
from latentstore.ingestion.fetching import Fetcher
from latentstore.ingestion.pending_clip import PendingClip, WritableClip
from latentstore.ingestion.sources import Input, Item
from latentstore.layouts.importer import imported
from latentstore.layouts.tensor_files import load_pt, tensor_under
from latentstore.layouts.turns.forms import Content, content_of, feature_rows
from latentstore.layouts.turns.labels import AUDIO, FEATURES
from latentstore.layouts.turns.row_groups import BulkyCells, RowGroups
from latentstore.media.audio import SILENCE_DB
from latentstore.storage.location import redact
from latentstore.timeline import PerFrame, Rate

_FEATURE_RATE = Fraction(100)  # Whisper's. The files do not say, and no sample depends on it.
_FEATURE_CHUNK_ROWS = 256  # They are always read whole.
_INSTEAD = {AUDIO: "ready-made features", FEATURES: "audio"}


@dataclass(frozen=True)
class Payload:
    """A row's `content`; or, where that lies in Parquet `cells`, what the worker needs in order to find it."""

    state: str  # changes whenever the content does, but for a file's own bytes
    content: Content | None
    cells: tuple[BulkyCells, ...] = ()
    values: Mapping[str, Any] = field(default_factory=dict)
    folder: str = ""


class TurnConverter(Converter):
    def __init__(self, source_options: Mapping[str, Any], prefer_features: bool = False) -> None:
        self._options, self._prefer_features = source_options, prefer_features
        self._groups = RowGroups(source_options)
        self.provenances = {name: imported("turns") for name in (AUDIO, FEATURES)}

    def outputs(self, item: Item) -> Mapping[str, Output | str]:
        content, output = item.payload.content, Output(tuple(item.inputs), item.payload.state)
        return {name: _INSTEAD[name] if content and content.stream != name else output for name in self.provenances}

    def make(self, clip: WritableClip) -> None:
        content = self._content(clip.item.payload)
        clip.lacks |= {name: _INSTEAD[name] for name in clip.names if name != content.stream}
        clip.notes += filter(None, [content.note])
        with self._rows(clip, content) as (blocks, rate):
            if content.stream == FEATURES:
                sink = clip.open(FEATURES, PerFrame(), dims=("time", "mel"), chunk_rows=_FEATURE_CHUNK_ROWS)
            else:
                sink = clip.open(AUDIO, Rate(rate))
            count, energy = 0, 0.0
            for block in blocks:
                sink.append(block)
                count += len(block)
                energy += float(np.square(block, dtype=np.float64).sum()) if content.stream == AUDIO else 0
        loudness = max(SILENCE_DB, 10 * math.log10(energy / count)) if energy else SILENCE_DB
        clip.set_timeline(rate, count, loudness_db=loudness if content.stream == AUDIO else None)

    def estimate(self, clip: PendingClip) -> tuple[int, int]:
        with self._rows(clip, self._content(clip.item.payload)) as (blocks, _):
            return sum(block.nbytes for block in blocks), 1

    def _content(self, payload: Payload) -> Content:
        if payload.content:
            return payload.content
        values = dict(payload.values)
        for cell in payload.cells:
            values |= self._groups.read(cell)
        return content_of(values, payload.folder, self._prefer_features)

    @contextlib.contextmanager
    def _rows(self, clip: PendingClip, content: Content) -> Iterator[tuple[Iterable[np.ndarray], Fraction]]:
        """The stream's rows in blocks, and how many of them make a second."""
        if isinstance(content.value, np.ndarray):
            yield [content.value], Fraction(content.rate or _FEATURE_RATE)
            return
        name = redact(content.value) if isinstance(content.value, str) else "its audio"
        with self._local(clip, content.stream, content.value) as path:
            if content.stream == FEATURES:
                values = tensor_under(load_pt(path, name), name, ("log_mel", "features"))
                yield [feature_rows(values, name)], _FEATURE_RATE
                return
            with clip.decoding():
                wave = media.read_audio(path, name=name)
        if wave is None:
            raise MediaError(f"{name}: it has no sound track; name the right file")
        with wave:
            if not len(wave):
                raise MediaError(f"{name}: it is empty; correct or remove the row")
            clip.notes += wave.notes
            yield wave.blocks(), Fraction(content.rate or wave.rate)

    @contextlib.contextmanager
    def _local(self, clip: PendingClip, role: str, file: bytes | str) -> Iterator[Path]:
        if role in clip.item.inputs:
            yield clip.path(role)
        elif isinstance(file, str):
            with contextlib.closing(Fetcher(self._options)) as fetcher, fetcher.local(role, Input(file), "") as local:
                yield local.path
        else:
            with tempfile.NamedTemporaryFile(prefix="latentstore-audio-") as copy:
                copy.write(file)
                copy.flush()
                yield Path(copy.name)
