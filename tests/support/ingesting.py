"""Running ingest from tests, and comparing the stores that it makes."""

import json
import subprocess
import sys
import time
from pathlib import Path

import latentstore as ls
from tests.support.cli import run

ROOT = Path(__file__).parents[2]


def ingest(source, store, *flags, status=0):
    """In this process, unless `flags` say otherwise. Returns the `Result`, whose `json` is the summary."""
    failures = Path(source).parent / "failed.jsonl" if "://" not in str(source) else "/dev/null/unused"
    return run("ingest", source, store, "--workers", 0, "--json", "--failures", failures, *flags, status=status)


def counts(result):
    return {key: result.json[key] for key in ("stored", "updated", "skipped", "failed") if result.json[key]}


def write_recipe(path, streams, **top):
    lines = [f"{key} = {json.dumps(value)}" for key, value in top.items()]
    for name, table in streams.items():
        lines += [f"[streams.{name}]", *(f"{key} = {json.dumps(value)}" for key, value in table.items())]
    path.write_text("\n".join(lines) + "\n")
    return path


def kind(name, log, **options):
    return {"kind": f"tests.support.kinds:{name}", "log": str(log), **options}


def contents(url, storage_options=None):
    """Everything that a reader can get from a store, as comparable values."""
    store, found = ls.open(url, storage_options=storage_options), {}
    for clip_id in store:
        clip = store[clip_id]
        arrays = {name: (a.dtype, a.shape, a.tobytes()) for name, a in clip.read().items()}
        found[clip_id] = (
            clip.fps,
            clip.num_frames,
            clip.meta,
            arrays,
            {n: s.provenance for n, s in clip.streams.items()},
        )
    return found


def files_of(folder):
    return {path: path.stat().st_mtime_ns for path in Path(folder).rglob("*") if path.is_file()}


def start_ingest(*args, **popen):
    """The real command, as a process of its own."""
    command = [sys.executable, "-m", "latentstore", "ingest", *map(str, args)]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **popen)


def wait_for(condition, process):
    """Polls while `process` lives. The bound only keeps a broken test from running for ever."""
    for _ in range(6000):
        if result := condition():
            return result
        assert process.poll() is None, process.communicate()
        time.sleep(0.03)
    process.kill()
    raise AssertionError(process.communicate())
