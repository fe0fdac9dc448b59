"""What a run would do, with no model loaded and nothing written."""

from __future__ import annotations

import contextlib

from latentstore.errors import LatentStoreError
from latentstore.ingestion.clip_job import ClipJob
from latentstore.ingestion.fetching import Fetcher, size_in
from latentstore.ingestion.pending_clip import Files, PendingClip
from latentstore.ingestion.request import IngestRequest, Observer
from latentstore.ingestion.summary import Summary
from latentstore.ingestion.survey import survey

# Sizes come from the headers of the first clips. A remote one must be downloaded for that, so few are.
_LOCAL_SAMPLES = 200
_REMOTE_SAMPLES = 3
_OBJECTS_PER_ARRAY = 2  # its shard and its zarr.json


def dry_run(request: IngestRequest, observer: Observer) -> Summary:
    catalog, summary = request.begin()
    samples: list[tuple[ClipJob, list[str]]] = []
    source_bytes = 0
    for item, job in survey(request.items(), request.converter, lambda: catalog, request.source_options):
        if isinstance(job, str):
            summary.failed += 1
            observer.failed(item, job)
            continue
        digests = job.known_digests()
        stale, foreseen = job.stale(digests), request.converter.foreseen_lacks(job)
        lacks = job.known_lacks(stale) | {name: foreseen[name] for name in stale if name in foreseen}
        carried, stale = job.carried(digests, stale), [name for name in stale if name not in lacks]
        lost = job.lost([*stale, *(stream.name for stream in carried)])
        removal = f"remove {', '.join(lost)}" if lost else ""
        summary.removed.update(lost)
        summary.lacking.update([*job.lacking.items(), *lacks.items()])
        if job.is_done():
            summary.skipped += 1
        elif stale:
            summary.stored += 1
            summary.streams.update(stale)
            remote = _remote_sizes(job, stale)
            summary.download_bytes += sum(remote)
            summary.requests += len(remote)
            source_bytes += _weight(job, stale)
            if len(samples) < _LOCAL_SAMPLES:
                samples.append((job, stale))
            touched = [role for role in job.stamps if role in job.recorded("inputs") and role not in digests]
            condition = f", if the content of its {' or '.join(touched)} has changed" if touched else ""
            if alike := job.made_alike(digests):
                condition += ", if the values change" if len(alike) == len(stale) else f" ({', '.join(alike)} may stay)"
            observer.planned(item, ", ".join(stale) + condition + (removal and f"; {removal}"))
        else:
            summary.updated += 1
            retimed = "every stream that runs in time, if its length changes" if job.length_in_doubt(digests) else ""
            observer.planned(item, "; ".join(filter(None, (retimed, removal))) or "metadata only")
        observer.progress(summary)
    stored, arrays, weight = _measure(request, samples)
    summary.bytes = round(stored * source_bytes / max(1, weight))
    summary.requests += round(_OBJECTS_PER_ARRAY * arrays * summary.stored) + summary.stored + summary.updated
    return summary


def _remote_sizes(job: ClipJob, stale: list[str]) -> list[int]:
    return [size_in(job.stamps[role]) for role in job.files_for(stale) if "://" in job.item.inputs[role].url]


def _weight(job: ClipJob, stale: list[str]) -> int:
    """What a clip's stored size is taken to be proportional to."""
    return 1 + sum(size_in(job.stamps[role]) for role in job.files_for(stale))


def _measure(request: IngestRequest, pairs: list[tuple[ClipJob, list[str]]]) -> tuple[int, float, int]:
    """Of some jobs, each with what it makes: their stored bytes, their arrays per clip, and their weight."""
    remote = sorted((pair for pair in pairs if _remote_sizes(*pair)), key=lambda pair: _weight(*pair))
    results = []
    with contextlib.closing(Fetcher(request.source_options)) as fetcher:
        for job, stale in [pair for pair in pairs if not _remote_sizes(*pair)] + remote[:_REMOTE_SAMPLES]:
            # A bad file is for the real run to report.
            with Files(job, fetcher) as files, contextlib.suppress(LatentStoreError):
                results.append((*request.converter.estimate(PendingClip(job, stale, files)), _weight(job, stale)))
    stored, arrays, weight = map(sum, zip(*results, strict=True)) if results else (0, 0, 0)
    return stored, arrays / max(1, len(results)), weight
