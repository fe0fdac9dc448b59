"""Running again does only what has changed. The encoders log their calls."""

import json
import os
import shutil

import numpy as np
import pyarrow as pa
import pytest
import s3fs

import latentstore as ls
from tests.support.cli import run, s3_flags
from tests.support.clips import frame_numbers, numbered_frames, pulses, write_audio, write_lossless, write_video
from tests.support.ingesting import contents, counts, files_of, ingest, kind, write_recipe
from tests.support.kinds import calls
from tests.support.models import save_wav2vec
from tests.support.proxy import Proxy
from tests.support.stores import flip_byte, shard_file


class Project:
    """Clips a, b and c of 5, 6 and 7 frames, ingested once. a and b have one caption."""

    def __init__(self, folder):
        self.folder, self.source, self.url, self.log = folder, folder / "clips", folder / "store", folder / "log"
        for name, frames, caption in (("a", 5, "hello"), ("b", 6, "hello"), ("c", 7, "other")):
            write_video(self.source / f"{name}.mp4", frames, audio=[1])
            (self.source / f"{name}.txt").write_text(caption)
        self.streams = {
            "frames": {"kind": "frames"},
            "audio": {"kind": "waveform"},
            "light": kind("Brightness", self.log),
            "text": kind("Letters", self.log),
        }
        self.first = self.ingest()

    def ingest(self, *flags, status=0, **top):
        """Also sets `calls`, and `moved`: the streams that were written again."""
        before = self._urls()
        self.log.unlink(missing_ok=True)
        recipe = write_recipe(self.folder / "recipe.toml", self.streams, **top)
        result = ingest(self.source, self.url, "--recipe", recipe, *flags, status=status)
        self.calls = sorted(call for call in calls(self.log) if call != "load")
        self.moved = {key for key, url in self._urls().items() if before.get(key) != url}
        return result

    @property
    def store(self):
        return ls.open(self.url)

    def _urls(self):
        store = self.store if self.url.exists() else {}
        return {f"{i}/{name}": store[i].url(name) for i in store for name in store[i].streams}


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_each_distinct_prompt_is_encoded_and_stored_once(project):
    assert project.calls == ["frames 5", "frames 6", "frames 7", "text hello", "text other"]
    write_video(project.source / "d.mp4", 8)
    (project.source / "d.txt").write_text("other")
    project.ingest()
    assert project.calls == ["frames 8"]
    assert len(list(project.url.glob("shared/*/*/text"))) == 2
    assert project.store["d"].read()["text"][1:6, 0].tolist() == list(b"other")


def test_the_same_command_again_loads_and_writes_nothing(project):
    before = files_of(project.url)
    assert counts(project.ingest()) == {"skipped": 3}
    assert (calls(project.log), files_of(project.url)) == ([], before)


def test_a_changed_caption_redoes_only_that_clips_text(project):
    (project.source / "a.txt").write_text("new")
    assert counts(project.ingest()) == {"stored": 1, "skipped": 2}
    assert (project.calls, project.moved) == (["text new"], {"a/text"})
    assert project.store["a"].meta == {"caption": "new"}

    (project.source / "a.txt").unlink()
    project.ingest()
    assert ("text" in project.store["a"].streams, project.store["a"].meta) == (False, {})


def test_a_changed_video_redoes_only_that_clip(project):
    write_video(project.source / "b.mp4", numbered_frames(range(20, 29)))
    project.ingest()
    assert (project.calls, project.moved) == (["frames 9"], {"b/frames", "b/light"})
    window = project.store["b"].read()
    assert (frame_numbers(window["frames"]), "audio" in window) == (list(range(20, 29)), False)


def test_a_stream_added_to_the_recipe_is_the_only_one_made(project):
    project.streams["latents"] = {"kind": "vae", "model": "dct"}
    project.ingest()
    assert (project.calls, project.moved) == ([], {"a/latents", "b/latents", "c/latents"})


def test_new_metadata_encodes_nothing(project):
    (project.source / "c.json").write_text('{"sync_c": 8.5}')
    assert counts(project.ingest()) == {"updated": 1, "skipped": 2}
    assert (calls(project.log), project.moved) == ([], set())
    assert project.store.table("sync_c > 8")["id"].tolist() == ["c"]

    (project.source / "c.json").write_text('{"sync_c": "high"}')
    assert "metadata 'sync_c' is 'high'" in project.ingest(status=1).err


