import json
import multiprocessing
import os
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from PIL import Image

import latentstore as ls
from tests.support.clips import write_video
from tests.support.models import save_wan
from tests.support.s3 import free_port
from tests.support.stores import talking_clip
from tests.training.numbered import checked, global_batches, write_numbered

TOOLS = Path(__file__).parents[2] / "tools"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}


def run_rank(rank, folder):
    os.environ.update(LOOPBACK)
    dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=2)
    store = ls.open(folder / "store", version=1 + rank)
    loader = ls.WindowLoader(ls.WindowDataset(store, 9), 2)
    result = {"version": loader.state_dict()["stores"][0]["version"], "batches": checked(loader, 9)}
    try:
        ls.WindowLoader(ls.WindowDataset(store, 9, seed=rank), 2)
    except ls.UsageError as error:
        result["error"] = str(error)
    (folder / f"{rank}.json").write_text(json.dumps(result))
    dist.destroy_process_group()


def test_ranks_adopt_the_first_ones_version_and_refuse_different_seeds(tmp_path):
    early = write_numbered(tmp_path / "store", [21] * 8)
    write_numbered(tmp_path / "store", [21] * 5, first=8)
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=run_rank, args=(rank, tmp_path), daemon=True) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(120)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first["version"] == second["version"] == 1
    joined = [list(map(tuple, a + b)) for a, b in zip(first["batches"], second["batches"], strict=True)]
    assert joined == global_batches(ls.WindowDataset(early, 9), 4, 1)
    assert "same seed" in first["error"]
    assert first["error"] == second["error"]


def launch(script, *arguments):
    """On two ranks."""
    address = ["--master-addr", "127.0.0.1", "--local-addr", "127.0.0.1", "--master-port", str(free_port())]
    launcher = ["-m", "torch.distributed.run", "--rdzv-backend", "static", "--nproc-per-node", "2", *address]
    environment = os.environ | LOOPBACK | {"ACCELERATE_USE_CPU": "true", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(
        [sys.executable, *launcher, TOOLS / script, *map(str, arguments)], env=environment, check=True, timeout=300
    )


def run_here(script, *arguments):
    """On one rank."""
    with mock.patch.object(sys, "argv", [script, *map(str, arguments)]), torch.random.fork_rng():
        runpy.run_path(str(TOOLS / script), run_name="__main__")


def log_of(run):
    return [json.loads(line) for line in (run / "log.jsonl").read_text().splitlines()]


def assert_same_run(resumed, whole):
    assert [(step["step"], step["windows"]) for step in resumed] == [(step["step"], step["windows"]) for step in whole]
    losses = [step["loss"] for step in whole]
    assert [step["loss"] for step in resumed] == pytest.approx(losses, rel=1e-3)
    assert np.mean(losses[-5:]) < np.mean(losses[:5])


def test_the_example_stopped_on_two_ranks_and_resumed_on_one_trains_on_the_same_windows(tmp_path):
    with ls.Writer(store := tmp_path / "store") as writer:
        for number in range(4):
            writer.add(f"clip-{number}", talking_clip(number, frames=33), fps=25)
    launch("train_example.py", store, tmp_path / "stopped", "--steps", 3)
    for run in ("stopped", "whole"):
        run_here("train_example.py", store, tmp_path / run, "--steps", 30)
    assert_same_run(log_of(tmp_path / "stopped"), log_of(tmp_path / "whole"))


def test_wans_transformer_trains_on_stills_and_two_lengths_under_accelerate_and_resumes(tmp_path):
    """The VAE and the text encoder are diffusers' and transformers' own classes, small and with random weights."""
    wan, store, rng, rows = str(save_wan(tmp_path / "wan")), tmp_path / "store", np.random.default_rng(0), []
    for number, count in enumerate([1] * 4 + [6] * 4 + [13] * 2):
        frames = rng.integers(0, 256, (count, 16, 32, 3), np.uint8)
        path = tmp_path / f"{number}.{'png' if count == 1 else 'mp4'}"
        Image.fromarray(frames[0]).save(path) if count == 1 else write_video(path, frames)
        rows.append({"video": path, "caption": f"clip {number}"})
    keys = {f"streams.{name}.model": wan for name in ("latents", "condition", "text_emb", "empty_text_emb")}
    keys |= {f"streams.{name}.max_tokens": 8 for name in ("text_emb", "empty_text_emb")}
    keys |= {"size": [16, 32], "fps": 25, "streams.condition.length": 9, "streams.image_emb": None}
    assert ls.ingest(rows, store, "wan21-i2v", set=keys, workers=0, progress=False).stored == 10

    batches = ["--batch", "1=4", "5=2", "9=2"]
    for steps in (6, 20):  # An epoch has four.
        launch("train_wan_i2v.py", store, tmp_path / "stopped", *batches, "--steps", steps)
    run_here("train_wan_i2v.py", store, tmp_path / "whole", *batches, "--steps", 20)
    resumed = log_of(tmp_path / "stopped")
    assert_same_run(resumed, log_of(tmp_path / "whole"))
    assert {(step["latent_frames"], len(step["windows"])) for step in resumed} == {(1, 4), (2, 2), (3, 2)}
    assert (tmp_path / "stopped" / "20" / "random_states_1.pkl").exists()
