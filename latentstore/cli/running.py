"""What `ingest`, `import` and `demo` share: their options, the progress bar, the summary and the exit status."""

from __future__ import annotations

import contextlib
import datetime
import re
import signal
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from latentstore.cli.terminal import count, out, out_json, out_table, say
from latentstore.errors import UsageError

if TYPE_CHECKING:
    from latentstore.ingest.maker import Maker
    from latentstore.ingest.run import Run
    from latentstore.ingest.sources import FailureLog, Item, Source
    from latentstore.ingest.summary import Summary

Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Change a recipe key, as in streams.latents.model=dct; repeatable."
    ),
]
Workers = Annotated[
    int | None,
    typer.Option(
        min=0, metavar="N", help="Clips at once; 0 works in this process. Default: one per core, or four per GPU."
    ),
]
Ray = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help='Work on a Ray cluster: its address, "auto" or "local".')
]
Shard = Annotated[str | None, typer.Option(metavar="K/N", help="Take only part K of N, as in a Slurm array.")]
Replace = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="Let this stream's encoder replace the store's; repeatable.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print the work and its size; write nothing.")]
Failures = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Where to list failed clips. Default: NAME.failed.jsonl, here.")
]
DecodeTimeout = Annotated[
    float, typer.Option(min=0.1, metavar="SECONDS", help="Fail a clip whose decoder gives nothing for this long.")
]
SourceOptions = Annotated[
    list[str] | None,
    typer.Option("--source-option", metavar="KEY=VALUE", help="Like --storage-option, for sources if theirs differ."),
]

DECODE_TIMEOUT = 300.0
_LINES_SHOWN = 50
_LOG_SECONDS = 30


@dataclass(frozen=True)
class RunFlags:
    """The options above, as typed."""

    workers: int | None = None
    ray: str | None = None
    shard: str | None = None
    replace: list[str] | None = None
    device: str = "auto"
    dry_run: bool = False
    failures: Path | None = None
    decode_timeout: float = DECODE_TIMEOUT
    json: bool = False


def execute(
    source: Source, maker: Maker, store: Any, flags: RunFlags, extra_json: dict | None = None, **run_fields: Any
) -> None:
    """Run the pipeline into the `Location` `store` and report on it. Exits unless every clip is done."""
    from latentstore.ingest.dry_run import dry_run
    from latentstore.ingest.pipeline import ingest
    from latentstore.ingest.run import Run
    from latentstore.ingest.sources import FailureLog

    shard = _parse_shard(flags.shard)
    run = Run(
        source,
        maker,
        store,
        replace=tuple(flags.replace or ()),
        shard=shard,
        # No other process can reach this one's memory.
        workers=0 if store.url.startswith("memory://") else flags.workers,
        ray=flags.ray,
        device=flags.device,
        decode_timeout=flags.decode_timeout,
        **run_fields,
    )
    name = re.sub(r"[^\w.-]+", "_", store.url.rstrip("/").rpartition("/")[2]) or "store"
    part = f".{shard[0]}of{shard[1]}" if flags.shard else ""
    failures = FailureLog(flags.failures or Path(f"{name}{part}.failed.jsonl"))
    for note in source.notes:
        say(f"note: {note}")
    with contextlib.closing(source), contextlib.closing(failures), _progress_bar() as bar:
        observer = _Terminal(bar, None if flags.dry_run else failures, flags.json)
        summary = (dry_run if flags.dry_run else ingest)(run, observer)
    listed = str(failures.path) if failures.count else None
    if flags.json:
        about = {"store": store.url, "dry_run": flags.dry_run, "failures": listed}
        out_json(summary.to_json() | about | (extra_json or {}))
    else:
        _print_summary(run, summary, flags.dry_run, listed)
    if summary.stopped:
        raise typer.Exit(128 + signal.Signals[summary.stopped])
    if summary.failed:
        raise typer.Exit(1)


def _parse_shard(text: str | None) -> tuple[int, int]:
    if text is None:
        return 0, 1
    match = re.fullmatch(r"(\d+)/([1-9]\d*)", text.strip())
    if not match or int(match[1]) > int(match[2]):
        raise UsageError(f"--shard {text} is not K/N; run K from 0 to N-1, or from 1 to N")
    return int(match[1]), int(match[2])


