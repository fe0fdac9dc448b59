"""Giving clips packs, and taking them away."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from latentstore.errors import CorruptDataError, NotFoundError, UsageError
from latentstore.format.catalog import Catalog
from latentstore.format.log import raise_if_collected
from latentstore.format.packs import keeping_packs, packs_of, with_whole_packs, write_pack
from latentstore.format.records import ClipRecord, StreamRecord
from latentstore.format.schema import Slot
from latentstore.storage.fanout import map_ahead
from latentstore.storage.sizes import format_size
from latentstore.store.commands import Progress, check_progress, listing, opened
from latentstore.store.names import stream_list
from latentstore.store.overview import specs_of
from latentstore.store.store import StoreLike
from latentstore.store.upkeep.records import newest_records
from latentstore.store.write.clip_write import ClipWrite
from latentstore.store.write.commit_queue import CommitQueue

_THREADS = 8


@dataclass(frozen=True, repr=False)
class Packed:
    """What `pack` did."""

    changed: int  # clips that gained a pack, or with `drop` lost one
    unchanged: int  # those that had it already, or have nothing to join
    nbytes: int  # of the new packs
    refused: dict[str, str]  # the reason for each clip that is left as it is

    def __repr__(self) -> str:
        head = f"Changed {self.changed:,} clip(s), adding {format_size(self.nbytes)}; {self.unchanged:,} needed nothing"
        return listing(head, [f"clip {clip_id!r} is left as it is: {why}" for clip_id, why in self.refused.items()])


def pack(
    store: StoreLike,
    streams: str | Iterable[str] | None = None,
    *,
    drop: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> Packed:
    """Give each clip a second copy of `streams`, ordered by time, so that a short window of them takes one request.

    Nothing is decoded, and clips that have this pack are passed over. With `drop`, take away the packs that hold any
    of `streams`, or all packs. It works on the latest version; open the store again to read through the packs.
    `progress` is called with the number of clips done and their total.
    """
    check_progress(progress)
    latest = opened(store, storage_options)._at_version(None)
    slots = [latest._slot(name) for name in stream_list(() if streams is None else streams)]
    if not drop:
        _check(latest._catalog, slots)
    with CommitQueue(latest._catalog.location, "pack") as queue:
        queue.claim()
        refused: dict[str, str] = {}
        sizes: dict[str, int] = {}

        def records() -> Generator[ClipRecord, None, None]:
            clips = (clip for clip in newest_records(queue.catalog) if not clip.deleted)
            change = functools.partial(_drop if drop else _pack, queue, slots)
            with contextlib.closing(map_ahead(lambda clip: (clip.id, change(clip)), clips, _THREADS)) as outcomes:
                for count, (clip_id, outcome) in enumerate(outcomes, 1):
                    if isinstance(outcome, str):
                        refused[clip_id] = outcome
                    elif outcome:
                        held = packs_of(outcome.streams).get(outcome.group)
                        sizes[clip_id] = sum(held[0][1].sizes) if held else 0
                        yield outcome
                    if progress:
                        progress(count, total)

        total, version = len(queue.catalog), queue.catalog.version.number
        with contextlib.closing(records()) as made:
            overtaken = queue.commit_all(made)
    if refused:
        raise_if_collected(queue.location, version)
    refused |= overtaken
    done = [size for clip_id, size in sizes.items() if clip_id not in refused]
    return Packed(len(done), total - len(done) - len(refused), sum(done), dict(sorted(refused.items())))


def _check(catalog: Catalog, slots: Sequence[Slot]) -> None:
    if not slots:
        raise UsageError("name the streams to pack: those that a window reads together, as in latents and audio_emb")
    for slot in slots:
        specs = specs_of(catalog, slot)
        if specs and all(spec.static for spec in specs):
            raise UsageError(f"stream {slot.name!r} is static, so it has no place in time; leave it out of the pack")
        if specs and len(slots) == 1 and not any(spec.heads for spec in specs):
            raise UsageError(f"stream {slot.name!r} alone takes one request already; name those that are read with it")


def _pack(queue: CommitQueue, slots: Sequence[Slot], clip: ClipRecord) -> ClipRecord | str | None:
    """The clip's next write, the reason why it cannot be made, or None if there is no need."""
    streams = with_whole_packs(clip.streams)
    members = [stream for stream in _chosen(streams, slots) if not stream.spec.static and stream.fetched_chunks]
    # Those with no other streams than these: one that has them all is this pack, and the rest give way to it.
    within = {group: len(held) for group, held in packs_of(streams).items() if all(s in members for s, _ in held)}
    if sum(len(stream.fetched_parts) for stream in members) < 2 or len(members) in within.values():
        return None
    draft = ClipWrite(queue.objects, clip.id, clip)
    try:
        made = dict(zip(members, write_pack(queue.location, draft.group, members, clip.fps), strict=True))
    except (CorruptDataError, NotFoundError) as error:
        return f"{error}; `latentstore verify --deep` lists the damage and says how to redo it"
    packed = [dataclasses.replace(s, packs=(*s.packs, made[s])) if s in made else s for s in streams]
    return draft.revise(keeping_packs(packed, lambda pack: pack.group not in within))


def _drop(queue: CommitQueue, slots: Sequence[Slot], clip: ClipRecord) -> ClipRecord | None:
    doomed = packs_of(_chosen(clip.streams, slots) if slots else clip.streams)
    if not doomed:
        return None
    return ClipWrite(queue.objects, clip.id, clip).revise(keeping_packs(clip.streams, lambda p: p.group not in doomed))


def _chosen(streams: Sequence[StreamRecord], slots: Sequence[Slot]) -> list[StreamRecord]:
    return [stream for stream in streams if any((stream.name, stream.encoder) == (s.name, s.encoder) for s in slots)]
