"""A store as a source, compared with ingesting the files."""

import errno
import itertools
import os
import shutil
from unittest import mock

import numpy as np
import pandas as pd
import pytest

import latentstore as ls
from latentstore.ingestion.deriving.converter import StoredClipConverter
from latentstore.storage.local import LocalBackend
from latentstore.store.reader import Reader
from tests.support.cli import run
from tests.support.clips import frame_numbers, numbered_frames, write_audio, write_lossless, write_video
from tests.support.ingesting import contents, files_of, kind
from tests.support.models import save_umt5, save_vision, save_wav2vec

EXACT = {"frames": {"kind": "frames", "codec": "lossless"}, "masks": {"kind": "masks"}, "audio": {"kind": "waveform"}}
LOSSY = EXACT | {"frames": {"kind": "frames"}}
VAE = {"kind": "vae", "model": "dct"}
TOP = {"fps": 25, "size": [32, 32]}
FRAMES = numbered_frames(9, (32, 32))


def ingest(source, store, streams=None, top=None, **options):
    recipe = streams and {**(top or {}), "streams": streams}
    return ls.ingest(source, store, recipe, **{"workers": 0, "progress": False, "device": "cpu"} | options)


def film(folder, name, frames, seed=0):
    rng = np.random.default_rng(seed)
    write_video(folder / f"{name}.mp4", rng.integers(0, 256, (frames, 48, 48, 3), np.uint8))
    write_audio(folder / f"{name}.wav", rng.uniform(-0.5, 0.5, frames * 500).astype(np.float32))  # It ends early.
    write_lossless(folder / f"{name}.mkv", rng.integers(0, 2, (frames, 48, 48), np.uint8) * 255)
    files = {role: folder / f"{name}.{end}" for role, end in {"video": "mp4", "audio": "wav", "mask": "mkv"}.items()}
    return {"id": name, **files, "caption": f"about {name}", "score": frames}


@pytest.fixture
def rows(tmp_path):
    return [film(tmp_path, "a", 5), film(tmp_path, "b", 13, seed=1)]


@pytest.fixture
def url(tmp_path, rows):
    assert ingest(rows, tmp_path / "store", LOSSY | {"old": VAE}, TOP).stored == 2
    return tmp_path / "store"


def values(url):
    return {clip_id: found[:4] for clip_id, found in contents(url).items()}


def places(url, *names):
    store = ls.open(url)
    return [store[clip_id].url(name) for clip_id in store for name in names]


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("padding", [{}, {"min_frames": 9, "pad": "pingpong"}])
def test_from_lossless_frames_every_stream_has_the_bits_that_the_files_give(tmp_path, rows, in_place, padding):
    new = {
        "z": VAE,
        "masked": VAE | {"mask": "masks"},
        "speech": {"kind": "wav2vec", "model": str(save_wav2vec(tmp_path / "model"))},
        "text": kind("Letters", tmp_path / "log"),
        "mirrored": VAE | {"mask": "masks", "flip": True},
        "mel": {"kind": "mel"},
    }
    held = EXACT | {"masks": {"kind": "masks", "ones": "hide"}}
    ingest(rows, tmp_path / "direct", held | new, TOP | padding)
    ingest(rows, source := tmp_path / "source", held, TOP | padding)
    dest = source if in_place else tmp_path / "dest"
    summary = ingest(source, dest, new if in_place else held | new)
    assert (summary.stored, summary.failures) == (2, {})
    assert values(dest) == values(tmp_path / "direct")
    assert ls.open(dest).streams == ls.open(tmp_path / "direct").streams
    facts = ["id", "valid_frames", "height", "width", "loudness_db"]
    assert ls.open(dest).table(columns=facts).equals(ls.open(tmp_path / "direct").table(columns=facts))
    before = files_of(dest)
    assert ingest(source, dest, held | new).skipped == ingest(rows, dest, held | new, TOP | padding).skipped == 2
    assert {path for path in files_of(dest).keys() - before.keys() if "clips" in path.parts} == set()


