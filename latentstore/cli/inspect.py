"""Commands that only look: `info`, `ls` and `log`."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

from latentstore.cli.options import Json, StorageOptions, StoreUrl, Version, Where, open_store, storage
from latentstore.cli.terminal import out, out_json, out_table, say
from latentstore.storage.sizes import format_size
from latentstore.wording import counted

if TYPE_CHECKING:
    from latentstore.store.overview import Overview

commands = typer.Typer()

_CELL_CHARS = 60
_LS_COLUMNS = ("id", "num_frames", "fps", "duration", "height", "width", "bytes", "caption")


@commands.command()
def info(
    url: StoreUrl,
    clip: Annotated[str | None, typer.Argument(metavar="[CLIP]", help="A clip's id.")] = None,
    version: Version = None,
    as_json: Json = False,
    options: StorageOptions = None,
) -> None:
    """Show what a store, or one of its clips, holds."""
    from latentstore.store.overview import clip_facts, overview

    store = open_store(url, options, version)
    if clip is not None:
        facts = clip_facts(store[clip])
        out_json(facts) if as_json else _show_clip(facts)
    else:
        summary = overview(store)
        out_json(dataclasses.asdict(summary)) if as_json else _show_store(summary)


@commands.command()
def ls(
    url: StoreUrl,
    where: Where = None,
    columns: Annotated[
        str | None, typer.Option("--columns", metavar="A,B,...", help="The columns to show, or 'all'.")
    ] = None,
    limit: Annotated[int | None, typer.Option("--limit", min=0, help="Show only the first clips.")] = None,
    version: Version = None,
    as_json: Json = False,
    options: StorageOptions = None,
) -> None:
    """List clips, in the order of their ids."""
    from latentstore.store.internals import table_of

    clips = table_of(open_store(url, options, version))
    if columns == "all":
        names = clips.names
    elif columns is not None:
        names = [columns] if columns in clips.names else [name.strip() for name in columns.split(",")]
    else:
        names = list(_LS_COLUMNS)
    matching = clips.select(names, where)
    table = matching.slice(0, limit)
    rows = (row for batch in table.to_batches(4096) for row in batch.to_pylist())
    if as_json:
        _out_json_rows(rows)
        return
    shown = [name for name in table.column_names if columns or name == "id" or table[name].null_count < len(table)]
    out_table(shown, ([_cell(name, row[name], whole=columns is not None) for name in shown] for row in rows))
    if len(table) < len(matching):
        say(f"{len(table):,} of {counted(len(matching), 'clip')}")


@commands.command()
def log(
    url: StoreUrl,
    limit: Annotated[int, typer.Option("--limit", min=0, help="How many versions to show; 0 for all.")] = 20,
    as_json: Json = False,
    options: StorageOptions = None,
) -> None:
    """List a store's versions, the latest first."""
    from latentstore.storage.location import Location
    from latentstore.store.upkeep.history import log_entries

    total, entries = log_entries(Location(url, storage(options)), limit or None)
    if as_json:
        _out_json_rows(entries)
        return
    out_table(("version", "time", "action", "clips", "change", "tags"), map(_log_line, entries))
    if 0 < limit < total:
        say(f"{limit:,} of {counted(total, 'version')}; --limit 0 shows all")


def _log_line(entry: Mapping[str, Any]) -> list[object]:
    change = ", ".join(f"{key} {' '.join(v) if isinstance(v, list) else v}" for key, v in entry["summary"].items())
    tags = "(collected)" if entry["collected"] else ", ".join(entry["tags"])
    return [entry["version"], entry["time"], entry["action"], entry["clips"], change, tags]


def _out_json_rows(rows: Iterable[Mapping[str, Any]]) -> None:
    """One JSON array, a row to a line, without holding it all."""
    print("[", end="")
    for at, row in enumerate(rows):
        print(",\n" if at else "\n", json.dumps(row, allow_nan=False), sep="", end="")
    print("\n]")


