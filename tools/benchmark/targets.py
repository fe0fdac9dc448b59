"""The targets, each a ratio within one run."""

from __future__ import annotations

import operator
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tools.benchmark.figures import Figures, Group, Results, number
from tools.benchmark.readers import OURS, OURS_JPEG, PEERS
from tools.benchmark.startup import COMMANDS

_TESTS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}


class Measure(NamedTuple):
    unit: str
    of: Callable[[Figures], float]


_RATE = Measure("windows/s", lambda each: each.rate.median)
_CPU = Measure("ms", lambda each: each.cpu_ms.median)
_P99 = Measure("ms", lambda each: each.p99_ms)
_TIME = Measure("ms", lambda each: 1000 / each.rate.median)


class Target(NamedTuple):
    what: str
    sense: str
    bound: float
    value: float | None = None
    basis: str = ""
    unit: str = ""

    @property
    def verdict(self) -> str:
        if self.value is None:
            return "not measured"
        return "met" if _TESTS[self.sense](self.value, self.bound) else "missed"


def targets(results: Results) -> Iterator[Target]:
    a, b, c = (Group(results, load, "s3like") for load in "ABC")
    yield _ratio("A, S3-like link, throughput against the best peer", a, _RATE, "at least", 1.0)
    for reader, frames in ((OURS, "H.264 frames (the default)"), (OURS_JPEG, "JPEG frames")):
        what = f"C, S3-like link, {frames}, throughput against the best peer"
        yield _ratio(what, c, _RATE, "at least", 1.5, reader=reader)
    yield _link_share(a, results["link"]["total_rate"])
    single = Group(results, "A", "s3like", "single")
    # A few windows that happen to miss every stall say nothing about a p99.
    enough = tuple(each.reader for each in single.among() if single.ours and each.waits >= single.ours.waits)
    what = "A, S3-like link, p99 for one window at a time, against the best peer"
    yield _ratio(what, single, _P99, "at most", 0.33, enough)
    for load in "AC":
        what = f"{load}, loopback, uncompressed, client CPU per window against the best peer"
        yield _ratio(what, Group(results, load, "loopback"), _CPU, "at most", 1.0)
    for mode, how in (("single", "one window at a time"), ("batches", "in batches")):
        what = f"A, local disk, uncompressed, time against copying from a memory map, {how}"
        yield _ratio(what, Group(results, "A", "local", mode), _TIME, "at most", 2.5, ("mmap",))
    yield _ratio("B, S3-like link, throughput against download plus decord", b, _RATE, "at least", 3, ("files",))
    for link, where in (("s3like", "S3-like link"), ("loopback", "loopback")):
        what = f"A, {where}, throughput against stock zarr"
        yield _ratio(what, Group(results, "A", link), _RATE, "at least", 8, ("zarr",))
    for name in COMMANDS:
        times = results["startup"].get(name)
        basis = f"{min(times):.2f} to {max(times):.2f} s" if times else ""
        yield Target(f"`{name}`", "under", 0.5, statistics.median(times) if times else None, basis, " s")


def _ratio(
    what: str,
    group: Group,
    measure: Measure,
    sense: str,
    bound: float,
    rivals: tuple[str, ...] = PEERS,
    reader: str = OURS,
) -> Target:
    if reader not in group.by_reader or not group.among(rivals):
        return Target(what, sense, bound)
    best = (max if sense == "at least" else min)(group.among(rivals), key=measure.of)
    ours, theirs = measure.of(group.by_reader[reader]), measure.of(best)
    basis = f"{number(ours)} against {number(theirs)} {measure.unit} ({best.title})"
    return Target(what, sense, bound, ours / theirs, basis)


def _link_share(group: Group, total_rate: float) -> Target:
    target = Target("A, S3-like link, share of the link's bandwidth in use", "at least", 90, unit="%")
    if not (ours := group.ours) or ours.bytes is None:
        return target
    wire, payload = (ours.rate.median * size for size in (ours.bytes, ours.record["payload_bytes"]))
    basis = f"{wire / 1e6:.0f} MB/s on the wire; {payload / 1e6:.0f} MB/s of values ({payload / total_rate:.0%})"
    return target._replace(value=100 * wire / total_rate, basis=basis)