def test_a_mean_leaves_stored_padding_out_and_text_follows_its_column(tmp_path, rows):
    new = {
        "look": {"kind": "image", "model": str(save_vision(tmp_path / "vision")), "pool": True},
        "short": {"kind": "text", "model": str(save_umt5(tmp_path / "t5")), "max_tokens": 16, "column": "title"},
    }
    top, url = TOP | {"min_frames": 9}, tmp_path / "store"
    ingest([rows[0] | {"title": "hello"}], tmp_path / "direct", EXACT | new, top)
    ingest([rows[0] | {"title": "a"}], url, EXACT, top)
    assert ingest(url, url, new).streams == {"look": 1, "short": 1}
    ls.annotate(url, pd.DataFrame([{"id": "a", "title": "hello"}]))
    assert ingest(url, url).streams == {"short": 1}
    assert values(url) == values(tmp_path / "direct")


def test_with_the_videos_gone_a_stream_is_added_and_the_others_are_left_alone(tmp_path, url):
    for path in tmp_path.glob("?.*"):
        path.unlink()
    before = places(url, *LOSSY, "old")
    command = ("ingest", url, url, "--set", "streams.z.kind=vae", "--set", "streams.z.model=dct", "--workers", 1)
    assert run(*command, "--dry-run", "--json").json["streams"] == {"z": 2}
    assert "lossy (h264)" in run(*command).out
    assert places(url, *LOSSY, "old") == before
    clip = ls.open(url)["b"]
    assert "lossy (h264)" in clip.streams["z"].provenance["note"]
    assert "lossy" not in clip.streams["old"].provenance.get("note", "")
    assert clip.streams["z"].attrs == {"made_from": ["frames"], "lossy_source": "h264"}
    with ls.Writer(tmp_path / "decoded") as writer:
        writer.add("b", {"frames": clip.read()["frames"]}, fps=25)
    ingest(tmp_path / "decoded", tmp_path / "decoded", {"z": VAE})
    assert np.array_equal(clip.read()["z"], ls.open(tmp_path / "decoded")["b"].read()["z"])
    files = files_of(url)
    assert run(*command, "--json").json["skipped"] == 2 and files_of(url) == files


def test_another_store_gets_copies_of_what_exists_with_metadata_and_annotations(tmp_path, url):
    ls.annotate(url, pd.DataFrame([{"id": "b", "grade": "fine"}]))
    dest = tmp_path / "dest"
    assert ingest(url, dest, set={"streams.z": VAE}, where="score > 5").stored == 1
    ours, theirs = ls.open(dest)["b"], ls.open(url)["b"]
    assert ls.open(dest).ids == ["b"] and ours.meta == theirs.meta and ours.meta["grade"] == "fine"
    assert all(np.array_equal(ours.read()[name], array) for name, array in theirs.read().items())
    assert not np.array_equal(ours.read()["z"], ours.read()["old"])
    ls.annotate(url, pd.DataFrame([{"id": "b", "grade": "poor"}]))
    again = ingest(url, dest, where="score > 5")
    assert (again.stored, again.updated, ls.open(dest)["b"].meta["grade"]) == (0, 1, "poor")
    assert ingest(dest, dest).skipped == 1
    shutil.rmtree(url)
    run("verify", dest, "--deep")


def test_what_came_from_better_frames_is_never_made_again_from_worse(tmp_path, rows, url):
    ingest(rows, exact := tmp_path / "exact", EXACT, TOP)
    ingest(exact, dest := tmp_path / "dest", LOSSY | {"z": VAE})
    assert ingest(dest, dest).skipped == 2
    ingest(rows, lossy := tmp_path / "lossy", LOSSY, TOP)
    before = places(url, "old")
    assert ingest(lossy, url, {"old": VAE}).stored == 0 and places(url, "old") == before


