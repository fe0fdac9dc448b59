"""Ingest benchmark: how it scales with workers, how close it stays to its models' own time, and its peak memory.

    python tools/bench_ingest.py [--parts workers models memory counts] [--runs 3]

Every figure is of the real command, start-up included, on drawn clips in a temporary folder. Linux only.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np

from latentstore.ingestion.demo import FPS, RATE, draw_clips
from latentstore.media import open_video, read_audio


def write_clip(path: Path, demo: Path, seconds: int, side: int) -> Path:
    """The demo's first clip, enlarged, with film grain, looped to `seconds`."""
    with open_video(demo) as video, read_audio(demo, RATE) as sound:
        pictures = [cv2.resize(frame, (side, side)) for batch in video.batches() for frame in batch]
        voice = sound[: len(pictures) * RATE // FPS].reshape(len(pictures), 1, -1)
    rng = np.random.default_rng(0)
    pictures = [cv2.add(picture, rng.integers(0, 12, picture.shape, np.uint8)) for picture in pictures]
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=FPS, options={"preset": "veryfast"})
        stream.width = stream.height = side
        audio = container.add_stream("aac", rate=RATE, layout="mono")
        for number in range(seconds * FPS):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pictures[number % len(pictures)], format="rgb24")))
            samples = av.AudioFrame.from_ndarray(voice[number % len(voice)], format="flt", layout="mono")
            samples.sample_rate, samples.pts = RATE, number * RATE // FPS
            container.mux(audio.encode(samples))
        container.mux([*stream.encode(None), *audio.encode(None)])
    return path


def manifest(clip: Path, count: int) -> Path:
    path = clip.with_suffix(f".{count}.csv")
    path.write_text("\n".join(["id,video,caption", *(f"c{n},{clip.name},Take {n}." for n in range(count))]))
    return path


def peaks(pid: int) -> dict[int, int]:
    """Peak resident bytes of a process and of its children."""
    found = {}
    with contextlib.suppress(OSError, StopIteration):
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
        found[pid] = 1024 * int(next(line for line in lines if line.startswith("VmHWM")).split()[1])
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in children.read_text().split():
                found |= peaks(int(child))
    return found


def ingest(source: Path, *flags: str) -> dict[str, Any]:
    """The command's summary, with its wall time and the sum of its processes' peak memory."""
    store, memory = source.parent / "store", {}
    command = [sys.executable, "-m", "latentstore", "ingest", str(source), str(store), "--json", *flags]
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            memory |= peaks(process.pid)
            time.sleep(0.1)
        wall = time.perf_counter() - began
        if process.returncode or process.stdout is None:
            raise SystemExit(f"failed: {' '.join(command)}")
        summary = json.loads(process.stdout.read())
    shutil.rmtree(store)
    return summary | {"wall": wall, "peak": sum(memory.values())}


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f}-{max(values):.2f})"


def workers(folder: Path, demo: Path, runs: int) -> None:
    source = manifest(write_clip(folder / "workers.mp4", demo, 20, 512), 12)
    pairs = [[ingest(source, "--recipe", "raw", "--workers", n)["wall"] for n in "12"] for _ in range(runs)]
    one, two = (list(column) for column in zip(*pairs, strict=True))
    print(f"raw, 12 clips of 20 s at 512x512: 1 worker {spread(one)} s, 2 workers {spread(two)} s")
    print(f"  speed-up {spread([a / b for a, b in pairs])}")


def models(folder: Path, demo: Path, runs: int) -> None:
    source = manifest(write_clip(folder / "models.mp4", demo, 20, 512), 32)
    results = [ingest(source, "--recipe", "small") for _ in range(runs)]
    walls, inside = ([result[key] for result in results] for key in ("wall", "model_seconds"))
    print(f"small, 32 clips of 20 s at 512x512: wall {spread(walls)} s, inside model calls {spread(inside)} s")
    print(f"  wall over models {spread([a / b for a, b in zip(walls, inside, strict=True)])}")
    alone = models_alone(source.parent / "models.mp4", 32)
    ratio = statistics.median(walls) / alone
    print(f"  the same calls with nothing else running {alone:.2f} s; wall over that {ratio:.2f}")


def models_alone(clip: Path, count: int) -> float:
    """On a CPU, decoding takes cores from the models, so their calls last longer inside a run than they need to."""
    from latentstore.encoders.runtime import models_seconds
    from latentstore.ingestion.kinds.encoded import Encoded
    from latentstore.ingestion.recipe import load_recipe
    from latentstore.ingestion.recipe_converter import RecipeConverter
    from latentstore.media import Framing

    recipe = load_recipe("small")
    encoders = {name: p.encoder for name, p in RecipeConverter(recipe).producers.items() if isinstance(p, Encoded)}
    with open_video(clip, Framing(recipe.fps, recipe.sizes)) as video, read_audio(clip, RATE) as wave:
        batches = list(video.batches())
        for number in range(count):
            run = encoders["latents"].start(video.fps)
            for batch in batches:
                run.push(batch)
            run.finish()
            list(encoders["audio_emb"].encode(wave, video.num_frames, video.fps))
            encoders["text_emb"].encode(f"Take {number}.")
    return models_seconds()


def memory(folder: Path, demo: Path, runs: int) -> None:
    clips = {minutes: write_clip(folder / f"{minutes}min.mp4", demo, 60 * minutes, 256) for minutes in (1, 10, 20)}
    for recipe, minutes in itertools.product(("raw", "small"), clips):
        peak = ingest(manifest(clips[minutes], 1), "--recipe", recipe, "--workers", "1")["peak"]
        print(f"{recipe}, one clip of {minutes} min at 256x256: peak {peak / 1e6:.0f} MB")


def counts(folder: Path, demo: Path, runs: int) -> None:
    tiny = write_clip(folder / "tiny.mp4", demo, 1, 32)
    for count in (2500, 10_000, 40_000):  # The last is enough for a merge of the catalog's segments.
        peak = ingest(manifest(tiny, count), "--recipe", "raw", "--workers", "2")["peak"]
        print(f"raw, {count} clips of 1 s at 32x32, 2 workers: peak {peak / 1e6:.0f} MB")


PARTS: dict[str, Callable[[Path, Path, int], None]] = {f.__name__: f for f in (workers, models, memory, counts)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    print(f"{len(os.sched_getaffinity(0))} cores; median (least-most) of {args.runs} interleaved runs")
    with tempfile.TemporaryDirectory() as name:
        demo = draw_clips(Path(name) / "demo").with_name("amber.mp4")
        for part in args.parts:
            PARTS[part](Path(name), demo, args.runs)


if __name__ == "__main__":
    main()
