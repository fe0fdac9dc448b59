"""`ingest` and `demo`."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from latentstore.cli import options
from latentstore.cli.pipeline import Overrides, PipelineFlags, pipeline_command
from latentstore.cli.terminal import out, say
from latentstore.errors import UsageError
from latentstore.storage.redaction import redact

commands = typer.Typer()


@commands.command()
@pipeline_command
def ingest(
    run: PipelineFlags,
    source: Annotated[
        str,
        typer.Argument(metavar="SOURCE", help="A video, folder, quoted glob, archive, manifest or store; any URL."),
    ],
    recipe: Annotated[
        str | None,
        typer.Option(metavar="NAME|FILE", help="wan21, omniavatar, small, raw or a TOML file. Default: the store's."),
    ] = None,
    overrides: Overrides = None,
    where: Annotated[
        str | None, typer.Option(metavar="SQL", help="If SOURCE is a store: only its clips that match.")
    ] = None,
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="INPUT=HEADER", help="Read an input from another header, as in video=path; repeatable."),
    ] = None,
    root: Annotated[
        str | None,
        typer.Option(metavar="FOLDER", help="Where a manifest's relative paths start: a folder or an archive."),
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(metavar="NAME", help="The encoding of text that is not UTF-8. Default: a guess.")
    ] = None,
    header: Annotated[
        str | None, typer.Option(metavar="A,B,C", help="The column names of a manifest that has no header.")
    ] = None,
    images: Annotated[bool, typer.Option("--images", help="Take a folder's pictures as one-frame clips.")] = False,
) -> None:
    """Encode clips into a store. Running it again does only what has changed."""
    columns = _parse_columns(column or [])
    reading = {"columns": columns, "root": root, "encoding": encoding, "header": header, "images": images}
    _ingest(run, recipe, overrides or [], where=where, **reading)


@commands.command()
def demo(
    store: Annotated[str, typer.Argument(metavar="[STORE]", help="Where to make the store.")] = "demo-store",
    overrides: Overrides = None,
    storage_option: options.StorageOptions = None,
) -> None:
    """Draw a few talking heads, ingest them with the recipe `small`, and read windows back."""
    import latentstore as ls
    from latentstore.ingestion.demo import draw_clips

    with tempfile.TemporaryDirectory(prefix="latentstore-demo-") as folder:
        out("1. Drawing talking heads, each with sound, a mouth mask, a caption and a score.")
        manifest = draw_clips(Path(folder))
        out(f"2. latentstore ingest clips.csv {redact(store)} --recipe small")
        say("The first run downloads wav2vec2-base-960h and t5-small, about 620 MB.")
        _ingest(PipelineFlags(str(manifest), store, storage_option=storage_option), "small", overrides or [])

    opened = options.open_store(store, storage_option)
    clip = opened[opened.ids[0]]
    out()
    out(f"3. store[{clip.id!r}].read(40, 33), of its {clip.num_frames} frames:")
    _print_shapes(clip.read(40, 33))
    streams = [name for name in ("latents", "audio_emb", "text_emb") if name in opened.streams]
    dataset = ls.WindowDataset(opened, length=33, streams=streams or None, where="sync_c >= 6")
    out(f"4. A batch of random windows from the {len(dataset)} of {len(opened)} clips with sync_c >= 6:")
    _print_shapes(next(iter(ls.WindowLoader(dataset, batch_size=2))))
    out(f"Next: latentstore info {opened.url}")


def _ingest(run: PipelineFlags, recipe: str | None, overrides: list[str], **reading: Any) -> None:
    from latentstore.ingestion.runner import run_recipe

    run.report(run_recipe(run.source, run.checked, recipe, overrides, **reading))


def _print_shapes(window: dict[str, Any]) -> None:
    for name, values in window.items():
        if getattr(values, "ndim", 0) and name != "start":
            out(f"   {name:<14} {values.dtype!s:<15} {list(values.shape)}")
        else:
            out(f"   {name:<14} {values.tolist() if name == 'start' else values}")


def _parse_columns(pairs: list[str]) -> dict[str, str]:
    for pair in pairs:
        if "=" not in pair:
            raise UsageError(f"--column {pair} is not INPUT=HEADER; write it as in video=path")
    return dict(pair.split("=", 1) for pair in pairs)