@contextlib.contextmanager
def _progress_bar() -> Iterator[Any]:
    """None where stderr is not a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    columns = (progress.BarColumn(), progress.MofNCompleteColumn(), "{task.description}", "ETA {task.fields[eta]}")
    with progress.Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=sys.stdout.isatty()
    ) as bar:
        bar.add_task("", total=None, eta="-")
        yield bar


class _Terminal:
    def __init__(self, bar: Any, failures: FailureLog | None, json: bool) -> None:
        self._bar, self._failures, self._json = bar, failures, json
        self._planned = 0
        self._began = self._shown = time.monotonic()

    def progress(self, summary: Summary) -> None:
        now = time.monotonic()
        if now - self._shown < (0.1 if self._bar else _LOG_SECONDS):
            return
        self._shown = now
        # Skipped clips take no time, and would make a resumed run look nearly done.
        worked, eta = summary.done - summary.skipped, "-"
        if worked:
            eta = str(datetime.timedelta(seconds=round((now - self._began) / worked * (summary.total - summary.done))))
        counts = f"{summary.stored:,} stored, {summary.skipped:,} skipped, {summary.failed:,} failed"
        if self._bar:
            self._bar.update(
                self._bar.task_ids[0], total=summary.total, completed=summary.done, description=counts, eta=eta
            )
        else:
            say(f"{summary.done:,}/{summary.total:,} clips: {counts}; ETA {eta}")

    def failed(self, item: Item, cause: str) -> None:
        say(f"failed: clip {item.id!r}{'' if item.origin in cause else f' ({item.origin})'}: {cause}")
        if self._failures:
            self._failures.add(item, cause)

    def noted(self, item: Item, note: str) -> None:
        say(f"warning: clip {item.id!r}: {note}")

    def planned(self, item: Item, work: str) -> None:
        self._planned += 1
        if not self._json and self._planned <= _LINES_SHOWN:
            out(f"{item.id}: {work}")
        elif not self._json and self._planned == _LINES_SHOWN + 1:
            out("...")


def _print_summary(run: Run, summary: Summary, dry: bool, failures: str | None) -> None:
    from latentstore.storage.sizes import format_size
    from latentstore.store.overview import encoder_name

    updated = f", {summary.updated:,} updated without encoding" if summary.updated else ""
    counts = f"{summary.stored:,} {'to store' if dry else 'stored'}{updated}, {summary.skipped:,} skipped (up to date)"
    out(f"{count(summary.total, 'clip')}: {counts}, {summary.failed:,} failed")
    if dry:
        fetched = f" and download {format_size(summary.download_bytes)}" if summary.download_bytes else ""
        out(f"Would write about {format_size(summary.bytes)}{fetched}, in about {count(summary.requests, 'request')}.")
    else:
        where = f"{run.store.url} is at version {summary.version}"
        out(f"Wrote {format_size(summary.bytes)} in {summary.seconds:.1f} s; {where}.")
    made = {name: about for name, about in run.maker.provenances.items() if summary.streams[name]}
    if made:
        rows = [(name, f"{summary.streams[name]:,}", encoder_name(about) or "-") for name, about in made.items()]
        out()
        out_table(("stream", "clips", "encoder"), rows)
        out()
    for name, about in made.items():
        for key in ("exact", "note"):
            if key in about:
                out(f"{name}, {key}: {about[key]}")
    for reason in dict.fromkeys(reason for _, reason in summary.lacking):
        streams = {name: clips for (name, why), clips in summary.lacking.items() if why == reason}
        out(f"{count(max(streams.values()), 'clip')} with {reason}: no {', '.join(streams)}")
    for name, clips in summary.replacing.items():
        out(f"{name}: readers keep the old encoder until {count(clips, 'more clip')} get the new one, or are removed.")
    if failures:
        out(f"The failed clips are listed in {failures}.")
    if summary.stopped:
        out(f"Stopped by {summary.stopped}. Finished clips are committed; run the same command to go on.")
