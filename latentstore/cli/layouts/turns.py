"""`import turns`."""

from __future__ import annotations

from typing import Annotated

import typer

from latentstore.cli.pipeline import PipelineFlags, pipeline_command


@pipeline_command
def import_turns(
    run: PipelineFlags,
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE", help="A .jsonl or .parquet file, a folder of them or a quoted glob; local or remote."
        ),
    ],
    source_root: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="What source_file is relative to. Default: the manifest's.")
    ] = None,
    revision: Annotated[
        str | None, typer.Option(metavar="NAME", help="A branch, tag or commit for hf:// URLs that name none.")
    ] = None,
    split: Annotated[
        str | None, typer.Option(metavar="NAME", help="The split of rows that name none. Default: every split.")
    ] = None,
    id_prefix: Annotated[
        str, typer.Option(metavar="TEXT", help="Begins every clip's id; keeps two datasets in one store apart.")
    ] = "",
    prefer_features: Annotated[
        bool,
        typer.Option("--prefer-features", help="Of a row with both, store the features, which the original takes."),
    ] = False,
) -> None:
    """Audio with end-of-turn labels, for TurnDataset and TurnCollator.

    \b
    Each row has endpoint, endpoint_bool or label, and one of:
    audio                     a list; bytes; or a dict with array, samples,
                              bytes or path, and sampling_rate or sample_rate
    audio_path or path        a sound file, relative to the manifest
    source_file, source_row   a Parquet file, and a row of it from 0
    log_mel, input_features   ready-made [mels, frames]
      or features
    feature_path              the same in a .pt file

    Parquet is read by row group, never whole. For hf://datasets/OWNER/NAME/... the token comes from HF_TOKEN, `hf auth
    login` or --source-option token=...
    """
    from latentstore.ingestion.sources import spooled
    from latentstore.layouts.turns.converter import TurnConverter
    from latentstore.layouts.turns.source import Settings, turn_items

    notes: list[str] = []
    settings = Settings(source_root, revision, split, id_prefix, prefer_features, run.source_options)
    run.execute(spooled(turn_items(source, settings, notes), notes), TurnConverter(run.source_options, prefer_features))
