"""Listing a store's objects in bounded memory, and telling ours from anything else."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from latentstore.format import paths
from latentstore.storage.failures import DeniedError
from latentstore.storage.fanout import fan_out
from latentstore.storage.location import Location, ObjectInfo
from latentstore.store.upkeep.batches import batched

SINGLE_LISTING = 20_000  # objects; beyond this, the 256 folders are listed side by side
_FOLDERS_AT_ONCE = 8
_HEX = "[0-9a-f]"
_GROUP = rf"{paths.CLIPS}/{_HEX}{{2}}/[a-z0-9_-]+\.{_HEX}{{20}}|{paths.SHARED}/{_HEX}{{2}}/{_HEX}{{32}}\.{_HEX}{{16}}"
_ARRAY = rf"(?:{paths.VIDEO}/)?[A-Za-z][A-Za-z0-9_.-]*"
_OBJECT = re.compile(rf"({_GROUP})/(?:zarr\.json|({_ARRAY})/(?:zarr\.json|moments|c/[0-9]+(?:/0)*)|([0-9]+\.pack))")
_TEMPORARY = re.compile(rf"(?:.*/)?\.tmp-{_HEX}{{32}}")


class GroupedObjects(NamedTuple):
    """Objects of whole groups. `groups` has them by group and then by array path, "" being the group's own.

    Each object of a pack counts as an array.
    """

    groups: dict[str, dict[str, list[ObjectInfo]]]
    others: list[ObjectInfo]


def require_listing(location: Location) -> None:
    """For a command that judges a store by its listings: refuse a server that hides what is there."""
    if paths.METADATA not in location.children() and location.stat(paths.METADATA):
        raise DeniedError(
            f"cannot list {location.url}: its listing leaves out {paths.METADATA}, which is there, and this command "
            "needs a true one; use the bucket or disk itself"
        )


def portions(location: Location, top: str) -> Iterator[list[ObjectInfo]]:
    """The objects under `clips` or `shared`. All writes of one clip are in one portion."""
    first = list(itertools.islice(location.walk(top), SINGLE_LISTING + 1))
    if len(first) <= SINGLE_LISTING:
        yield first
        return
    for names in batched(location.children(top), _FOLDERS_AT_ONCE):
        yield from fan_out(lambda name: _at_or_below(location, f"{top}/{name}"), names)


def _at_or_below(location: Location, key: str) -> list[ObjectInfo]:
    return list(location.walk(key)) or list(filter(None, [location.stat(key)]))


def by_group(objects: Iterable[ObjectInfo]) -> GroupedObjects:
    listed = GroupedObjects(collections.defaultdict(lambda: collections.defaultdict(list)), [])
    for info in objects:
        if match := _OBJECT.fullmatch(info.key):
            listed.groups[match[1]][match[2] or match[3] or ""].append(info)
        else:
            listed.others.append(info)
    return listed


def is_temporary(key: str) -> bool:
    """Whether this is what a killed write leaves on a local disk."""
    return _TEMPORARY.fullmatch(key) is not None


def key_hashes(keys: Iterable[str]) -> np.ndarray:
    """Eight bytes a key, valid in this process only. Callers must be safe when two keys collide."""
    return np.fromiter(map(hash, keys), np.int64)


def position(hashes: np.ndarray, key: str) -> int | None:
    """Where the key is among sorted `key_hashes`."""
    at = int(hashes.searchsorted(hash(key)))
    return at if at < len(hashes) and hashes[at] == hash(key) else None


class Sizes:
    """The size of every object under `clips` and `shared`, from listing them once."""

    def __init__(self, location: Location) -> None:
        hashes, sizes = [], []
        for portion in itertools.chain(portions(location, paths.CLIPS), portions(location, paths.SHARED)):
            hashes.append(key_hashes(info.key for info in portion))
            sizes.append(np.fromiter((info.size for info in portion), np.int64))
        self._hashes = np.concatenate(hashes)
        order = self._hashes.argsort()
        self._hashes, self._sizes = self._hashes[order], np.concatenate(sizes)[order]

    def get(self, key: str) -> int | None:
        at = position(self._hashes, key)
        return None if at is None else int(self._sizes[at])
