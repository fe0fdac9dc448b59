"""Commands that look after a store: `verify`, `rm`, `tag`, `copy`, `compact`, `gc` and `repair`."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated

import typer

from latentstore.cli.options import Json, StorageOptions, StoreUrl, Version, Where, open_store, storage
from latentstore.cli.terminal import out, out_json, out_table, progress_bar, say
from latentstore.errors import UsageError
from latentstore.storage.sizes import format_size
from latentstore.wording import counted

if TYPE_CHECKING:
    from latentstore.storage.location import Location
    from latentstore.store.commands import Verified
    from latentstore.store.upkeep.repair import Repair

commands = typer.Typer()

_REDO = "run the same `latentstore ingest` again, which redoes just those (for your own arrays, add them with a Writer)"


@commands.command()
def verify(
    url: StoreUrl,
    deep: Annotated[bool, typer.Option("--deep", help="Also read every byte and check every checksum.")] = False,
    drop: Annotated[
        bool, typer.Option("--drop", help="Take damaged streams out of their clips, for `ingest` to make again.")
    ] = False,
    version: Version = None,
    as_json: Json = False,
    options: StorageOptions = None,
) -> None:
    """Check the catalog against the stored objects. Exits with 1 if any is damaged."""
    from latentstore.store.commands import verify as verify_store

    if drop and version is not None:
        raise UsageError("--drop changes the latest version; leave --version out")
    with progress_bar("verifying") as progress:
        verdict = verify_store(open_store(url, options, version), deep=deep, drop=drop, progress=progress)
    if not as_json:
        _show_damage(verdict)
    if as_json:
        out_json(dataclasses.asdict(verdict))
    elif verdict.damage and not drop:
        again = "latentstore verify --deep --drop" if deep else "latentstore verify --drop"
        latest = " on the latest version" if version else ""
        if all(item.pack for item in verdict.damage):
            out(f"Packs are only copies. Run `{again}`{latest} to take these out, and then `latentstore pack` again.")
        else:
            out(f"To mend it, run `{again}`{latest} to take the damaged streams out; then {_REDO}.")
    elif drop:
        if packs := sum(bool(item.pack) and item.clip not in verdict.refused for item in verdict.damage):
            out(f"Dropped {counted(packs, 'pack')}. Run `latentstore pack` again, which redoes just those.")
        if groups := sum(item.stream is None and not item.pack for item in verdict.damage):
            out(f"Wrote the metadata of {counted(groups, 'group')} again.")
        if verdict.dropped:
            out(f"Dropped {counted(verdict.dropped, 'stream')}. Now {_REDO}.")
    _say_refused(verdict.refused)
    raise typer.Exit(1 if verdict.damage else 0)


@commands.command()
def rm(
    url: StoreUrl,
    ids: Annotated[list[str] | None, typer.Argument(metavar="[ID]...", help="The clips' ids.")] = None,
    where: Where = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list the clips.")] = False,
    as_json: Json = False,
    options: StorageOptions = None,
) -> None:
    """Remove clips. Earlier versions keep them until `gc` collects those."""
    from latentstore.store.commands import remove

    store = open_store(url, options)
    done = remove(store, ids or None, where=where, dry_run=dry_run)
    removed, refused = done.removed, done.refused
    if as_json:
        out_json(dataclasses.asdict(done))
    elif dry_run:
        for clip_id in removed:
            out(clip_id)
        say(f"Would remove {counted(len(removed), 'clip')} of {len(store):,}.")
    elif removed:
        out(f"Removed {counted(len(removed), 'clip')}. The data stays in version {store.version} until `gc` takes it.")
    else:
        out("Removed no clip.")
    _say_refused(refused)
    raise typer.Exit(1 if refused else 0)


@commands.command()
def tag(
    url: StoreUrl,
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="Leave it out to list the tags.")] = None,
    version: Annotated[str | None, typer.Argument(metavar="[VERSION]", help="Default: the latest.")] = None,
    delete: Annotated[bool, typer.Option("--delete", help="Remove the tag.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Move a tag that exists.")] = False,
    as_json: Json = False,
    options: StorageOptions = None,
) -> None:
    """Name a version, which also keeps it from `gc`; or list or delete tags."""
    from latentstore.store.commands import tag as tag_store

    tags = tag_store(url, name, version, force=force, delete=delete, storage_options=storage(options))
    if as_json:
        out_json(tags)
    elif name is None:
        out_table(("tag", "version"), tags.items())
    else:
        number = tags[name]
        out(f"Deleted tag {name!r}, which was on version {number}." if delete else f"Version {number} is {name!r}.")


@commands.command()
def copy(
    sources: Annotated[list[str], typer.Argument(metavar="SRC...", help="The stores to copy from.")],
    dest: Annotated[str, typer.Argument(metavar="DEST", help="A store, or a new or empty folder.")],
    where: Where = None,
    streams: Annotated[str | None, typer.Option("--streams", metavar="A,B", help="Default: all.")] = None,
    as_json: Json = False,
    options: StorageOptions = None,
    source_options: Annotated[
        list[str] | None,
        typer.Option(
            "--source-option", metavar="KEY=VALUE", help="Like --storage-option, for sources if theirs differ."
        ),
    ] = None,
) -> None:
    """Copy a store or some of it, or merge several, without decoding. Exits with 1 if a clip could not be copied."""
    from latentstore.store.copy.run import copy as copy_stores

    names = None if streams is None else [name.strip() for name in streams.split(",") if name.strip()]
    stores = [open_store(url, source_options) if source_options else url for url in sources]
    with progress_bar("copying") as progress:
        done = copy_stores(
            stores, dest, where=where, streams=names, storage_options=storage(options), progress=progress
        )
    for note in done.notes:
        say(f"note: {note}")
    for clip_id, reason in done.refused.items():
        say(f"not copied: clip {clip_id!r}: {reason}")
    if as_json:
        out_json(dataclasses.asdict(done))
    else:
        skipped = f"; {done.skipped:,} up to date already" if done.skipped else ""
        out(f"Version {done.version}: copied {counted(done.copied, 'clip')} ({format_size(done.nbytes)}){skipped}.")
    raise typer.Exit(1 if done.refused else 0)


@commands.command()
def compact(url: StoreUrl, as_json: Json = False, options: StorageOptions = None) -> None:
    """Merge the catalog's segments, so that opening the store takes fewer requests. No clip's data moves."""
    from latentstore.store.commands import compact as compact_store

    before, after, replaced = compact_store(_location(url, options))
    if as_json:
        out_json({"segments_before": before, "segments_after": after, "replaced": replaced})
    else:
        out(f"Compacted {counted(before, 'segment')} into {after:,}." if replaced else "There was nothing to compact.")


@commands.command()
def gc(
    url: StoreUrl,
    delete: Annotated[bool, typer.Option("--delete", help="Really delete; without it, only count.")] = False,
    keep_days: Annotated[
        float, typer.Option("--keep-days", help="Keep versions that were the latest this recently.")
    ] = 30,
    min_age_days: Annotated[
        float, typer.Option("--min-age-days", help="Keep objects younger than this: a writer may yet commit them.")
    ] = 7,
    as_json: Json = False,
    options: StorageOptions = None,
) -> None:
    """Delete what neither a tagged nor a recent version needs. A dry run unless --delete."""
    from latentstore.store.upkeep.gc import collect

    done = collect(_location(url, options), keep_days, min_age_days, delete)
    if as_json:
        out_json(dataclasses.asdict(done))
        return
    versions, objects = counted(done.versions_collected, "version"), counted(done.objects, "object")
    what = f"Collected {versions} and deleted {objects}" if delete else f"Would collect {versions} and delete {objects}"
    out(f"{what} ({format_size(done.nbytes)}), keeping {counted(done.versions_kept, 'version')}.")
    if done.too_young:
        out(f"Spared {counted(done.too_young, 'unneeded object')} younger than {min_age_days:g} days.")
    if done.unknown:
        out(f"Left alone {counted(done.unknown, 'object')} that latentstore did not write.")
    if not delete:
        out("This was a dry run; add --delete to do it.")


@commands.command()
def repair(
    url: StoreUrl,
    force: Annotated[bool, typer.Option("--force", help="Rebuild even a catalog that is whole.")] = False,
    as_json: Json = False,
    options: StorageOptions = None,
) -> None:
    """Rebuild a lost or damaged catalog from the clips. Stop all writers first. Exits with 1 if data was lost."""
    from latentstore.store.upkeep.repair import repair as repair_store

    done = repair_store(_location(url, options), force)
    out_json(dataclasses.asdict(done)) if as_json else _show_repair(done)
    raise typer.Exit(1 if done.lost_streams or done.unreadable else 0)


def _location(url: str, options: list[str] | None) -> Location:
    from latentstore.storage.location import Location

    return Location(url, storage(options))


def _say_refused(refused: Mapping[str, str]) -> None:
    for clip_id in refused:
        say(f"clip {clip_id!r} was left as it is, because another writer has just changed it; run this again")


def _show_damage(verdict: Verified) -> None:
    if verdict.damage:
        lines = (
            (item.clip, item.stream or ("(pack)" if item.pack else "(metadata)"), f"{item.key} {item.cause}")
            for item in verdict.damage
        )
        out_table(("clip", "stream", "cause"), lines)
        out()
    clips = len({item.clip for item in verdict.damage})
    out(
        f"Version {verdict.version}: checked the {'checksums' if verdict.deep else 'sizes'} of "
        f"{counted(verdict.streams, 'stream')} ({format_size(verdict.nbytes)}) in {counted(verdict.clips, 'clip')}; "
        + (f"found damage in {counted(clips, 'clip')}." if clips else "found no damage.")
    )


def _show_repair(done: Repair) -> None:
    what = "Rebuilt the catalog under a new UUID" if done.rebuilt else "The catalog was whole; wrote the root again"
    out(f"{what}: {counted(done.clips, 'clip')} at version {done.version}.")
    for line in done.decisions:
        out(f"Settled: {line}")
    for line in done.not_recovered:
        out(f"Not recovered: {line}")
    for key in done.unreadable:
        out(f"Not recovered: {key} is damaged, so its clip is absent or as it was before that write")
    if done.lost_streams:
        out()
        out_table(("clip", "lost stream", "cause"), map(dataclasses.astuple, done.lost_streams))
        out(f"To get these streams back, {_REDO}.")
