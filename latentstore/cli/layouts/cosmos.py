"""`import cosmos`."""

from __future__ import annotations

from typing import Annotated

import typer

from latentstore.cli.pipeline import PipelineFlags, pipeline_command


@pipeline_command
def import_cosmos(
    run: PipelineFlags,
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="The folder that holds videos/; local or remote.")],
    control: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="depth, lidar, hdmap, seg, keypoint or none; repeatable. Default: all found."
        ),
    ] = None,
    view: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A camera's folder; repeatable. Default: all found.")
    ] = None,
    codec: Annotated[
        str, typer.Option(metavar="h264|mpeg2|jpeg|lossless", help="For videos/. Control videos are always lossless.")
    ] = "h264",
    crf: Annotated[int | None, typer.Option(metavar="N", help="For H.264: 0 (best) to 51. Default: 12.")] = None,
    quality: Annotated[int | None, typer.Option(metavar="N", help="For JPEG (95) and MPEG-2 (80): 1 to 100.")] = None,
) -> None:
    """Video with control inputs, from one camera or several, for CosmosTransferDataset.

    \b
    videos/NAME.mp4                   lists the clips
    t5_xxl/NAME.pickle or NAME.pkl    the T5 embedding
    depth/, lidar/, hdmap/NAME.mp4    control videos (optional)
    seg/, keypoint/NAME.pickle        objects' masks, people's points (optional)

    \b
    With several cameras each folder has a level for the view:
    videos/VIEW/NAME.mp4              pinhole_front lists the clips
    depth/, lidar/, hdmap/VIEW/NAME.mp4
    t5_xxl/VIEW/NAME.pkl              NAME without a last _DIGIT
    cache/prefix_VIEW.pkl

    A clip that lacks the file of a chosen control or view fails. Importing again with another --control adds it.
    """
    from latentstore.ingestion.sources import spooled
    from latentstore.layouts.cosmos.converter import CosmosConverter
    from latentstore.layouts.cosmos.source import CosmosFolder

    folder = CosmosFolder(source, run.source_options, control, view)
    converter = CosmosConverter(folder.streams, codec, crf, quality)
    run.execute(spooled(folder.items()), converter)
