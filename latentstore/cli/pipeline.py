"""What `ingest`, `demo` and every `import LAYOUT` share: STORE, the pipeline's options, and the exit status."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import signal
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from latentstore.cli import options
from latentstore.cli.terminal import out, out_json, out_table

if TYPE_CHECKING:
    from latentstore.ingestion.converter import Converter
    from latentstore.ingestion.options import IngestOptions
    from latentstore.ingestion.sources import Source
    from latentstore.ingestion.summary import Summary

_PLANS_SHOWN = 50

Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Change a recipe key, as in streams.latents.model=dct; repeatable."
    ),
]
_Workers = Annotated[
    int | None,
    typer.Option(min=0, metavar="N", help="Clips at once; 0 works in this process. Default: by cores or GPUs."),
]
_Ray = Annotated[str | None, typer.Option(metavar="ADDRESS", help='Work on Ray: its address, "auto" or "local".')]
_Shard = Annotated[str | None, typer.Option(metavar="K/N", help="Take only part K of N, as in a Slurm array.")]
_Replace = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="Let this stream's encoder replace the store's; repeatable.")
]
_DryRun = Annotated[bool, typer.Option("--dry-run", help="Print the work and its size; write nothing.")]
_Failures = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Where to list failed clips. Default: NAME.failed.jsonl, here.")
]
_DecodeTimeout = Annotated[
    float, typer.Option(min=0.1, metavar="SECONDS", help="Fail a clip whose decoder gives nothing for this long.")
]
_SourceOptions = Annotated[
    list[str] | None,
    typer.Option("--source-option", metavar="KEY=VALUE", help="Like --storage-option, for sources if theirs differ."),
]


@dataclass(frozen=True)
class PipelineFlags:
    """SOURCE, STORE and the shared options, as typed. The fields after the first are a command's parameters."""

    source: str
    store: options.StoreUrl
    workers: _Workers = None
    device: options.Device = "auto"
    ray: _Ray = None
    shard: _Shard = None
    replace: _Replace = None
    dry_run: _DryRun = False
    failures: _Failures = None
    decode_timeout: _DecodeTimeout = 300.0
    storage_option: options.StorageOptions = None
    source_option: _SourceOptions = None
    json: options.Json = False

    @functools.cached_property
    def checked(self) -> IngestOptions:
        from latentstore.ingestion.options import IngestOptions, default_failures_file, options_for_sources, parse_shard
        from latentstore.storage.location import Location

        store, shard = Location(self.store, options.storage(self.storage_option)), parse_shard(self.shard)
        return IngestOptions(
            store=store,
            source_options=options_for_sources(options.storage(self.source_option), store, self.source),
            workers=self.workers,
            device=self.device,
            ray=self.ray,
            shard=shard,
            replace=tuple(self.replace or ()),
            dry_run=self.dry_run,
            failures=self.failures or default_failures_file(store, shard),
            decode_timeout=self.decode_timeout,
            on_plan=None if self.json else functools.partial(_print_plan, itertools.count()),
        )

    @property
    def source_options(self) -> Mapping[str, Any]:
        return self.checked.source_options

    def execute(
        self,
        source: Source,
        converter: Converter,
        recipe: Mapping[str, Any] | None = None,
        extra_json: Mapping[str, Any] | None = None,
    ) -> None:
        """Run an import, and `report` on it."""
        from latentstore.ingestion.runner import run_converter

        with contextlib.closing(source):
            summary = run_converter(source, converter, self.checked, "import", recipe)
        self.report(summary, extra_json)

    def report(self, summary: Summary, extra_json: Mapping[str, Any] | None = None) -> None:
        """Exits unless every clip is done."""
        if self.json:
            out_json({**summary.to_json(), **(extra_json or {})})
        else:
            _print_summary(summary)
        if summary.stopped:
            raise typer.Exit(128 + signal.Signals[summary.stopped])
        if summary.failed:
            raise typer.Exit(1)


def pipeline_command(function: Callable[..., None]) -> Callable[..., None]:
    """Turns `function(run: PipelineFlags, source, own options...)` into a command with STORE and the shared options."""
    _, *own = inspect.signature(function, eval_str=True).parameters.values()
    _, *shared = inspect.signature(PipelineFlags, eval_str=True).parameters.values()

    @functools.wraps(function)
    def command(**values: Any) -> None:
        function(PipelineFlags(values["source"], **{each.name: values.pop(each.name) for each in shared}), **values)

    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (*own, *shared)]
    command.__dict__["__signature__"] = inspect.Signature(parameters)
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    return command


def _print_plan(numbers: Iterator[int], clip_id: str, work: str) -> None:
    if (number := next(numbers)) <= _PLANS_SHOWN:
        out(f"{clip_id}: {work}" if number < _PLANS_SHOWN else "...")


def _print_summary(summary: Summary) -> None:
    from latentstore.store.overview import encoder_name

    for line in summary.totals():
        out(line)
    made = {name: about for name, about in summary.provenances.items() if summary.streams[name]}
    if made:
        rows = [(name, f"{summary.streams[name]:,}", encoder_name(about) or "-") for name, about in made.items()]
        out()
        out_table(("stream", "clips", "encoder"), rows)
        out()
    for line in summary.remarks():
        out(line)
