"""Turning a source's items into jobs: their files' stamps, looked up side by side, and their last writes."""

from __future__ import annotations

import collections
import functools
import hashlib
import itertools
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from latentstore.errors import MediaError, UsageError
from latentstore.format.catalog import Catalog
from latentstore.ingest.fetching import stamp_of
from latentstore.ingest.maker import Maker, Output
from latentstore.ingest.sources import Input, Item
from latentstore.ingest.work import Job
from latentstore.store.names import check_id

_LOOKAHEAD = 64


def in_shard(clip_id: str, shard: tuple[int, int]) -> bool:
    """By a hash of the id, so that shards agree even if the source grows between their starts."""
    index, count = shard
    return count == 1 or int.from_bytes(hashlib.sha256(clip_id.encode()).digest()[:8]) % count == index % count


def survey(
    items: Iterable[Item], maker: Maker, catalog: Callable[[], Catalog], storage_options: Mapping[str, Any]
) -> Generator[tuple[Item, Job | str], None, None]:
    """Each item in order, with its job or the reason why it cannot have one. `catalog()` is the latest version."""
    encoders = {name: maker.encoder_of(name) for name in maker.provenances}

    @functools.lru_cache(maxsize=256)
    def stamp(role: str, file: Input) -> str:
        return stamp_of(role, file, storage_options)

    def look(given: Item) -> tuple[Item, dict[str, Output], dict[str, str], dict[str, str]]:
        if given.problem:
            raise MediaError(given.problem)
        check_id(given.id)
        item = maker.prepare(given)
        wanted = maker.outputs(item)
        outputs = {name: output for name, output in wanted.items() if isinstance(output, Output)}
        lacking = {name: reason for name, reason in wanted.items() if isinstance(reason, str)}
        needed = [*(role for output in outputs.values() for role in output.needs), *maker.length_roles]
        roles = dict.fromkeys(role for role in needed if role in item.inputs)
        return item, outputs, lacking, {role: stamp(role, item.inputs[role]) for role in roles}

    source = iter(items)
    ahead: collections.deque[tuple[Item, Future[Any]]] = collections.deque()
    pool = ThreadPoolExecutor(_LOOKAHEAD // 2)
    try:
        while True:
            ahead.extend((item, pool.submit(look, item)) for item in itertools.islice(source, _LOOKAHEAD - len(ahead)))
            if not ahead:
                return
            given, future = ahead.popleft()
            try:
                item, outputs, lacking, stamps = future.result()
            except (MediaError, UsageError) as error:
                yield given, str(error)
            else:
                yield (
                    given,
                    Job(item, catalog().record(item.id), outputs, lacking, encoders, stamps, maker.length_roles),
                )
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
