"""`device="cuda"` where the streams really race. One of them is held back by a kernel that only waits."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import latentstore as ls
from latentstore.training import devices
from tests.support.ingesting import ROOT
from tests.support.s3 import free_port
from tests.support.stores import talking_clip
from tests.training.numbered import checked, write_numbered

CYCLES = 20_000_000  # about 10 ms


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """Each window is 2 MB of its clip's number."""
    url = tmp_path_factory.mktemp("numbers")
    with ls.Writer(url) as writer:
        for number in range(1, 41):
            writer.add(str(number), {"v": np.full((2, 512, 512), number, np.float32)}, fps=25)
    return ls.WindowDataset(url, 2)


def assert_each_step_saw_its_own_batch(loader, step_cycles):
    """The host never waits for the device until the end, as in a training loop that logs nothing."""
    torch.ones(1, device="cuda").aminmax()  # Loading a kernel would make it wait.
    seen, expected = [], []
    for batch in loader:
        torch.cuda._sleep(step_cycles)
        seen.append(batch["v"].aminmax())
        expected.append([int(batch["clip_id"][0])] * 2)
    assert len(seen) == 40 and [[low.item(), high.item()] for low, high in seen] == expected


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("own_stream", [False, True])
def test_a_dropped_batch_is_not_overwritten_before_the_device_has_used_it(dataset, workers, own_stream):
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        assert_each_step_saw_its_own_batch(ls.WindowLoader(dataset, device="cuda", num_workers=workers), CYCLES)


def test_a_step_waits_for_a_slow_copy_whose_source_stays_as_it_is(dataset, monkeypatch):
    move = devices.Copier._moved
    monkeypatch.setattr(devices.Copier, "_moved", lambda self, value: torch.cuda._sleep(CYCLES) or move(self, value))
    assert_each_step_saw_its_own_batch(ls.WindowLoader(dataset, device="cuda"), 1)


def test_what_a_transform_makes_on_the_device_is_ready_for_a_trainer_on_another_stream(dataset):
    def slowly(sample):
        values = sample["v"].cuda()
        torch.cuda._sleep(CYCLES)
        return sample | {"v": values + 0}

    loader = ls.WindowLoader(ls.WindowDataset(dataset.stores, 2, transform=slowly), device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_each_step_saw_its_own_batch(loader, 1)


@pytest.mark.parametrize("options", [{"device": "cuda"}, {"device": 0, "num_workers": 1}, {"pin_memory": True}])
def test_every_kind_of_stream_arrives_and_a_pass_resumes(tmp_path, options):
    dataset = ls.WindowDataset(write_numbered(tmp_path, range(21, 33)), 9)
    loader = ls.WindowLoader(dataset, 2, **options)
    first = next(iter(loader))
    assert all(value.is_cuda or value.is_pinned() for value in first.values() if isinstance(value, torch.Tensor))
    resumed = ls.WindowLoader(dataset, 2, **options)
    resumed.load_state_dict(loader.state_dict())
    assert checked([first, *resumed], 9) == checked(ls.WindowLoader(dataset, 2), 9)


def test_the_example_trains_under_nccl_and_exits_in_the_middle_of_a_pass(tmp_path):
    with ls.Writer(tmp_path / "store") as writer:
        for number in range(8):
            writer.add(str(number), talking_clip(number), fps=25)
    group = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = [sys.executable, ROOT / "tools/train_example.py", tmp_path / "store", tmp_path / "run", "--steps", "3"]
    subprocess.run(command, env=os.environ | group | {"NCCL_SOCKET_IFNAME": "lo"}, check=True, timeout=300)
    assert len((tmp_path / "run/log.jsonl").read_text().splitlines()) == 3
