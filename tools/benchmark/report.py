"""Saved results as Markdown."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

from tools.benchmark.capacity import describe
from tools.benchmark.cells import LINKS, MODES
from tools.benchmark.figures import Figures, Group, Results, Spread, number, records
from tools.benchmark.loads import LOADS
from tools.benchmark.readers import OURS_JPEG, READERS
from tools.benchmark.targets import targets

_METHOD = """\
Every reader has one process and ends with the same arrays: stacked batches, with text padded and masked. Each is
checked against the source arrays before it is timed: bit for bit, and lossy frames for closeness and position. Peers
have no loader for windows, so they get one with latentstore's means: threads that read up to 1 GB or 64 batches ahead
into recycled memory, and deliver in order. A sweep picks their number of windows in flight. Files are in the page
cache, and no reader caches data. Whoever stores JPEG frames decodes them with simplejpeg, straight into the batch.

A run reads a fixed number of windows from a standing start, as fast as they come. Its clock may stop within the last
tenth of them, so that a stall at the very end is not charged in full. Rates and CPU are medians of interleaved runs,
with the lowest and highest. Waits are pooled over the runs, without each run's first batch; of fewer than 100, p99 is
close to the longest. Bytes and requests are counted by the proxy. Memory is the process's peak without mapped files,
and includes torch."""


def markdown(results: Results) -> str:
    return "\n\n".join(_blocks(results)) + "\n"


def _blocks(results: Results) -> Iterator[str]:
    yield "## Targets"
    rows = [
        (
            t.what,
            "" if t.value is None else number(t.value) + t.unit,
            f"{t.sense} {t.bound:g}{t.unit}",
            t.verdict,
            t.basis,
        )
        for t in targets(results)
    ]
    yield _table(("Measure", "Result", "Target", "Verdict", "From"), rows)
    for name, packages in results["absent"].items():
        yield f"Not measured: {READERS[name].title}, as {' and '.join(packages)} is not installed."
    for load, link, mode in itertools.product(LOADS, LINKS, MODES):
        if cells := records(results, load, link, mode):
            yield f"## {load}, {LINKS[link]}, {MODES[mode]}"
            yield f"{LOADS[load].title}: {number(cells[0]['payload_bytes'] / 1e6)} MB of values in a window."
            group = Group(results, load, link, mode)
            if columns := [_columns(each, group, results["link"]["total_rate"]) for each in group.all]:
                yield _table(list(columns[0]), [list(row.values()) for row in columns])
            yield from (f"{READERS[cell['reader']].title} failed: {cell['error']}" for cell in cells if cell["error"])
    link = results["link"]
    yield "## Method"
    yield (
        f"{results['machine']}. "
        + ", ".join(f"{name} {version}" for name, version in results["versions"].items())
        + "."
    )
    yield results["data"]
    measured = results.get("link_measured")
    yield (
        f"The S3-like link is MinIO behind a proxy, set to {describe(link)}. One request in {link['stall_every']} "
        f"stalls for {link['stall_seconds']:g} s. Server and proxy share the reader's cores."
    ) + (f" Without stalls, a plain client measured {describe(measured)}." if measured else "")
    yield _METHOD
    used = dict.fromkeys(cell["reader"] for cell in results["cells"])
    yield _table(("Reader", "Setup"), [(READERS[name].title, READERS[name].method) for name in used])


def _columns(each: Figures, group: Group, total_rate: float) -> dict[str, str]:
    record = each.record
    in_flight = str(record["concurrency"] or "default")
    columns = {
        "Reader": each.title,
        "Stored as": "compressed" if record["compressed"] else "raw",
        "In flight": f"{in_flight}, {record['variant']}" if record["variant"] else in_flight,
        "Windows/s": _spread(each.rate),
        "latentstore is": _times(group.ours, each),
        **({"With JPEG it is": _times(group.by_reader[OURS_JPEG], each)} if OURS_JPEG in group.by_reader else {}),
        "Wait p50, ms": number(each.p50_ms),
        "Wait p99, ms": number(each.p99_ms),
        "Waits": str(each.waits),
        "CPU, ms/window": _spread(each.cpu_ms),
    }
    if each.bytes is not None and each.requests is not None:
        columns["MB/window"], columns["Requests/window"] = number(each.bytes / 1e6), number(each.requests)
        columns["Link in use"] = f"{each.rate.median * each.bytes / total_rate:.0%}"
    columns["Peak MB"] = number(each.peak_bytes / 1e6)
    return columns | {"Stored MB/clip": number(record["stored_bytes_per_clip"] / 1e6)}


def _times(ours: Figures | None, other: Figures) -> str:
    return f"{number(ours.rate.median / other.rate.median)}x" if ours else ""


def _spread(spread: Spread) -> str:
    return f"{number(spread.median)} ({number(spread.low)}-{number(spread.high)})"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])
