import json
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch.distributed as dist

import latentstore as ls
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


def test_the_example_stopped_on_two_ranks_and_resumed_on_one_trains_on_the_same_windows(tmp_path):
    with ls.Writer(tmp_path / "store") as writer:
        for number in range(4):
            writer.add(f"clip-{number}", talking_clip(number, frames=33), fps=25)

    def train(run, steps, *launcher):
        script = [TOOLS / "train_example.py", tmp_path / "store", tmp_path / run, "--steps", str(steps)]
        subprocess.run([sys.executable, *launcher, *script], env=os.environ | LOOPBACK, check=True, timeout=300)
        return [json.loads(line) for line in (tmp_path / run / "log.jsonl").read_text().splitlines()]

    address = ["--master-addr", "127.0.0.1", "--local-addr", "127.0.0.1", "--master-port", str(free_port())]
    train("stopped", 3, "-m", "torch.distributed.run", "--rdzv-backend", "static", "--nproc-per-node", "2", *address)
    resumed, whole = train("stopped", 30), train("whole", 30)
    assert [(step["step"], step["windows"]) for step in resumed] == [(step["step"], step["windows"]) for step in whole]
    losses = [step["loss"] for step in whole]
    assert [step["loss"] for step in resumed] == pytest.approx(losses, rel=1e-3)
    assert np.mean(losses[-5:]) < np.mean(losses[:5])
