"""Commands that look after a store: `verify`, `rm`, `tag`, `compact`, `gc` and `repair`."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated

import typer

from latentstore.cli.options import Json, StorageOptions, StoreUrl, Version, Where, open_store, storage
from latentstore.cli.terminal import out, out_json, out_table, say
from latentstore.errors import UsageError
from latentstore.explore.text import counted
from latentstore.storage.sizes import format_size

if TYPE_CHECKING:
    from latentstore.storage.location import Location
    from latentstore.store.upkeep.repair import Repair
    from latentstore.store.upkeep.verify import Verdict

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
    from rich.console import Console
    from rich.progress import Progress

    from latentstore.store.upkeep.drop import drop as drop_damage
    from latentstore.store.upkeep.verify import verify as verify_catalog

    if drop and version is not None:
        raise UsageError("--drop changes the latest version; leave --version out")
    catalog = open_store(url, options, version)._catalog
    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("verifying", total=len(catalog))
        verdict = verify_catalog(catalog, deep, lambda clips: bar.advance(task, clips))
    if not as_json:
        _show_damage(verdict, deep)
    refused = drop_damage(catalog, verdict.damage) if drop else {}
    dropped = sum(item.stream is not None and item.clip not in refused for item in verdict.damage) if drop else 0
    if as_json:
        out_json(dataclasses.asdict(verdict) | {"deep": deep, "dropped": dropped, "refused": refused})
    elif verdict.damage and not drop:
        again = "latentstore verify --deep --drop" if deep else "latentstore verify --drop"
        latest = " on the latest version" if version else ""
        out(f"To mend it, run `{again}`{latest} to take the damaged streams out; then {_REDO}.")
    elif drop:
        if groups := sum(item.stream is None for item in verdict.damage):
            out(f"Wrote the metadata of {counted(groups, 'group')} again.")
        if dropped:
            out(f"Dropped {counted(dropped, 'stream')}. Now {_REDO}.")
    _say_refused(refused)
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
    from latentstore.store.upkeep.remove import choose, remove

    store = open_store(url, options)
    chosen = choose(store, ids or (), where)
    refused = {} if dry_run else remove(store, chosen)
    removed = [clip_id for clip_id in chosen if clip_id not in refused]
    if as_json:
        out_json({"dry_run": dry_run, "removed": removed, "refused": refused})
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
    from latentstore.format.log import latest_version
    from latentstore.store.upkeep.tags import delete_tag, set_tag

    location = _location(url, options)
    if delete and (name is None or version is not None):
        raise UsageError("--delete takes a tag's name and no version")
    if name is None:
        tags = dict(sorted(latest_version(location).tags.items()))
        out_json(tags) if as_json else out_table(("tag", "version"), tags.items())
        return
    number = delete_tag(location, name) if delete else set_tag(location, name, version, force)
    if as_json:
        out_json({name: number})
    else:
        out(f"Deleted tag {name!r}, which was on version {number}." if delete else f"Version {number} is {name!r}.")


@commands.command()
def compact(url: StoreUrl, as_json: Json = False, options: StorageOptions = None) -> None:
    """Merge the catalog's segments, so that opening the store takes fewer requests. No clip's data moves."""
    from latentstore.format.commit import Committer

    with Committer(_location(url, options)) as committer:
        before = len(committer.catalog.segments)
        replaced = committer.compact()
        after = len(committer.catalog.segments)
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


def _show_damage(verdict: Verdict, deep: bool) -> None:
    if verdict.damage:
        lines = ((item.clip, item.stream or "(metadata)", f"{item.key} {item.cause}") for item in verdict.damage)
        out_table(("clip", "stream", "cause"), lines)
        out()
    clips = len({item.clip for item in verdict.damage})
    out(
        f"Version {verdict.version}: checked the {'checksums' if deep else 'sizes'} of "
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
