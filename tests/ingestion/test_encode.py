"""`ls.encode`, compared with what ingest stores."""

import gc
import pickle
import shutil
import tempfile
import weakref
from fractions import Fraction

import numpy as np
import pytest
import torch

import latentstore as ls
from latentstore.ingestion.encode import encode
from tests.support.clips import frame_numbers, numbered_frames, read_clip, write_audio, write_lossless, write_video
from tests.support.ingesting import kind
from tests.support.kinds import calls
from tests.support.models import save_wav2vec

STREAMS = {
    "frames": {"kind": "frames"},
    "masks": {"kind": "masks"},
    "audio": {"kind": "waveform"},
    "z": {"kind": "vae", "model": "dct", "mask": "masks"},
}
RECIPE = {"fps": 25, "size": [32, 32], "streams": STREAMS}
EXACT = {"streams": {"frames": {"kind": "frames", "codec": "lossless"}}}
RNG = np.random.default_rng(0)
WAVE = RNG.uniform(-0.5, 0.5, (2, 22_050)).astype(np.float32)
MASKS = RNG.integers(0, 2, (11, 48, 64), np.uint8)
FRAMES = numbered_frames(5, (16, 16))


@pytest.fixture
def sample(tmp_path):
    return {
        "video": write_video(tmp_path / "a.mp4", RNG.integers(0, 256, (11, 48, 64, 3), np.uint8), 30),
        "audio": write_audio(tmp_path / "a.wav", WAVE, 22_050, "pcm_f32le"),
        "mask": write_lossless(tmp_path / "a.mkv", MASKS * 255, 30),
        "caption": "hello",
    }


def stored(sample, url, recipe, **options):
    assert ls.ingest([sample | {"id": "a"}], url, recipe, workers=0, progress=False, device="cpu", **options).stored
    return ls.open(url)["a"]


def bits(clip):
    arrays = {name: (array.dtype, array.shape, array.tobytes()) for name, array in clip.read().items()}
    return clip.fps, clip.num_frames, clip.valid_frames, arrays


def test_files_and_arrays_give_what_ingest_stores(tmp_path, sample):
    speech = {"kind": "wav2vec", "model": str(save_wav2vec(tmp_path / "model"))}
    expected = stored(sample, url := tmp_path / "store", RECIPE | {"streams": STREAMS | {"speech": speech}})
    frames = read_clip(sample["video"])[0]
    arrays = {"video": frames, "fps": 30, "audio": WAVE.T, "sample_rate": 22_050, "mask": MASKS}
    tensors = {
        "video": (torch.from_numpy(frames).permute(0, 3, 1, 2), Fraction(30)),
        "audio": (torch.from_numpy(WAVE), 22_050),
        "mask": torch.from_numpy(MASKS).bool()[:, None],
    }
    for given, recipe in ((sample, url), (arrays, ls.open(url)), (tensors, str(url))):
        assert bits(encode(given, recipe, device="cpu")) == bits(expected)
    clip = pickle.loads(pickle.dumps(encode(sample, url, device="cpu")))
    assert clip.streams == expected.streams and clip.meta == {"caption": "hello"}
    assert np.array_equal(clip.read(4, 5)["z"], expected.read(4, 5)["z"]) and "frames" in repr(clip)


def test_a_store_refuses_other_weights_and_settings_by_name(tmp_path, sample):
    model, url = save_wav2vec(tmp_path / "model"), tmp_path / "store"
    stored(sample, url, RECIPE | {"streams": STREAMS | {"speech": {"kind": "wav2vec", "model": str(model)}}})
    moved = shutil.move(model, tmp_path / "moved")
    assert list(encode(sample, url, streams="z").streams) == ["z"]
    assert "speech" in encode(sample, url, set={"streams.speech.model": moved}, device="cpu").streams
    save_wav2vec(model, seed=1)
    with pytest.raises(ls.ModelError, match=r"'speech'.*model.weights"):
        encode(sample, url)
    with pytest.raises(ls.ModelError, match=r"'z'.*clip.size"):
        encode(sample, url, streams=["z"], set={"size": [16, 16]})


def test_the_video_is_padded_to_the_sound_with_a_stores_recipe(tmp_path, sample):
    stored(sample, tmp_path / "store", RECIPE)
    expected = stored(sample, tmp_path / "padded", RECIPE, set={"pad_to_audio": True, "pad": "pingpong"})
    clip = encode(sample, tmp_path / "store", pad_to_audio=True, set={"pad": "pingpong"})
    assert (clip.valid_frames, clip.num_frames) == (9, 25) and bits(clip) == bits(expected)
    still = encode({"video": FRAMES[3], "audio": (WAVE, 22_050)}, EXACT, pad_to_audio=True)
    assert frame_numbers(still.read()["frames"]) == [3] * 25