def _cell(name: str, value: Any, whole: bool) -> object:
    if isinstance(value, float):
        return f"{value:.6g}"
    if name == "bytes" and not whole:
        return format_size(value)
    if isinstance(value, str) and name != "id" and not whole and len(value) > _CELL_CHARS:
        return value[: _CELL_CHARS - 3] + "..."
    return value


def _show_store(summary: Overview) -> None:
    hours = summary.hours
    length = (
        f"{hours:,.1f} h" if hours >= 1 else f"{hours * 60:.1f} min" if hours >= 1 / 60 else f"{hours * 3600:.1f} s"
    )
    out(f"{summary.url}: {counted(summary.clips, 'clip')}, {length}, {format_size(summary.nbytes)}")
    out(f"version: {summary.version}")
    for label, text in (
        ("recipe", summary.recipe),
        ("tags", ", ".join(f"{name} ({number})" for name, number in summary.tags.items())),
        ("metadata", ", ".join(f"{name} ({kind})" for name, kind in summary.columns.items())),
    ):
        if text:
            out(f"{label}: {text}")
    if not summary.streams:
        return
    out()
    out_table(
        ("stream", "clips", "size", "timing", "dtype", "shape", "codec", "encoder"),
        (
            (
                stream.name,
                f"{stream.clips:,}",
                format_size(stream.nbytes),
                *map(_few, (stream.timings, stream.dtypes, map(_shape, stream.shapes), stream.codecs)),
                stream.encoder,
            )
            for stream in summary.streams
        ),
    )
    remarks = [line for stream in summary.streams for line in _remarks(stream.name, stream.exact, stream.note)]
    remarks += [
        f"{stream.name}: being replaced ({'; '.join(new.differences)}): {counted(new.clips, 'clip')} done, "
        f"{new.lacking:,} to go; readers get the old encoder until then"
        for stream in summary.streams
        if (new := stream.replacement)
    ]
    remarks += [
        f"{stream.name}: packed in {stream.packed_clips:,} of {counted(stream.clips, 'clip')}, which takes a further "
        f"{format_size(stream.packed_bytes)}"
        for stream in summary.streams
        if stream.packed_clips
    ]
    _show_remarks(remarks)


def _show_clip(facts: Mapping[str, Any]) -> None:
    padding = facts["num_frames"] - facts["valid_frames"]
    frames = counted(facts["num_frames"], "frame") + (f" ({padding:,} of them padding)" if padding else "")
    size = f", {facts['width']}x{facts['height']}" if facts["width"] else ""
    out(f"{facts['id']}: {frames} at {facts['fps']} fps, {facts['duration']:.2f} s{size}")
    for key, value in facts["meta"].items():
        out(f"{key}: {value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}")
    out()
    streams = facts["streams"].items()
    out_table(
        ("stream", "size", "timing", "dtype", "shape", "codec", "encoder"),
        (
            (
                name,
                format_size(s["nbytes"]),
                _cell("timing", s["timing"], whole=False),
                *(s["dtype"], _shape(s["shape"]), s["codec"], s["encoder"]),
            )
            for name, s in streams
        ),
    )
    remarks = [line for name, stream in streams for line in _remarks(name, stream["exact"], stream["note"])]
    _show_remarks(remarks + [f"pack: {', '.join(p['streams'])} ({format_size(p['nbytes'])})" for p in facts["packs"]])


def _remarks(name: str, exact: str | None, note: str | None) -> list[str]:
    return [f"{name}: {label}{text}" for label, text in (("exact latents: ", exact), ("", note)) if text]


def _show_remarks(lines: list[str]) -> None:
    for line in ["", *lines] if lines else []:
        out(line)


def _shape(shape: Iterable[int | None]) -> str:
    return f"[{', '.join('T' if size is None else str(size) for size in shape)}]"


def _few(values: Iterable[str]) -> str:
    first, *rest = list(values) or [""]
    return " or ".join([first, *rest]) if len(rest) < 2 else f"{first} and {len(rest)} others"
