"""Which rank this is, and making all ranks serve the same thing."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch.distributed as dist

from latentstore.errors import NotFoundError, UsageError
from latentstore.store.internals import at_version, catalog_of
from latentstore.store.store import Store
from latentstore.timeline import whole_number
from latentstore.training.dataset import WindowDataset
from latentstore.training.options import group_size


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """The given values; else torch.distributed's; else, before it is initialised, torchrun's; else 0 and 1."""
    own, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    found = (int(own), int(size)) if own.isdecimal() and size.isdecimal() else (0, 1)
    if group_size():
        found = dist.get_rank(), dist.get_world_size()
    world_size = found[1] if world_size is None else whole_number(world_size, "world_size", 1)
    if rank is None and world_size not in (1, found[1]):
        raise UsageError(f"world_size = {world_size} is not torch.distributed's, so pass rank too")
    rank = found[0] % world_size if rank is None else whole_number(rank, "rank", 0)
    if rank >= world_size:
        raise UsageError(f"rank = {rank} is outside world_size = {world_size}; use 0 to {world_size - 1}")
    return rank, world_size


def spans_group(world_size: int) -> bool:
    """Whether every process of torch.distributed has a loader like this one, so that they can talk."""
    return world_size > 1 and group_size() == world_size


def versions(dataset: WindowDataset) -> list[dict[str, Any]]:
    """A copy of a store has its id, so only the commit tells its versions from the original's."""
    pairs = [(store.url, catalog_of(store).version) for store in dataset.stores]
    return [{"url": url, "id": each.store, "version": each.number, "commit": each.commit} for url, each in pairs]


def adopt(dataset: WindowDataset, wanted: Sequence[Mapping[str, Any]], whose: str) -> None:
    """Reopen the dataset's stores at these versions. A store is known by its id, so it may have moved."""
    own = versions(dataset)
    if [store["id"] for store in own] != [store["id"] for store in wanted]:
        theirs, ours = (", ".join(f"{s['url']} (id {s['id']})" for s in stores) for stores in (wanted, own))
        raise UsageError(f"{whose} is for another store: {theirs}, while this dataset reads {ours}; open that one")
    stores = [_reopened(store, named, whose) for store, named in zip(dataset.stores, wanted, strict=True)]
    if stores != dataset.stores:
        dataset._use(stores)


def _reopened(store: Store, named: Mapping[str, Any], whose: str) -> Store:
    number, commit = named["version"], named.get("commit")  # The states of 0.1.0 name none.
    with contextlib.suppress(NotFoundError):
        store = store if number == store.version else at_version(store, number)
    if store.version != number or commit not in (None, catalog_of(store).version.commit):
        raise UsageError(
            f"{whose} is for version {number} of {named['url']}, which {store.url} does not have: one is a copy of the "
            "other, and they have been written to separately since. Open the store that it names"
        )
    return store


def agree(dataset: WindowDataset, settings: Any) -> None:
    """Adopt rank 0's versions, and check that all ranks would draw one order. If one fails, all raise."""
    first = [versions(dataset)]
    dist.broadcast_object_list(first, src=0)
    try:
        adopt(dataset, first[0], "rank 0's loader")
    except Exception as error:
        _gather((str(error), None))
        raise
    answers = _gather((None, [dataset._sampler.digest, settings]))
    for rank, (failure, order) in enumerate(answers):
        if failure is not None:
            raise UsageError(f"rank {rank} cannot serve what rank 0 does: {failure}")
        if order != answers[0][1]:
            raise UsageError(
                f"rank {rank} would draw another order than rank 0; give every rank the same seed and the same "
                "dataset and loader arguments, as the loader does the sharding"
            )


def _gather(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