def test_a_cell_made_blank_clears_what_the_manifest_gave_and_nothing_else(project):
    project.source = project.source / "list.csv"
    project.source.write_text("id,video,score\na,a.mp4,8\nb,b.mp4,9\nc,c.mp4,\n")
    project.ingest()
    with ls.Writer(project.url) as writer:
        writer.add("c", {}, meta={"score": 1}, mode="update")
    project.source.write_text("id,video,score\na,a.mp4,\nb,b.mp4,9\nc,c.mp4,\n")
    assert counts(project.ingest()) == {"updated": 1, "skipped": 2}
    assert [project.store[name].meta for name in "abc"] == [{}, {"score": 9}, {"score": 1}]
    assert counts(project.ingest()) == {"skipped": 3}


def test_lost_streams_and_replaced_clips_are_announced(project):
    with ls.Writer(project.url) as writer:
        writer.add("b", {"pose": np.arange(6)}, mode="update")
    (project.source / "a.txt").unlink()
    write_video(project.source / "b.mp4", numbered_frames(range(20, 26)), audio=[1])
    command = ("ingest", project.source, project.url, "--recipe", project.folder / "recipe.toml", "--workers", 0)
    planned = run(*command, "--dry-run").out
    assert "a: remove text\n" in planned and "Would remove text from 1 clip" in planned
    result = run(*command)
    assert "Removed text from 1 clip" in result.out and "Replaced 1 clip that the store held" in result.out
    assert "it keeps pose" in result.err


def test_a_side_file_that_set_the_length_changes_it_again(tmp_path):
    source, url = tmp_path / "clips", tmp_path / "store"
    streams = {"frames": {"kind": "frames"}, "lips": {"kind": "masks", "input": "labels"}}
    recipe = write_recipe(tmp_path / "recipe.toml", streams, pad_to_audio=True)

    def length():
        ingest(source, url, "--recipe", recipe)
        assert counts(ingest(source, url, "--recipe", recipe)) == {"skipped": 1}
        return len(ls.open(url)["a"].read()["frames"])

    write_video(source / "a.mp4", 8)
    labels = np.ones((5, 64, 64), np.uint8)
    labels[:, 20:30, 28:36] = 2
    write_lossless(source / "a.labels.mkv", labels)
    assert length() == 5
    (source / "a.labels.mkv").unlink()
    assert length() == 8
    for frames in (12, 15):
        write_audio(source / "a.wav", pulses([], frames))
        assert length() == frames
    (source / "a.wav").unlink()
    assert length() == 8


def test_a_stream_that_was_lacking_is_made_once_the_recipe_allows_it(tmp_path):
    source, url = write_audio(tmp_path / "voice.wav", pulses([10], 25)), tmp_path / "store"
    model = str(save_wav2vec(tmp_path / "wav2vec"))
    streams = {"audio": {"kind": "waveform"}, "emb": {"kind": "wav2vec", "model": model}}
    ingest(source, url, "--recipe", write_recipe(tmp_path / "recipe.toml", streams))
    assert "emb" not in ls.open(url)["voice"].streams
    ingest(source, url, "--set", "fps=25", "--replace", "audio")
    assert len(ls.open(url)["voice"].read()["emb"]) == 25


def test_one_refusal_names_every_stream_that_needs_replace(project):
    message = project.ingest("--replace", "audio", status=2, fps=10).err
    assert "`--replace audio --replace frames --replace light`" in message


def test_moved_and_touched_sources_are_compared_not_encoded(project):
    project.source = shutil.move(project.source, project.folder / "elsewhere")
    os.utime(project.source / "a.mp4", (1, 1))
    assert counts(project.ingest()) == {"updated": 3}
    assert (calls(project.log), project.moved) == ([], set())
    assert counts(project.ingest()) == {"skipped": 3}


@pytest.mark.parametrize("how", ["row", "folder", "link"])
def test_another_file_of_the_same_name_size_and_mtime_is_not_taken_for_the_old_one(tmp_path, how):
    clips = [write_video(tmp_path / name / "clip.mp4", numbered_frames([n])) for name, n in (("a", 1), ("b", 2))]
    size = max(clip.stat().st_size for clip in clips) + 8
    for number, clip in enumerate(clips, 1):
        data = clip.read_bytes()
        clip.write_bytes((data + (size - len(data)).to_bytes(4) + b"free").ljust(size, b"\0"))
        os.utime(clip, (1, 1))
        (tmp_path / "list.csv").write_text(f"id,video\nclip,{clip.parent.name}/clip.mp4\n")
        (tmp_path / "clip.mp4").unlink(missing_ok=True)
        (tmp_path / "clip.mp4").symlink_to(clip)
        source = {"row": tmp_path / "list.csv", "folder": clip.parent, "link": tmp_path / "clip.mp4"}[how]
        ingest(source, tmp_path / "store", "--recipe", "raw")
        assert frame_numbers(ls.open(tmp_path / "store")["clip"].read()["frames"]) == [number]