@pytest.mark.parametrize("fps", [25, 29.97, "30000/1001", 12.5, 7])
@pytest.mark.parametrize("count", [2, 5])
def test_frames_keep_their_rate_and_pixels(fps, count):
    frames = RNG.integers(0, 256, (count, 7, 9, 3), np.uint8)
    clip = encode({"video": list(frames), "fps": fps}, EXACT)
    assert np.array_equal(clip.read()["frames"], frames) and float(clip.fps) == pytest.approx(
        float(Fraction(fps)), 1e-5
    )


def test_models_stay_and_nothing_else_does(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(scratch := tmp_path / "scratch"))
    scratch.mkdir()
    logs = {name: tmp_path / name for name in ("mean", "text")}
    recipe = {"streams": {"mean": kind("Brightness", logs["mean"]), "text": kind("Letters", logs["text"])}}
    for caption in "ab":
        text = encode({"caption": caption}, recipe, streams=["text"], device="cpu").read()["text"]
        assert text[:2, 0].tolist() == [ord("<"), ord(caption)]
    assert calls(logs["mean"]) == []
    clip = encode({"video": FRAMES, "fps": 25, "caption": "c"}, recipe, device="cpu")
    assert calls(logs["text"]) == ["load", "text a", "text b", "text c"] and len(clip.read()["mean"]) == 5
    memory = weakref.ref(clip._catalog.location)
    del clip
    gc.collect()
    assert memory() is None and not list(scratch.iterdir())


@pytest.mark.parametrize(
    ("given", "options", "error", "words"),
    [
        ({"video": FRAMES}, {}, ls.UsageError, "'fps'"),
        ({"video": FRAMES, "fps": 0}, {}, ls.UsageError, "rate"),
        ({"video": FRAMES / 255, "fps": 25}, {}, ls.UsageError, "float64.*uint8"),
        ({"video": FRAMES[:0], "fps": 25}, {}, ls.UsageError, "empty"),
        ({"video": b"data"}, {}, ls.UsageError, "video"),
        ({"audio": WAVE}, {}, ls.UsageError, "sample_rate"),
        ({"audio": (WAVE * 32768, 8000)}, {}, ls.UsageError, "reaches 1638.*int16"),
        ({"audio": (WAVE * np.nan, 8000)}, {}, ls.MediaError, "NaN"),
        ({"video": (FRAMES, 25), "masks": MASKS}, {}, ls.UsageError, "'masks'.*'mask'"),
        ({"video": (FRAMES, 25), "mask": MASKS}, {}, ls.MediaError, "mask array"),
        ({"video": (FRAMES, 25), "prompt": "hi"}, {}, ls.UsageError, "'prompt'"),
        ({"video": (FRAMES, 25)}, {"streams": ["z"]}, ls.UsageError, "'z'.*no mask"),
        ({"video": (FRAMES, 25)}, {"streams": ["frames", "audio"]}, ls.UsageError, "'audio'.*no audio"),
        ({"video": (FRAMES, 25)}, {"streams": ["frame"]}, ls.UsageError, "'frames'"),
        ({"video": (FRAMES, 25)}, {"pad_to_audio": "yes"}, ls.UsageError, "pad_to_audio"),
        ({"vido": "a.mp4"}, {}, ls.UsageError, "'vido'.*'video'"),
        ("missing.mp4", {}, ls.MediaError, "missing.mp4 does not exist"),
        ([1], {}, ls.UsageError, "dict"),
        ({}, {}, ls.UsageError, "no video"),
    ],
)
def test_bad_input_is_named(given, options, error, words):
    with pytest.raises(error, match=words):
        encode(given, RECIPE, **options)


def test_a_stream_that_was_derived_at_another_size_is_encoded_with_a_warning(tmp_path, sample):
    stored(sample, url := tmp_path / "store", RECIPE)
    half = {"streams": {"half": {"kind": "vae", "model": "dct", "size": [16, 16]}}}
    assert ls.ingest(url, url, half, workers=0, progress=False).stored
    with pytest.warns(ls.LatentStoreWarning, match=r"'half'.*resampled only once"):
        found = encode(sample, url, streams="half")
    assert bits(found) == bits(encode(sample, RECIPE | half))
    with pytest.raises(ls.ModelError, match=r"'half'.*size"):
        encode(sample, url, streams="half", set={"streams.half.size": [32, 32]})
