import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from latentstore.encoders import AudioEncoder, FrameEncoder, TextEncoder
from latentstore.encoders.registry import make_encoder
from latentstore.errors import ModelError, UsageError
from latentstore.timeline import MAIN, PerFrame
from tests.encoders.driving import FPS, noise, run_clip


class Corner(FrameEncoder):
    version, batch, dtype, row_shape = 3, 4, "uint8", (3,)

    def __init__(self, rows=None, scale=1):
        self.rows, self.scale, self.devices = rows, scale, []

    def load(self, device):
        self.devices.append(device)

    def encode(self, frames):
        assert self.devices == ["cpu"]
        return torch.tensor(frames[: self.rows, 0, 0]).bfloat16().requires_grad_() * self.scale


class Sums(AudioEncoder):
    rate = 100

    def encode(self, wave, num_frames, fps):
        return wave.reshape(num_frames, -1).sum(axis=1)


class Codes(TextEncoder):
    max_tokens = 4

    def encode(self, prompt):
        return [[ord(letter)] for letter in prompt]


def own(name, **options):
    return make_encoder(f"{__name__}:{name}", options, "cpu")


def test_a_frame_kind_gets_one_row_per_frame_and_loads_once():
    frames, encoder = noise(10), own("Corner")
    for worker in (encoder, pickle.loads(pickle.dumps(encoder))):
        parts, timing = run_clip(worker, frames, step=3)
        np.testing.assert_array_equal(parts[MAIN], frames[:, 0, 0], strict=True)
    assert (encoder.takes, timing, encoder.estimate_bytes(10, FPS, (16, 24))) == ("frames", PerFrame(), 30)
    assert (run_clip(encoder, frames, np.zeros((16, 24), np.uint8))[0][MAIN] == 128).all()


def test_class_version_and_options_identify_the_encoder(monkeypatch):
    first = own("Corner", scale=2).provenance()
    assert (first["kind"], first["settings"], first["dtype"]) == (f"{__name__}:Corner", {"scale": 2}, "uint8")
    monkeypatch.setattr(Corner, "version", 4)
    assert own("Corner", scale=2).provenance()["model"]["weights"] != first["model"]["weights"]


def test_sound_and_text_are_padded():
    (rows,) = own("Sums").encode(np.ones(6, np.float32), 3, FPS)
    assert rows.tolist() == [4, 2, 0]
    values, tokens = own("Codes").encode("ab")
    assert (values.tolist(), tokens) == ([[97], [98], [0], [0]], 2)


def test_wrong_results_are_refused():
    with pytest.raises(ModelError, match=r"Corner.*shape \[2, 3\].*one row per frame, \[4"):
        run_clip(own("Corner", rows=2), noise(4))
    with pytest.raises(ModelError, match="do not fit dtype uint8"):
        run_clip(own("Corner", scale=2), noise(4))
    with pytest.raises(ModelError, match=r"Corner' failed: TypeError"):
        run_clip(own("Corner", rows="two"), noise(4))
    with pytest.raises(ModelError, match="max_tokens = 4"):
        own("Codes").encode("abcde")


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("absent.module:Class", {}, "cannot be imported.*PYTHONPATH"),
        (f"{__name__}:Absent", {}, "cannot be imported.*Absent"),
        (f"{__name__}:noise", {}, "must subclass FrameEncoder"),
        (f"{__name__}:Corner", {"scael": 2}, "unexpected keyword argument 'scael'"),
        ("clip", {}, "not an encoder"),
        ("vae", {"model": "dct", "phase": 2}, "phase: Extra"),
    ],
)
def test_a_wrong_kind_is_named(kind, options, message):
    with pytest.raises(UsageError, match=message):
        make_encoder(kind, options)


def test_the_manuals_example_runs(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "encoders.md").read_text()
    (tmp_path / "my_streams.py").write_text(re.search(r"```python\n(.*?)```", page, re.S)[1])
    monkeypatch.syspath_prepend(tmp_path)
    parts, _ = run_clip(make_encoder("my_streams:Histogram", {"bins": 4}), np.full((3, 8, 8, 3), 70, np.uint8))
    assert parts[MAIN].tolist() == [[0, 1, 0, 0]] * 3