def test_sources_that_move_on_s3_are_not_downloaded_again(tmp_path, s3):
    files = s3fs.S3FileSystem(**s3.options, skip_instance_cache=True)
    video = write_video(tmp_path / "a.mp4", 5).read_bytes()
    with Proxy(s3) as proxy:
        for folder, outcome in (("old", "stored"), ("new", "skipped")):
            files.pipe_file(f"{s3.url}/{folder}/a.mp4", video)
            proxy.clear()
            result = ingest(f"{s3.url}/{folder}", tmp_path / "store", "--recipe", "raw", *s3_flags(proxy))
            assert counts(result) == {outcome: 1}
        assert not [request for request in proxy.requests if request.method == "GET" and not request.is_list]


def test_a_replacement_at_another_rate_says_which_streams_readers_lack_meanwhile(project):
    flags = [part for name in ("frames", "audio", "light") for part in ("--replace", name)]
    hidden = (project.source / "c.mp4").rename(project.folder / "c.mp4")
    result = project.ingest(*flags, fps=10)
    assert result.err.count("readers get no audio, frames, light from it") == 1
    assert result.json["withheld"] == {"frames": 2, "audio": 2, "light": 2}
    assert ["frames" in project.store[name].streams for name in "abc"] == [False, False, True]
    again = run("ingest", project.source, project.url, "--recipe", project.folder / "recipe.toml", *flags)
    assert "frames: missing from 2 finished clips until" in again.out
    hidden.rename(project.source / "c.mp4")
    assert project.ingest(*flags, fps=10).json["withheld"] == {}
    assert all("frames" in project.store[name].streams for name in "abc")


def test_a_failure_stays_listed_until_its_clip_is_done(tmp_path):
    source, url, listing = tmp_path / "clips", tmp_path / "store", tmp_path / "failed.jsonl"

    def listed_after(source, *flags, status=0):
        result = ingest(source, url, "--recipe", "raw", "--failures", listing, *flags, status=status)
        return sorted(json.loads(line)["id"] for line in listing.read_text().splitlines()), result.err

    write_video(source / "good.mp4", 2)
    for name in "abc":
        (source / f"{name}.mp4").touch()
    assert listed_after(source, status=1)[0] == ["a", "b", "c"]
    assert listed_after(source / "b.mp4", status=1)[0] == ["a", "b", "c"]
    for name in "abc":
        write_video(source / f"{name}.mp4", 2)
    assert listed_after(source, "--dry-run")[0] == ["a", "b", "c"]
    ids, said = listed_after(source / "a.mp4")
    assert ids == ["b", "c"] and "keeps 2 clips that failed earlier" in said
    ingest(source / "b.mp4", url, "--failures", tmp_path / "other.jsonl")
    assert counts(ingest(listing, url)) == {"stored": 1, "skipped": 1}
    assert not list(tmp_path.glob("*.jsonl*"))


def test_a_device_is_checked_even_if_no_model_needs_it(tmp_path):
    args = write_video(tmp_path / "a.mp4", 2), tmp_path / "store", "--recipe", "raw", "--device"
    assert "device 'gpu' is unknown" in ingest(*args, "gpu", status=2).err
    assert not (tmp_path / "store").exists()
    assert "--device cuda:7 has no effect" in ingest(*args, "cuda:7").err


def test_another_encoder_needs_replace_and_shows_only_once_complete(project):
    def brightness():
        return [project.store[name].read()["light"][0, 0] for name in "abc"]

    old = brightness()
    project.streams["light"]["scale"] = 2
    assert "--replace light" in project.ingest(status=2).err
    assert project.calls == []
    assert "did you mean 'light'" in project.ingest("--replace", "lihgt", status=2).err

    hidden = (project.source / "c.mp4").rename(project.folder / "c.mp4")
    assert project.ingest("--replace", "light").json["replacing"] == {"light": 1}
    assert brightness() == old
    hidden.rename(project.source / "c.mp4")
    assert project.ingest("--replace", "light").json["replacing"] == {}
    assert (project.calls, brightness()) == (["frames 7"], [2 * value for value in old])