@pytest.mark.parametrize("named", [True, False], ids=["first recipe", "remembered recipe"])
def test_ingesting_the_files_again_keeps_derived_streams_until_their_inputs_change(tmp_path, rows, url, named):
    ingest(url, url, {"z": VAE, "masked": VAE | {"mask": "masks"}})
    before, recipe = places(url, "z", "masked"), (LOSSY | {"old": VAE}, TOP) if named else ()
    os.utime(rows[0]["video"])
    assert ingest(rows, url, *recipe).stored == 0 and places(url, "z", "masked") == before

    write_video(rows[0]["video"], 5, size=(48, 48))
    write_lossless(rows[1]["mask"], numbered_frames(13, (48, 48))[..., 0] // 128 * 255)
    summary = ingest(rows, url, *recipe)
    assert ls.open(url)["b"].url("z") == before[2]
    if named:
        assert summary.removed == {"z": 1, "masked": 2}
        summary = ingest(url, url, {"z": VAE, "masked": VAE | {"mask": "masks"}})
    assert (summary.streams["z"], summary.streams["masked"]) == (1, 2)
    dataset = ls.WindowDataset(ls.open(url), 5, ["z", "masked"])
    assert [dataset[at]["z"].shape for at in range(2)] == [dataset[0]["masked"].shape] * 2


def test_a_clip_that_lacked_a_stream_says_that_it_got_it_from_lossy_frames(rows, url):
    ingest(rows[:1], url, {"z": VAE}, TOP)
    assert ingest(url, url).stored == 1
    notes = [ls.open(url)[name].streams["z"].provenance.get("note", "") for name in "ab"]
    assert ["lossy (h264)" in note for note in notes] == [False, True]


def test_replaced_frames_and_changed_captions_are_redone(tmp_path):
    url, dest, log = tmp_path / "store", tmp_path / "dest", tmp_path / "log"
    streams = {"mean": kind("Brightness", log), "text": kind("Letters", log)}
    with ls.Writer(url) as writer:
        for name in "ab":
            writer.add(name, {"video": ls.Stream(FRAMES, compress=False)}, fps=25, meta={"caption": "x"})
    assert ingest(url, dest, streams).stored == ingest(url, url, streams).stored == 2
    with ls.Writer(url) as writer:
        writer.add("a", {"video": ls.Stream(FRAMES[::-1], compress=False)}, mode="update")
        with pytest.warns(ls.LatentStoreWarning, match="drops text"):
            writer.add("b", {}, meta={"caption": "yz"}, mode="update")
    for store in (dest, url):
        assert ingest(url, store, streams).streams == {"mean": 1, "text": 1}
        assert np.allclose(ls.open(store)["a"].read()["mean"], FRAMES[::-1].mean(axis=(1, 2)))
        assert ls.open(store)["b"].read()["text"][:3, 0].tolist() == list(map(ord, "<yz"))


def test_an_open_store_gives_the_clips_of_its_version(tmp_path, rows, url):
    opened = ls.open(url)
    old = opened["a"].read()["frames"]
    ingest([film(tmp_path, "a", 9, seed=2), film(tmp_path, "c", 5)], url)
    ingest(opened, tmp_path / "dest", {"frames": EXACT["frames"]})
    assert ls.open(tmp_path / "dest").ids == ["a", "b"]
    assert np.array_equal(ls.open(tmp_path / "dest")["a"].read()["frames"], old)
    ls.remove(url, ["b"])
    summary = ingest(opened, opened, {"z": VAE})
    assert summary.stored == 1 and "removed" in summary.failures["b"]
    assert ls.open(url).ids == ["a", "c"] and len(ls.open(url)["a"].read()["z"]) == 3
    ingest(url, tmp_path / "dest", {"frames": EXACT["frames"]})
    assert ls.open(tmp_path / "dest")["a"].num_frames == 9


def test_another_size_or_rate_is_resampled_as_the_files_would_be(tmp_path):
    row = {"id": "a", "video": write_video(tmp_path / "a.mp4", 31, 30, (48, 64), audio=[3], audio_rate=48_000)}
    raw = {"frames": EXACT["frames"], "audio": {"kind": "waveform", "rate": "source"}}
    streams, top = (
        {"frames": raw["frames"], "z": VAE, "wide": VAE | {"size": [16, 32]}, "audio": EXACT["audio"]},
        TOP | {"min_frames": 29},
    )
    ingest([row], tmp_path / "raw", raw)
    ingest([row], tmp_path / "direct", streams, top)
    assert ingest(tmp_path / "raw", tmp_path / "dest", streams, top).stored == 1
    ours, theirs = ls.open(tmp_path / "dest")["a"], ls.open(tmp_path / "direct")["a"]
    assert (ours.fps, ours.valid_frames, ours.num_frames) == (25, theirs.valid_frames, 29)
    assert all(np.array_equal(ours.read()[name], theirs.read()[name]) for name in ("frames", "z", "wide"))
    assert np.allclose(ours.read()["audio"], theirs.read()["audio"], atol=1e-3)
    assert "fps = 25" in ingest(tmp_path / "raw", tmp_path / "raw", {"z": VAE}, TOP).failures["a"]


def test_resampling_twice_makes_another_encoder_and_in_place_the_rate_is_fixed(rows, url):
    assert ingest(url, url, {"small": VAE}, {"size": [16, 16]}).stored == 2
    store = ls.open(url)
    assert store["a"].streams["small"].shape[2:] == (2, 2) and store.table()["height"].tolist() == [32, 32]
    assert store.streams["small"]["resampled_from"]["size"] == [[32, 32]]
    assert ingest(rows, url).skipped == 2
    with pytest.raises(ls.UsageError, match=r"fps = 10, and .* has 25"):
        ingest(url, url, {"z": VAE}, {"fps": 10})
    with pytest.raises(ls.ConflictError, match="'frames' was made by another encoder"):
        ingest(url, url, set={"size": [16, 16]})
    with pytest.raises(ls.UsageError, match="mask is a file"):
        ingest(url, url, set={"mask": "mouth.png"})
    with pytest.raises(ls.UsageError, match="face_scale = 2"):
        ingest(url, url, {"z": VAE}, {"face_scale": 2.0})
    with pytest.raises(ls.UsageError, match="--where"):
        ingest(rows, url, where="score > 1")
    with pytest.raises(ls.UsageError, match="--root"):
        ingest(url, url, root=".")


def test_mirrored_frames_are_never_taken_for_the_frames(tmp_path, rows):
    ingest(rows[:1], url := tmp_path / "store", {"a_mirror": EXACT["frames"] | {"flip": True}})
    assert ingest(url, url, {"z": VAE}).lacking == {("z", "no stored frames"): 1}


def test_a_stream_can_be_replaced_from_the_stored_frames(url):
    assert ingest(url, url, set={"streams.frames.codec": "jpeg"}, replace="frames").streams == {"frames": 2}
    assert ls.open(url)["a"].streams["frames"].codec == "jpeg"
    assert ingest(url, url).skipped == 2


def test_a_writers_store_with_clips_that_lack_frames(tmp_path):
    url, tone = tmp_path / "store", np.sin(np.arange(2880) / 8).astype(np.float32)
    mask = np.zeros((32, 32), np.uint8)
    mask[:16] = 255
    with ls.Writer(url) as writer:
        sound = ls.Stream((np.stack([tone, tone], 1) * 32767).astype(np.int16), ls.Rate(8000))
        hides = ls.Stream(mask, ls.Static(), attrs={"ones": "hide"})
        writer.add("full", {"frames": FRAMES, "pose": FRAMES[::-1], "masks": hides, "audio": sound}, fps=25)
        writer.add("pose", {"pose": FRAMES}, fps=25)
        writer.add("voice", {"audio": sound}, fps=8000)
    new = {"z": VAE | {"mask": "masks"}, "wide": {"kind": "waveform", "rate": 16_000}}
    summary = ingest(url, url, LOSSY | new)
    assert summary.streams == {"z": 1, "wide": 2} and summary.lacking["z", "no stored frames"] == 2
    store = ls.open(url)
    assert frame_numbers(store["full"].read()["frames"]) == list(range(9))
    assert np.allclose(store["voice"].read()["wide"][200:-200:2], tone[100:-100], atol=1e-2)
    latents = store["full"].read()["z"][1:]
    assert not latents[..., :2, :].any() and latents[..., 2:, :].any()
    summary = ingest(url, tmp_path / "dest", {"y": VAE})
    assert summary.stored == 1 and all("no stored frames" in summary.failures[name] for name in ("pose", "voice"))


def test_a_channel_that_the_stored_sound_lacks_is_not_taken_for_the_mean(tmp_path):
    url, sound = tmp_path / "store", np.tile(np.float32([0.25, -0.5]), (800, 1))
    with ls.Writer(url) as writer:
        writer.add("a", {"audio": ls.Stream(sound, ls.Rate(8000))}, fps=8000)
    one = {"one": {"kind": "waveform", "rate": 8000}}
    assert "has only 2" in ingest(url, tmp_path / "third", one, {"audio_channel": 2}).failures["a"]
    ingest(url, url, one, {"audio_channel": 1})
    assert np.array_equal(ls.open(url)["a"].read()["one"], sound[:, 1])


def test_frames_are_read_a_few_at_a_time_and_only_for_pictures(tmp_path):
    url, sizes, read = tmp_path / "store", [], Reader.read
    with ls.Writer(url) as writer:
        sound = ls.Stream(np.ones(600 * 640, np.float32), ls.Rate(16_000))
        writer.add("a", {"frames": np.zeros((600, 8, 8, 3), np.uint8), "audio": sound}, fps=25)

    def counting(reader, plans):
        sizes.extend(plan.shape[0] for plan in plans if plan.key == "frames")
        return read(reader, plans)

    with mock.patch.object(Reader, "read", counting):
        assert ingest(url, url, {"narrow": {"kind": "waveform", "rate": 8000}}).stored == 1 and not sizes
        assert ingest(url, url, {"mean": kind("Brightness", tmp_path / "log")}).stored == 1
    assert sum(sizes) == 600 and max(sizes) <= 256


def test_damaged_frames_fail_their_clip_alone(url):
    [shard] = (path for path in (url / ls.open(url)["a"].url("frames")).rglob("0") if path.is_file())
    shard.write_bytes(bytes(shard.stat().st_size))
    for dest in (url.parent / "dest", url):
        summary = ingest(url, dest, set={"streams.z": VAE})
        assert summary.stored == 1 and "frames" in summary.failures["a"]


@pytest.mark.parametrize("in_place", [True, False])
def test_a_full_disk_at_every_write_in_turn(tmp_path, rows, in_place):
    ingest(rows[:1], first := tmp_path / "first", {"frames": LOSSY["frames"]}, TOP)
    streams = {"frames": LOSSY["frames"], "mean": kind("Brightness", tmp_path / "log")}
    ingest(first, tmp_path / "whole", streams)
    expected, working = contents(tmp_path / "whole"), LocalBackend.put
    for room in itertools.count():
        dest, writes = tmp_path / f"dest{room}", itertools.count()
        source = shutil.copytree(first, dest) if in_place else first

        def put(*args, room=room, writes=writes):
            if next(writes) >= room:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return working(*args)

        try:
            with mock.patch.object(LocalBackend, "put", put):
                assert ingest(source, dest, streams).stored == 1
            break
        except ls.StorageError as error:
            assert "space" in str(error)
        if room:
            assert contents(dest) in (expected, contents(first) if in_place else {})
        ingest(source, dest, streams)
        assert contents(dest) == expected
    assert room > 5


def test_beside_gc_and_a_second_writer(tmp_path):
    url, make, streams = tmp_path / "store", StoredClipConverter.make, {"mean": kind("Brightness", tmp_path / "log")}
    with ls.Writer(url) as writer:
        for name in "ab":
            writer.add(name, {"frames": FRAMES}, fps=25)

    def interrupted(converter, clip):
        make(converter, clip)
        if clip.item.id == "a":
            with ls.Writer(url) as writer:
                writer.add("a", {"frames": FRAMES[::-1]}, fps=25, mode="replace")
            run("compact", url)
            run("gc", url)

    with mock.patch.object(StoredClipConverter, "make", interrupted):
        summary = ingest(url, url, streams)
    assert summary.stored == 1 and "another writer" in summary.failures["a"]
    assert list(ls.open(url)["a"].streams) == ["frames"]
    assert ingest(url, url, streams).stored == 1
    assert np.allclose(ls.open(url)["a"].read()["mean"], FRAMES[::-1].mean(axis=(1, 2)))
    run("verify", url, "--deep")


def test_between_buckets_on_workers(tmp_path, url, s3):
    assert ingest(url, s3.url, storage_options=s3.options).stored == 2
    source = ls.open(s3.url, storage_options=s3.options)
    assert ingest(source, tmp_path / "dest", {"z": VAE}, workers=1).stored == 2
    assert ingest(s3.url, s3.url, {"z": VAE}, storage_options=s3.options).stored == 2
    latest = ls.open(s3.url, storage_options=s3.options)
    assert np.array_equal(latest["b"].read()["z"], ls.open(tmp_path / "dest")["b"].read()["z"])
