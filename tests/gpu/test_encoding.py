"""Every model on a GPU, with small random weights: near the CPU's values, and the same bits by every route."""

import importlib.util
import json
import os

import numpy as np
import pytest
import torch

import latentstore as ls
from latentstore.encoders import FrameEncoder, offload, runtime
from latentstore.encoders.registry import make_encoder
from latentstore.layouts.turns.frontend import LogMelFrontend
from latentstore.timeline import MAIN
from tests.encoders.driving import FPS, noise, run_clip
from tests.support import models
from tests.support.cli import run
from tests.support.clips import write_video
from tests.support.ingesting import ROOT, contents, counts, ingest, start_ingest, write_recipe

# Of the norm. Convolutions run in TF32, and random weights amplify rounding.
TOLERANCE = {"float32": 5e-3, "float16": 2e-2, "bfloat16": 0.15}


def assert_near(found, expected, tolerance=TOLERANCE["float32"]):
    found, expected = (np.asarray(each, np.float64) for each in (found, expected))
    assert found.shape == expected.shape and np.linalg.norm(found - expected) < tolerance * np.linalg.norm(expected)


def on_both(kind, folder, precision=None, **settings):
    """On the GPU in `precision`, and on the CPU in float32."""
    settings |= {"model": str(folder), "dtype": "float32"}
    lowered = {"precision": precision} if precision else {}
    return make_encoder(kind, settings | lowered, "cuda"), make_encoder(kind, settings, "cpu")


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", models.VAES)
def test_a_vae_encodes_and_decodes_as_on_the_cpu(tmp_path, family, precision):
    mode = {"mode": "segments", "length": 9} if family in ("cogvideox", "hunyuan") else {}
    gpu, cpu = on_both("vae", models.save_vae(tmp_path, family), precision, mask="masks", **mode)
    frames, keep = noise(17, 32, 64), np.tri(32, 64, dtype=np.uint8)
    found, expected = (run_clip(encoder, frames, keep)[0] for encoder in (gpu, cpu))
    for part, values in expected.items():
        assert_near(found[part], values, TOLERANCE[precision])
    latents = cpu.encode_window(frames[:9])
    assert_near(gpu.decode(latents), cpu.decode(latents), TOLERANCE[precision])


@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize("convention", ["wan", "cogvideox"])
def test_a_prompt_has_the_same_bits_wherever_the_weights_wait(tmp_path, monkeypatch, precision, convention):
    gpu, cpu = on_both("text", models.save_umt5(tmp_path), precision, convention=convention)
    monkeypatch.setattr(runtime, "_models", {})
    resident = gpu.encode("A man speaks.")[0]
    assert_near(resident, cpu.encode("A man speaks.")[0], TOLERANCE[precision])
    for budget in (0, 30_000):
        runtime._models.clear()
        monkeypatch.setattr(offload, "resident_budget", lambda device, budget=budget: budget)
        np.testing.assert_array_equal(gpu.encode("A man speaks.")[0], resident)


@pytest.mark.parametrize("kind", ["wav2vec", "whisper"])
def test_sound_is_embedded_as_on_the_cpu(tmp_path, kind):
    wave = np.random.default_rng(0).normal(0, 0.1, 80_000).astype(np.float32)
    encoders = on_both(kind, getattr(models, f"save_{kind}")(tmp_path))
    assert_near(*(np.concatenate(list(encoder.encode(wave, 125, FPS))) for encoder in encoders))


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["clip", "clip_vision", "siglip"])
def test_pictures_are_embedded_as_on_the_cpu(tmp_path, family, precision):
    encoders = on_both("image", models.save_vision(tmp_path, family), precision)
    assert_near(*(run_clip(encoder, noise(3, 48, 72))[0][MAIN] for encoder in encoders), TOLERANCE[precision])


