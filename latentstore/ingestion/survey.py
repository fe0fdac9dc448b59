"""Turning a source's items into jobs: their files' stamps, looked up side by side, and their last writes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any

from latentstore.errors import MediaError, UsageError
from latentstore.format.catalog import Catalog
from latentstore.ingestion.clip_job import CAPTION, ClipJob, Output
from latentstore.ingestion.converter import Converter
from latentstore.ingestion.fetching import stamp_of
from latentstore.ingestion.sources import Input, Item
from latentstore.storage.fanout import map_ahead
from latentstore.store.names import check_id
from latentstore.store.write.lineage import column_of


def in_shard(clip_id: str, shard: tuple[int, int]) -> bool:
    """By a hash of the id, so that shards agree even if the source grows between their starts."""
    index, count = shard
    return count == 1 or int.from_bytes(hashlib.sha256(clip_id.encode()).digest()[:8]) % count == index % count


def survey(
    items: Iterable[Item], converter: Converter, catalog: Callable[[], Catalog], storage_options: Mapping[str, Any]
) -> Generator[tuple[Item, ClipJob | str], None, None]:
    """Each item in order, with its job or the reason why it cannot have one. `catalog()` is the latest version."""
    encoders = {name: converter.encoder_of(name) for name in converter.provenances}
    reads_columns = any(map(column_of, converter.provenances.values()))

    @functools.lru_cache(maxsize=256)
    def stamp(role: str, file: Input) -> str:
        return stamp_of(role, file, storage_options)

    def wanted(item: Item) -> tuple[dict[str, Output], dict[str, str]]:
        both = converter.outputs(item)
        outputs = {name: output for name, output in both.items() if isinstance(output, Output)}
        return outputs, {name: reason for name, reason in both.items() if isinstance(reason, str)}

    def look(given: Item) -> tuple[Item, dict[str, Output], dict[str, str], dict[str, str]]:
        if given.problem:
            raise MediaError(given.problem)
        check_id(given.id)
        item = converter.prepare(given)
        outputs, lacking = wanted(item)
        needed = [*(role for output in outputs.values() for role in output.needs), *converter.length_roles]
        roles = dict.fromkeys(role for role in needed if role in item.inputs)
        return item, outputs, lacking, {role: stamp(role, item.inputs[role]) for role in roles}

    def tried(given: Item) -> tuple[Item, Any]:
        try:
            return given, look(given)
        except (MediaError, UsageError) as error:
            return given, str(error)

    with contextlib.closing(map_ahead(tried, items, wait=False)) as looked:
        for given, found in looked:
            if not isinstance(found, str):
                item, outputs, lacking, stamps = found
                previous = catalog().record(item.id)
                annotations = held.of(previous) if previous and (held := catalog().annotations) else {}
                # A text stream is made from what readers see.
                if previous and isinstance(annotations.get(CAPTION), str):
                    captioned = dataclasses.replace(item, caption=annotations[CAPTION])
                    made, unmade = wanted(captioned)
                    needs = [*previous.sources.get("needs", {}).values(), *(output.needs for output in made.values())]
                    if any(CAPTION in roles for roles in needs):
                        item, outputs, lacking = captioned, made, unmade
                job = ClipJob(
                    item, previous, outputs, lacking, encoders, stamps, converter.length_roles, annotations=annotations
                )
                if reads_columns:
                    outputs, lacking = wanted(dataclasses.replace(item, meta=job.shown_meta()))
                    job = dataclasses.replace(job, outputs=outputs, lacking=lacking)
                found = converter.planned(job)
            yield given, found