def test_streams_from_elsewhere_stay_until_the_clip_changes_length(project):
    with ls.Writer(project.url) as writer:
        writer.add("a", {"pose": np.arange(5)}, mode="update")
    assert counts(project.ingest()) == {"skipped": 3}
    del project.streams["light"]
    write_video(project.source / "a.mp4", 9)
    write_video(project.source / "b.mp4", 9)
    result = project.ingest(status=1)
    assert "its stream 'pose', which this run does not make" in result.err
    assert set(project.store["a"].streams) >= {"pose", "light"}
    assert set(project.store["b"].streams) == {"frames", "text"}


def test_damage_that_verify_dropped_is_all_that_is_redone(project):
    before = contents(project.url)
    flip_byte(shard_file(project.store["b"], "light"), 3)
    flip_byte(shard_file(project.store["c"], "text"), 3)
    run("verify", project.url, "--deep", "--drop", status=None)
    project.ingest()
    assert (project.calls, contents(project.url)) == (["frames 6", "text other"], before)


def test_a_dry_run_prints_the_work_and_writes_nothing(project):
    (project.source / "a.txt").write_text("new")
    write_video(project.source / "d.mp4", 250, audio=[1])
    before = files_of(project.url)
    project.log.unlink()
    printed = run("ingest", project.source, project.url, "--recipe", project.folder / "recipe.toml", "--dry-run").out
    assert printed.splitlines()[:2] == ["a: text", "d: frames, audio, light"]
    estimate = project.ingest("--dry-run").json
    assert (calls(project.log), files_of(project.url)) == ([], before)
    assert 640_000 <= estimate["bytes"] <= 2 * 640_000  # ten seconds of float32 sound, and little else
    project.ingest()
    assert 0.5 < estimate["requests"] / (len(files_of(project.url)) - len(before)) < 2

    ingest(project.source, project.folder / "new", "--recipe", "raw", "--dry-run")
    assert not (project.folder / "new").exists()


def test_a_store_remembers_its_recipe_but_never_names_code_to_run(project):
    assert "code is never imported" in ingest(project.source, project.url, status=2).err
    other = project.folder / "other"
    assert "pass --recipe" in ingest(project.source, other, status=2).err
    ingest(project.source, other, "--recipe", "raw", "--set", "size=[16, 16]")
    write_video(project.source / "d.mp4", 3)
    assert counts(ingest(project.source, other)) == {"stored": 1, "skipped": 3}
    assert ls.open(other)["d"].streams["frames"].shape == (3, 16, 16, 3)


def test_shards_share_the_work_counted_from_zero_or_one(project):
    for number in range(9):
        write_video(project.source / f"n{number}.mp4", 2)
    for first in (0, 1):
        url = project.folder / f"from{first}"
        done = [ingest(project.source, url, "--recipe", "raw", "--shard", f"{k + first}/3").json for k in range(3)]
        assert sum(part["stored"] for part in done) == sum(part["total"] for part in done) == len(ls.open(url)) == 12
        assert max(part["stored"] for part in done) < 12
    assert "is not K/N" in ingest(project.source, url, "--shard", "4/3", status=2).err


def test_sources_on_s3_are_downloaded_once(project, s3):
    s3fs.S3FileSystem(**s3.options, skip_instance_cache=True).put(
        f"{project.source}/", f"{s3.url}/clips", recursive=True
    )
    with Proxy(s3) as proxy:
        args = (f"{s3.url}/clips", f"{s3.url}/store", "--recipe", project.folder / "recipe.toml", *s3_flags(proxy))
        ingest(*args)
        assert sorted(r.path[-5:] for r in proxy.requests if r.path.endswith(".mp4")) == ["a.mp4", "b.mp4", "c.mp4"]
        proxy.clear()
        assert counts(ingest(*args)) == {"skipped": 3}
        assert not [r for r in proxy.requests if r.path.endswith(".mp4") or r.method not in ("GET", "HEAD")]
    assert contents(f"{s3.url}/store", s3.options) == contents(project.url)


def test_text_goes_with_its_caption_in_a_run_that_makes_no_text(project):
    text = project.streams.pop("text")
    (project.source / "a.txt").unlink()
    assert project.ingest().json["removed"] == {"text": 1}
    assert [clip_id for clip_id in "abc" if "text" in project.store[clip_id].streams] == ["b", "c"]

    ls.annotate(project.url, pa.table({"id": ["a"], "caption": ["noted"]}))
    project.streams["text"] = text
    project.ingest()
    del project.streams["text"]
    assert project.calls == ["text noted"] and counts(project.ingest()) == {"skipped": 3}
