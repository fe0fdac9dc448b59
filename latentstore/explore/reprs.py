"""How a `Store` and a `Clip` print, as text and in Jupyter. All of it comes from the catalog; no chunk is read."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from latentstore.explore.roles import role_of
from latentstore.explore.rows import ragged_offsets
from latentstore.explore.window import MAX_VIDEO_FPS
from latentstore.format.records import StreamRecord
from latentstore.storage.sizes import format_size
from latentstore.store.clip import Clip
from latentstore.store.internals import catalog_of, records_of
from latentstore.store.overview import Overview, StreamOverview, encoder_name, overview
from latentstore.store.store import Store
from latentstore.timeline import HEADS, MAIN, phase_part
from latentstore.wording import counted, duration, escaped, number, one_line

Blocks = Sequence[tuple[int, int]]  # frames [first, stop)

_MOST_BLOCKS = 130  # More could not be told apart.
_MOST_LISTED = 20
_BAR_CHARS = 32
_LANE_PIXELS = 12
_COLOURS = {"frames": "#3f83c9", "mask": "#e0568c", "labels": "#e0568c", "latents": "#8a63d2", "waveform": "#2a9d8f"}
_COLOURS |= {"features": "#e39b2d", "ragged": "#d9694a"}
_CELL = "text-align:left;padding:3px 14px 3px 0;white-space:nowrap"
STREAM_HEADER = ("stream", "shape", "dtype", "timing", "clips", "size", "encoder")


def store_text(store: Store) -> str:
    """Only what opening the store has already read, so that printing one never waits for the network."""
    names = {name: _encoder(provenance) for name, provenance in store.streams.items()}
    streams = [f"{name} ({one_line(model, 60)})" if model else name for name, model in names.items()]
    lines = [f"<Store {store.url!r}: {counted(len(store), 'clip')} at version {store.version}>"]
    for label, items in (("streams: ", streams), ("metadata:", [*catalog_of(store).schema.columns])):
        lines += [f"  {label} {_listed(items)}"] if items else []
    return "\n".join(lines)


def store_html(store: Store) -> str:
    summary = overview(store)
    rows = [[escaped(cell, 120) for cell in stream_cells(stream)] for stream in summary.streams]
    facts = [(stream.name, stream.note) for stream in summary.streams if stream.note]
    facts += [("metadata", _listed([*summary.columns]))] if summary.columns else []
    facts += [("ids", _listed([*itertools.islice(store, 6)], 5))] if len(store) else []
    return _card("Store", store.url, store_facts(summary), _table(STREAM_HEADER, rows) if rows else "", facts)


def store_facts(summary: Overview) -> list[str]:
    facts = [counted(summary.clips, "clip"), duration(summary.hours * 3600), format_size(summary.nbytes)]
    return [*facts, f"version {summary.version}", *([f"recipe {summary.recipe}"] if summary.recipe else [])]


def stream_cells(stream: StreamOverview) -> list[str]:
    """Plain text under `STREAM_HEADER`."""
    kinds = [[_shape(shape) for shape in stream.shapes], stream.dtypes, stream.timings]
    commonest = [_listed(values, 2) for values in kinds]
    return [stream.name, *commonest, f"{stream.clips:,}", format_size(stream.nbytes), stream.encoder]


def clip_text(clip: Clip) -> str:
    end = duration(float(clip.num_frames / clip.fps))
    rows = [["", "", "", "", f"0 s{end:>{_BAR_CHARS - 3}}"]]
    for record in records_of(clip, None):
        bars = [(name, _bar(blocks, clip.num_frames, record)) for name, blocks in _lanes(record, clip.num_frames)]
        rows.append([*_clip_cells(clip, record)[:4], bars[0][1] if bars else "." * _BAR_CHARS])
        rows += [["", "", "", f"  {name}", bar] for name, bar in bars[1:]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    meta = [f"  {one_line(key, 40)}: {one_line(value, 100)}" for key, value in _meta(clip)]
    return "\n".join([f"<Clip {clip.id!r}: {_length(clip)}>", *lines, *meta])


def clip_html(clip: Clip) -> str:
    rows, seconds = [], float(clip.num_frames / clip.fps)
    for record in records_of(clip, None):
        name, *cells = (escaped(cell, 120) for cell in _clip_cells(clip, record))
        rows.append([name, _timeline(record, clip.num_frames), *cells])
    ruler = (
        '<div style="display:flex;justify-content:space-between;min-width:260px">'
        + "".join(f"<span>{duration(seconds * share)}</span>" for share in (0, 0.5, 1))
        + "</div>"
    )
    facts = [_length(clip), duration(seconds), format_size(sum(info.nbytes for info in clip.streams.values()))]
    table = _table(("stream", ruler, "shape", "dtype", "timing", "size", "encoder"), rows)
    return _card("Clip", clip.id, facts, table, _meta(clip))


def _length(clip: Clip) -> str:
    if clip.fps > MAX_VIDEO_FPS:
        return f"{counted(clip.num_frames, 'sample')} at {clip.fps} Hz"
    padding = f", the last {clip.num_frames - clip.valid_frames:,} padding" * (clip.valid_frames < clip.num_frames)
    return f"{counted(clip.num_frames, 'frame')} at {clip.fps} fps{padding}"


def _meta(clip: Clip) -> list[tuple[str, object]]:
    known = [(k, number(v) if isinstance(v, float) else v) for k, v in clip.meta.items() if v is not None]
    more = [("…", f"{len(known) - _MOST_LISTED} more in .meta")] if len(known) > _MOST_LISTED else []
    return [*known[:_MOST_LISTED], *more]


def _clip_cells(clip: Clip, record: StreamRecord) -> list[str]:
    info = clip.streams[record.name]
    cells = [record.name, _shape(info.shape), record.spec.dtype, info.timing.brief()]
    return [*cells, format_size(info.nbytes), _encoder(record.provenance)]


def _encoder(provenance: Mapping[str, Any]) -> str:
    name = encoder_name(provenance)
    return "dct, not a VAE" if name == "dct" else name


def _shape(shape: Iterable[int | None]) -> str:
    return f"[{', '.join('t' if size is None else str(size) for size in shape)}]"


def _listed(items: Sequence[str], most: int = _MOST_LISTED) -> str:
    return ", ".join(one_line(item, 120) for item in items[:most]) + (", …" if len(items) > most else "")


def _lanes(record: StreamRecord, num_frames: int) -> list[tuple[str, Blocks]]:
    """The frames that each row covers, for each part; or that each segment does. A static stream has no lane."""
    timing, whole = record.spec.timing, [(0, num_frames)]
    if record.spec.static:
        return []
    if timing.remembers:
        lanes: list[tuple[str, Blocks]] = []
        hop = timing.stride // timing.phases
        for phase in range(timing.phases):
            first = phase * hop
            stops = range(first + 1, num_frames + 1, timing.stride)
            blocks = [(max(first, stop - timing.stride), stop) for stop in stops[: _MOST_BLOCKS + 1]]
            lanes.append((phase_part(phase), blocks if len(stops) <= _MOST_BLOCKS else [(first, stops[-1])]))
        heads = range(0, num_frames, hop)
        marks = [(frame, frame + 1) for frame in heads] if len(heads) <= _MOST_BLOCKS else whole
        return lanes + ([(HEADS, marks)] if record.spec.heads else [])
    if timing.length:
        levels: list[list[tuple[int, int]]] = []
        for first in timing.first_frames if len(timing.first_frames) <= _MOST_BLOCKS else ():
            free = next((level for level in levels if level[-1][1] <= first), None)
            if free is None:
                levels.append(free := [])
            free.append((first, first + timing.length))
        if not 0 < len(levels) <= 6:
            return [(MAIN, [(timing.first_frames[0], timing.first_frames[-1] + timing.length)])]
        return [("overlapping", level) for level in levels]
    if timing.ragged:
        edges = np.flatnonzero(np.diff(np.diff(ragged_offsets(record)) > 0, prepend=False, append=False)).tolist()
        runs = list(zip(edges[::2], edges[1::2], strict=True))
        return [(MAIN, runs if len(runs) <= _MOST_BLOCKS else [(edges[0], edges[-1])])]
    few = timing.per_frame and num_frames <= _MOST_BLOCKS
    return [(MAIN, [(frame, frame + 1) for frame in range(num_frames)] if few else whole)]


def _bar(blocks: Blocks, num_frames: int, record: StreamRecord) -> str:
    """`=` where there are rows, and `|` where a segment begins."""
    cells = [" "] * _BAR_CHARS
    for first, stop in blocks:
        left, right = first * _BAR_CHARS // num_frames, -(-stop * _BAR_CHARS // num_frames)
        cells[left:right] = "=" * (right - left)
        if record.spec.timing.length:
            cells[left] = "|"
    return "".join(cells)


def _timeline(record: StreamRecord, num_frames: int) -> str:
    lanes = _lanes(record, num_frames)
    if not lanes:
        return '<div title="the same for every window" style="border-top:2px dotted #8a94a3"></div>'
    colour = _COLOURS.get(role_of(record), "#8a94a3")
    height = _LANE_PIXELS if len(lanes) == 1 else _LANE_PIXELS // 2
    drawn = []
    for name, blocks in lanes:
        boxes = "".join(
            f'<rect x="{100 * first / num_frames:.2f}%" width="{100 * (stop - first) / num_frames - 0.25:.2f}%" '
            f'height="{height}"/>'
            for first, stop in ((first, max(stop, first + num_frames / 200)) for first, stop in blocks)
        )
        drawn.append(
            f'<svg width="100%" height="{height}" fill="{colour}" style="display:block;margin:2px 0">'
            f"<title>{escaped(name if name in record.arrays and name else record.name)}</title>{boxes}</svg>"
        )
    return "".join(drawn)


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """The cells are HTML already."""
    head = "".join(f'<th style="{_CELL};font-weight:normal;opacity:.65">{cell}</th>' for cell in header)
    body = "".join(
        f'<tr><th style="{_CELL}">{name}</th>' + "".join(f'<td style="{_CELL}">{cell}</td>' for cell in cells) + "</tr>"
        for name, *cells in rows
    )
    style = "border-collapse:collapse;table-layout:auto;margin:6px 0;font-size:inherit"
    return f'<table style="{style}"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'


def _card(kind: str, name: str, facts: Sequence[str], table: str, notes: Sequence[tuple[str, object]]) -> str:
    lines = "".join(
        f'<div><span style="opacity:.65">{escaped(key, 80)}</span>&ensp;<bdi>{escaped(value, 600)}</bdi></div>'
        for key, value in notes
    )
    # The classes keep Jupyter from typesetting a caption's dollar signs.
    return (
        '<div class="tex2jax_ignore mathjax_ignore" style="font:13px/1.5 system-ui,sans-serif;overflow-x:auto">'
        f'<div><span style="opacity:.65">{kind}</span>&ensp;<b><bdi>{escaped(name, 200)}</bdi></b>&emsp;'
        f"{' · '.join(map(escaped, facts))}</div>{table}{lines}</div>"
    )
