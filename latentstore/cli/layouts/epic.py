"""`import epic`."""

from __future__ import annotations

from typing import Annotated

import typer

from latentstore.cli.pipeline import PipelineFlags, pipeline_command


@pipeline_command
def import_epic(
    run: PipelineFlags,
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="The folder that holds joint_latents/.")],
    caption_embs: Annotated[
        str, typer.Option(metavar="FOLDER", help="The embeddings' folder: absolute, or relative to SOURCE.")
    ] = "caption_embs",
    frames: Annotated[bool, typer.Option(help="Keep the whole video, as H.264. Training reads only frame 0.")] = True,
) -> None:
    """Camera control on CogVideoX latents (EPiC).

    \b
    SOURCE holds:
      joint_latents/NAME.safetensors   source and anchor latents; lists the clips
      videos/NAME.mp4
      masks/NAME.npz                   a bool array named mask
      captions/NAME.txt                optional
      caption_embs/NAME.pt
    """
    from latentstore.layouts.epic.converter import EpicConverter
    from latentstore.layouts.epic.source import open_clips

    run.execute(open_clips(source, caption_embs, run.source_options), EpicConverter(frames))
