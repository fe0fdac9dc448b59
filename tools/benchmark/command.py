"""Measure latentstore beside its peers, on a local disk, on MinIO, and on MinIO behind an S3-like link.

Data is prepared once in the work folder (about 18 GB) and used again, and so are the peers' best settings. The tables
go to stdout, with the targets, and are saved there with the runs (JSON) and a plot. The peers are listed in
tools/bench-requirements.txt.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import os
import platform
import resource
import signal
from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

from latentstore.errors import LatentStoreError, UsageError
from latentstore.storage.machine import usable_cores
from tools.benchmark.baseline import unpack
from tools.benchmark.bucket import isolate, minio
from tools.benchmark.capacity import describe, link_capacity
from tools.benchmark.cells import LINKS, MODES, Cell, plan
from tools.benchmark.data import make_source
from tools.benchmark.figures import Results
from tools.benchmark.link import Shape, shaped_link
from tools.benchmark.loads import FOOTAGE, LOADS, TINY, Sizes
from tools.benchmark.readers import ALL_OURS, BASELINE, READERS
from tools.benchmark.report import markdown, verdicts
from tools.benchmark.schedule import Effort, Schedule, say
from tools.benchmark.workspace import Workspace


def main(argv: Sequence[str] | None = None) -> int:
    """1 if a reader failed or returned wrong values. A missed target is only reported."""
    args = _parser().parse_args(argv)
    args.work = args.work.resolve()
    try:
        results = json.loads(args.report.read_text()) if args.report else _run(args)
    except LatentStoreError as error:
        say(f"error: {error}")
        return 2
    if any(cell["runs"] or cell["error"] for cell in results["cells"]):
        _save(results, args.out or (args.report.with_suffix("") if args.report else args.work / "results"))
    return int(any(cell["error"] for cell in results["cells"]))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tools/bench.py", description=__doc__)
    add = parser.add_argument
    add("--work", type=Path, default=Path("build/bench"), metavar="DIR", help="default: build/bench")
    add("--media", type=Path, metavar="DIR", help="real videos with speech; default: cartoons and a synthetic voice")
    add("--footage", choices=FOOTAGE, help="for pixel loads; default: faces, unless --media has no talking head")
    add("--faces", default="grid_*", metavar="GLOB", help="the talking heads in --media; default: grid_*")
    add("--baseline", metavar="COMMIT", help="add rows for this commit of latentstore")
    add("--device", choices=["cuda"], help="batches must end on the GPU, and the training step runs there")
    add("--plain-http", action="store_true", help="no TLS on the S3-like link")
    add("--all", action="store_true", help="every reader on every link; default: a lean choice that has every target")
    for name, known in (("links", LINKS), ("loads", LOADS), ("readers", READERS), ("modes", MODES)):
        add(f"--{name}", type=_some_of(known), default=list(known), metavar="A,B", help=f"of {', '.join(known)}")
    add("--runs", type=_positive(int), default=3, help="of each cell, interleaved; default: 3")
    add("--seconds", type=_positive(float), default=3, help="of a run on the S3-like link (3); a third elsewhere")
    add("--windows", type=_positive(int), default=200, help="to read one at a time on the S3-like link; default: 200")
    add("--rewrite", type=_some_of(READERS), default=[], metavar="A,B", help="write these readers' data again")
    add("--resweep", action="store_true", help="look for the peers' best settings again")
    add("--prepare", action="store_true", help="only write the data")
    add("--sweep", action="store_true", help="only write the data and find the peers' best settings")
    add(
        "--cell",
        metavar="LOAD/LINK/MODE/READER[/raw|/compressed]",
        help="run one cell in this process, for a profiler; as in A/loopback/batches/latentstore",
    )
    add("--out", type=Path, metavar="STEM", help="save STEM.json, .md and .png; default: results in the work folder")
    add("--report", type=Path, metavar="JSON", help="measure nothing: make tables and a plot from saved results")
    add("--tiny", action="store_true", help="tiny clips, to test the benchmark itself; the figures mean nothing")
    return parser


def _some_of(known: Iterable[str]) -> Callable[[str], list[str]]:
    def names(text: str) -> list[str]:
        if unknown := set(text.split(",")) - set(known):
            raise argparse.ArgumentTypeError(f"{min(unknown)!r} is unknown; choose from {', '.join(known)}")
        return [name for name in known if name in text.split(",")]

    return names


def _positive(kind: type) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not (value := kind(text)) > 0:
            raise argparse.ArgumentTypeError(f"{text} is not above zero")
        return value

    return number


def _run(args: argparse.Namespace) -> Results:
    isolate(args.work)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are stopped then too.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # The proxy holds four files for each connection.
    gpu = _gpu(args) if args.device else ""
    baseline = unpack(args.baseline, args.work / "baselines") if args.baseline else None
    readers = [name for name in args.readers if baseline or name != BASELINE]
    if args.sweep:
        readers = [name for name in readers if name not in (*ALL_OURS, BASELINE)]
    groups = _groups(args, readers)
    planned = dict.fromkeys(cell.reader for group in groups for cell in group)
    absent = {name: missing for name in planned if (missing := READERS[name].absent())}
    for name, missing in absent.items():
        say(f"leaving out {name}, for want of {', '.join(missing)}; see tools/bench-requirements.txt")
    groups = _groups(args, [name for name in readers if name not in absent])
    cells = [cell for group in groups for cell in group]
    say(f"preparing data in {args.work}")
    source = make_source(args.work / "source", TINY if args.tiny else Sizes(), args.media, args.footage, args.faces)
    say(f"pixel loads use the footage {source.footage!r}")
    shape, tls = Shape(), not args.plain_http
    packages = ["torch", *(name for cell in cells for name in READERS[cell.reader].packages.values())]
    results: Results = {
        "machine": f"{usable_cores()} cores of {_processor()}{gpu}, Python {platform.python_version()}",
        "versions": {name: version(name) for name in packages},
        "data": source.description,
        "link": dataclasses.asdict(shape),
        "absent": absent,
        "tls": tls,
        "cells": [],
    }
    with contextlib.ExitStack() as stack:
        links = {cell.link for cell in cells}
        bucket = stack.enter_context(minio(args.work / "minio")) if links - {"local"} else None
        space = Workspace(args.work, source, bucket, baseline, args.device)
        _store(space, cells, args.rewrite)
        if args.prepare:
            return results
        link = stack.enter_context(shaped_link(bucket.port, shape, tls)) if bucket and "s3like" in links else None
        os.environ.update(link.trust if link else {})
        if bucket and link and not args.cell:
            results["link_measured"] = link_capacity(bucket, link)
            say(f"the S3-like link gives a plain client {describe(results['link_measured'])}")
        endpoints = {name: server.endpoint for name, server in (("loopback", bucket), ("s3like", link)) if server}
        runs = 0 if args.sweep else args.runs
        effort = Effort(runs, args.seconds, args.windows, args.resweep, foreground=bool(args.cell))
        schedule = stack.enter_context(contextlib.closing(Schedule(space, effort, endpoints, link)))
        try:
            for group in groups:
                results["cells"] += schedule.measure(group)
        except KeyboardInterrupt:
            say("interrupted; keeping the groups that were finished")
    return results


def _groups(args: argparse.Namespace, readers: list[str]) -> list[list[Cell]]:
    if not args.cell:
        if groups := plan(args.links, args.loads, args.modes, readers, args.all):
            return groups
        raise UsageError("no cell has these links, loads, modes and readers; choose more, or pass --all or --baseline")
    cells = [cell for group in plan(list(LINKS), list(LOADS), list(MODES), readers, full=True) for cell in group]
    for cell in cells:
        if args.cell == cell.name or (cell.usual and args.cell == cell.name.rpartition("/")[0]):
            return [[cell]]
    raise UsageError(f"there is no cell {args.cell!r}; choose from {', '.join(cell.name for cell in cells)}")


def _store(space: Workspace, cells: list[Cell], rewrite: list[str]) -> None:
    for reader in rewrite:
        space.forget_copies(reader)
    for cell in cells:
        if not space.copy(cell):
            say(f"writing {space.place(cell).folder.name}")
            space.write(cell)
        space.upload(cell)
    os.sync()  # Or the kernel would write it all out during the first runs.
    say("the data is ready")


def _gpu(args: argparse.Namespace) -> str:
    import torch

    if args.baseline or not torch.cuda.is_available():
        raise UsageError("--device needs a GPU that torch can see, and cannot be used with --baseline")
    return f" with an {torch.cuda.get_device_name()}"


def _processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())


def _save(results: Results, stem: Path) -> None:
    from tools.benchmark.plot import save_plot

    stem.parent.mkdir(parents=True, exist_ok=True)
    Path(f"{stem}.json").write_text(json.dumps(results))
    Path(f"{stem}.md").write_text(text := markdown(results))
    print(text, verdicts(results), sep="\n", end="")
    say(f"saved {stem}.json, .md{' and .png' if save_plot(results, Path(f'{stem}.png')) else ''}")
