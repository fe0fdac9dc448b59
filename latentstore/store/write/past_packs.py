"""A pack is a write that changes no value, so a write that it has overtaken can follow it instead."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from latentstore.format.records import ClipRecord, StreamRecord
from latentstore.store.write.clip_write import ClipWrite, carried_facts
from latentstore.store.write.shared_objects import SharedObjects


def past_packs(
    objects: SharedObjects, writes: Sequence[ClipRecord], base: ClipRecord, current: ClipRecord
) -> list[ClipRecord]:
    """A clip's `writes`, which follow `base`, made again to follow `current`; none unless only its packs differ.

    No array is written again: the new writes refer to those of the old, and keep their age.
    """
    in_line = all(later.predecessor == earlier.write for earlier, later in itertools.pairwise([base, *writes]))
    if not in_line or current.write == base.write or _content(current) != _content(base):
        return []
    packs = {_identity(stream): stream.packs for stream in current.streams}
    moved = [current]
    for old in writes:
        draft = ClipWrite(objects, old.id, moved[-1], afresh=old.born == old.generation)
        streams = [dataclasses.replace(stream, packs=packs.get(_identity(stream), ())) for stream in old.streams]
        moved.append(draft.finish(old.fps, old.num_frames, streams, **carried_facts(old), written=old.written))
    return moved[1:]


def _content(clip: ClipRecord) -> tuple[Any, ...]:
    return clip.deleted, clip.born, clip.fps, clip.num_frames, carried_facts(clip), set(map(_identity, clip.streams))


def _identity(stream: StreamRecord) -> tuple[Any, ...]:
    return stream.name, stream.encoder, stream.group, stream.inputs
