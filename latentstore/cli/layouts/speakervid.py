"""`import speakervid`."""

from __future__ import annotations

from typing import Annotated, Any

import typer

from latentstore.cli.pipeline import Overrides, PipelineFlags, pipeline_command
from latentstore.cli.terminal import out, out_table
from latentstore.errors import UsageError


@pipeline_command
def import_speakervid(
    run: PipelineFlags,
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="The JSONL of clips.")],
    keys: Annotated[str, typer.Option(metavar="TSV", help="Each clip's json_name, mp4 key and wav key.")],
    labels: Annotated[str, typer.Option(metavar="ROOT", help="The folder of face-parse labels.")],
    media: Annotated[
        str | None, typer.Option(metavar="URL", help="What the keys are in, as s3://bucket. Default: the TSV's folder.")
    ] = None,
    captions: Annotated[str | None, typer.Option(metavar="FOLDER", help="The folder of caption files.")] = None,
    caption_index: Annotated[
        str | None, typer.Option(metavar="JSON", help="An object from json_name to its caption file's path.")
    ] = None,
    caption_field: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Repeatable. Default: caption2, caption1, ASR.")
    ] = None,
    placeholder: Annotated[
        str | None, typer.Option(metavar="TEXT", help='For a file with no text. Default: "A character is talking".')
    ] = None,
    placeholder_only: Annotated[bool, typer.Option("--placeholder-only", help="Give every clip that text.")] = False,
    sync_person: Annotated[str, typer.Option(metavar="KEY", help="Whose pair in sync counts.")] = "0",
    sync_entry: Annotated[int, typer.Option(min=0, metavar="N", help="Which of that person's pairs.")] = 0,
    sync_filter: Annotated[bool, typer.Option("--sync-filter", help="Leave out clips that are out of sync.")] = False,
    min_sync_c: Annotated[float | None, typer.Option(metavar="C", help="For --sync-filter. Default: 8.")] = None,
    max_sync_d: Annotated[float | None, typer.Option(metavar="D", help="For --sync-filter. Default: 6.")] = None,
    recipe: Annotated[
        str | None, typer.Option(metavar="NAME|FILE", help="A recipe to lay over the layout's, to add latents, say.")
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Talking heads with lip masks, captions and sync scores (SpeakerVid).

    \b
    SOURCE      JSON lines with json_name, sync, conf, dover and duration
    --keys      a header, then json_name, the mp4's key and the wav's key
    --labels    ROOT/<first 11 characters of the name>/<name>.mkv
    --captions  a file called json_name, anywhere below the folder

    Frames are stored at 720x1072 and sound at 16 kHz. Change them with --set size=[H,W] and
    --set streams.audio.rate=HZ, and the lip box with --set streams.masks.scale=, .face= and .nose=.
    """
    from latentstore.ingestion.recipe_choice import remembered_recipe
    from latentstore.ingestion.recipe_converter import RecipeConverter
    from latentstore.layouts.speakervid.captions import FIELDS, PLACEHOLDER, Captions
    from latentstore.layouts.speakervid.converter import SpeakerVidConverter, choose_recipe
    from latentstore.layouts.speakervid.scores import SyncFilter
    from latentstore.layouts.speakervid.source import Layout, open_clips

    if placeholder_only == bool(captions or caption_index):
        raise UsageError("pass either the captions, with --captions or --caption-index, or else --placeholder-only")
    limits = {
        name: value for name, value in (("min_sync_c", min_sync_c), ("max_sync_d", max_sync_d)) if value is not None
    }
    if limits and not sync_filter:
        raise UsageError("--min-sync-c and --max-sync-d have no effect without --sync-filter; pass that too")
    texts = Captions(
        captions, caption_index, caption_field or FIELDS, PLACEHOLDER if placeholder is None else placeholder
    )
    wanted = SyncFilter(**limits) if sync_filter else None
    chosen = choose_recipe(recipe, overrides or [], run.source_options)
    converter = SpeakerVidConverter(RecipeConverter(chosen, run.device))
    # A recipe that `ingest` has left since then stays the store's.
    remembered = remembered_recipe(run.checked.store) or chosen.to_json()
    layout = Layout(source, keys, labels, texts, media, sync_person, sync_entry, wanted)
    items, report = open_clips(layout, run.source_options)
    if not run.json:
        _print_statistics(report["statistics"])
    run.execute(items, converter, recipe=remembered, extra_json=report)


def _print_statistics(stages: list[dict[str, Any]]) -> None:
    from latentstore.layouts.speakervid.scores import SCORES

    def figures(score: dict[str, Any]) -> str:
        return "{count:,}: {min:.2f} to {max:.2f}, mean {mean:.2f}".format(**score) if score["count"] else "0"

    def label(stage: dict[str, Any]) -> str:
        return f"without {stage['left_out']:,} x {stage['excluded']}" if stage["excluded"] else "in both files"

    rows = [(label(s), f"{s['clips']:,}", f"{s['hours']:.3f}", *(figures(s[name]) for name in SCORES)) for s in stages]
    out_table(("", "clips", "hours", *SCORES), rows)
    out()