def test_the_turns_frontend_runs_where_its_batch_is():
    sound, lengths = torch.randn(2, 8000, generator=torch.Generator().manual_seed(0)), torch.tensor([8000, 3000])
    found, expected = LogMelFrontend()(sound.cuda(), lengths.cuda()), LogMelFrontend()(sound, lengths)
    torch.testing.assert_close(found, expected, check_device=False, atol=1e-4, rtol=0)


def test_a_store_has_the_same_bits_by_every_route(tmp_path):
    for number, frames in enumerate([9, 17, 21, 25, 33, 41]):
        write_video(tmp_path / "clips" / f"c{number}.mp4", frames, size=(64, 64), audio=[1])
        (tmp_path / "clips" / f"c{number}.txt").write_text(f"caption {number % 2}")
    wan, wav2vec = str(models.save_wan_i2v(tmp_path / "wan")), str(models.save_wav2vec(tmp_path / "wav2vec"))
    streams = {
        "frames": {"kind": "frames", "codec": "lossless"},
        "latents": {"kind": "vae", "model": wan, "dtype": "float32"},
        "image_emb": {"kind": "image", "model": wan},
        "audio_emb": {"kind": "wav2vec", "model": wav2vec},
        "text_emb": {"kind": "text", "model": wan},
    }
    recipe = write_recipe(tmp_path / "recipe.toml", streams)
    ingest(tmp_path / "clips", tmp_path / "alone", "--recipe", recipe, "--device", "cuda")
    expected, store = contents(tmp_path / "alone"), ls.open(tmp_path / "alone")

    assert ls.ingest(tmp_path / "clips", tmp_path / "workers", recipe, progress=False).stored == 6
    assert contents(tmp_path / "workers") == expected
    if importlib.util.find_spec("ray"):
        flags, environment = ["--recipe", recipe, "--ray", "local"], os.environ | {"PYTHONPATH": str(ROOT)}
        process = start_ingest(tmp_path / "clips", tmp_path / "ray", *flags, env=environment)
        errors = process.communicate(timeout=300)[1]
        assert process.returncode == 0 and contents(tmp_path / "ray") == expected, errors
    sample = ls.encode({"video": tmp_path / "clips/c3.mp4", "caption": "caption 1"}, store).read()
    np.testing.assert_equal(sample, store["c3"].read())
    ls.ingest(store, tmp_path / "derived", {"streams": {"again": streams["latents"]}}, workers=0, progress=False)
    np.testing.assert_equal(ls.open(tmp_path / "derived")["c3"].read()["again"], sample["latents"])

    run("drift", tmp_path / "alone", "--length", 9, "--device", "cuda")
    run("show", tmp_path / "alone", "c3", "-o", tmp_path / "c3.png", "--vae", wan, "--device", "cuda")


class Careless(FrameEncoder):
    """Indexes out of range in clips of 13 frames, which ends CUDA for the process; and asks too much in those of 17."""

    batch = 1000

    def load(self, device):
        self.table = torch.arange(4.0, device=device)

    def encode(self, frames):
        if len(frames) == 17:
            self.table.new_empty(1 << 40)
        return self.table[torch.full((len(frames), 1), 99 if len(frames) == 13 else 3, device=self.table.device)]


def test_clips_that_break_cuda_or_do_not_fit_fail_alone(tmp_path):
    for number, frames in enumerate([4, 13, 5, 17, 6, 7]):
        write_video(tmp_path / "clips" / f"c{number}.mp4", frames, size=(16, 16))
    recipe = write_recipe(tmp_path / "recipe.toml", {"x": {"kind": "tests.gpu.test_encoding:Careless"}})
    result = ingest(tmp_path / "clips", tmp_path / "store", "--recipe", recipe, "--workers", 3, status=1)
    assert (counts(result), result.json["retired"]) == ({"stored": 4, "failed": 2}, {})
    with open(result.json["failures"]) as file:
        causes = {row["id"]: row["latentstore_failure"]["cause"] for row in map(json.loads, file)}
    assert "device-side assert" in causes["c1"] and "out of memory" in causes["c3"]
    assert ls.open(tmp_path / "store")["c5"].read()["x"].tolist() == [[3]] * 7
