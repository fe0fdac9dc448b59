"""`import omniavatar` and `export omniavatar`."""

from __future__ import annotations

from typing import Annotated

import typer

from latentstore.cli import options
from latentstore.cli.pipeline import PipelineFlags, pipeline_command
from latentstore.cli.terminal import out, out_json, say
from latentstore.wording import counted


@pipeline_command
def import_omniavatar(
    run: PipelineFlags,
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A folder of sample folders, or a file with one on each line.")
    ],
    mask: Annotated[str | None, typer.Option(metavar="PNG", help="The dataset's mask: white keeps.")] = None,
    neg_text_emb: Annotated[str | None, typer.Option(metavar="FILE", help="The empty prompt's embedding.")] = None,
    frames: Annotated[bool, typer.Option(help="Keep sub_clip.mp4, as H.264. Training does not read it.")] = True,
) -> None:
    """Lip sync on Wan 2.1 (OmniAvatar, LipForcing).

    \b
    A sample folder, whose name is the clip's id, holds:
      vae_latents_mask_all.pt     input_latents and masked_latents
      audio_emb_omniavatar.pt     audio_emb and metadata
      text_emb.pt                 the prompt's embedding
    and may hold:
      ref_latents.pt              ref_sequence_latents and metadata
      ode_path.pt or path.pth     the teacher's steps
      sub_clip.mp4, audio.wav, prompt.txt
    """
    from latentstore.layouts.omniavatar import files
    from latentstore.layouts.omniavatar.converter import OmniAvatarConverter
    from latentstore.layouts.omniavatar.source import open_samples

    grey = None if mask is None else files.read_mask(mask, run.source_options)
    empty_text = None if neg_text_emb is None else files.read_text_emb(neg_text_emb, run.source_options)
    run.execute(open_samples(source, run.source_options), OmniAvatarConverter(grey, empty_text, frames))


def export_omniavatar(
    store: options.StoreUrl,
    dest: Annotated[str, typer.Argument(metavar="DEST", help="A new or empty folder; local or remote.")],
    where: options.Where = None,
    version: options.Version = None,
    raw: Annotated[bool, typer.Option(help="Also write sub_clip.mp4, audio.wav and prompt.txt.")] = True,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace files that DEST already has.")] = False,
    storage_option: options.StorageOptions = None,
    json: options.Json = False,
) -> None:
    """Write a sample folder for each clip, with samples.txt, the mask and neg_text_emb.pt beside them."""
    from latentstore.layouts.omniavatar.export import LIST_FILE, clips_to_export, export
    from latentstore.storage.location import Location

    opened, folder = options.open_store(store, storage_option, version), Location(dest, options.storage(storage_option))
    ids, failed = clips_to_export(opened, where, folder, overwrite), {}
    for clip_id, cause in export(opened, ids, folder, raw):
        if cause is not None:
            failed[clip_id] = cause
            say(f"failed: {cause}")
    exported, listed = len(ids) - len(failed), folder.url_of(LIST_FILE)
    if json:
        out_json({"exported": exported, "failed": failed, "list": listed})
    else:
        out(f"{counted(len(ids), 'clip')}: {exported:,} exported, {len(failed):,} failed. {listed} lists the folders.")
    if failed:
        raise typer.Exit(1)
