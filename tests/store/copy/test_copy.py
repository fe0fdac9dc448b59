"""What a copy holds, what it refuses, and what a second run does."""

import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import zarr

import latentstore as ls
from latentstore.format import shards
from latentstore.storage.local import LocalBackend
from latentstore.storage.location import Location
from latentstore.store.copy import objects
from latentstore.store.upkeep.pack import pack
from latentstore.store.upkeep.repair import repair
from tests.store.test_published import served
from tests.store.upkeep.scenes import ROWS, contents, encoded, files, head, values, write_every_kind
from tests.support.cli import run, s3_flags
from tests.support.clips import write_video
from tests.support.ingesting import counts, ingest
from tests.support.proxy import Proxy
from tests.support.stores import flip_byte, same_bits, shard_file, write_rows

PROMPT = np.ones((2, 2), np.float32)


@pytest.fixture(scope="module")
def every(tmp_path_factory):
    folder = tmp_path_factory.mktemp("every")
    with mock.patch.object(shards, "SHARD_BYTES", 100):
        write_every_kind(folder, "abc")
    return folder


@pytest.fixture
def a(tmp_path):
    with ls.Writer(tmp_path / "a") as writer:
        for n in (1, 2):
            writer.add(f"a{n}", {"x": ROWS + n, "y": ROWS, "p": ls.Stream(PROMPT, ls.Static())}, fps=25, meta={"n": n})
    return tmp_path / "a"


@pytest.fixture
def dest(tmp_path):
    return tmp_path / "dest"


def update(url, clip_id, streams=None, **meta):
    with ls.Writer(url) as writer:
        writer.add(clip_id, streams or {}, meta=meta, mode="update")


def tally(done):
    return done.copied, done.skipped, list(done.refused)


def format_of(folder):
    return json.loads((folder / "zarr.json").read_text())["attributes"]["latentstore"]["format_version"]


@pytest.mark.parametrize("whole_bytes", [64, objects.WHOLE_BYTES])
def test_a_copy_is_the_same_to_a_reader_and_stands_alone(every, dest, whole_bytes):
    seen = []
    with mock.patch.object(objects, "WHOLE_BYTES", whole_bytes), mock.patch.object(shards, "_MEMORY_BYTES", 64):
        done = ls.copy(every, dest, progress=lambda *counts: seen.append(counts))
    source, copied = ls.open(every), ls.open(dest)
    assert (tally(done), seen, done.version) == ((3, 0, []), [(1, 3), (2, 3), (3, 3)], copied.version)
    assert "3 copied" in repr(done)
    assert (contents(dest), copied.streams, format_of(dest)) == (contents(every), source.streams, 1)
    pd.testing.assert_frame_equal(copied.table(), source.table())
    pd.testing.assert_frame_equal(copied.stats("wide"), source.stats("wide"))
    assert copied["b"].starts(5, "latents") == [0, 4]
    assert same_bits(copied["b"].read(4, 5, "latents")["latents"], source["b"].read(4, 5, "latents")["latents"])
    assert shard_file(copied["b"], "frames").read_bytes() == shard_file(source["b"], "frames").read_bytes()
    group = zarr.open_group(Path(copied["b"].url("wide")).parent, mode="r", use_consolidated=True)
    assert same_bits(group["wide"][:], source["b"].read(streams="wide")["wide"])
    assert len(list(dest.glob("shared/*/*/text"))) == 1
    assert ls.verify(dest, deep=True).damage == ()

    shutil.rmtree(dest / "catalog")
    repair(Location(dest))
    before = files(dest)
    assert (contents(dest), tally(ls.copy(every, dest)), files(dest)) == (contents(every), (0, 3, []), before)


def test_a_subset_of_an_older_version(a, dest):
    old = ls.open(a)
    update(a, "a2", {"x": ROWS + 9})
    write_rows(a, ["bare"])
    assert tally(ls.copy(old, dest, where="n > 1", streams="x")) == (1, 0, [])
    assert (values(dest), list(ls.open(dest).streams)) == ({"a2": 2}, ["x"])
    done = ls.copy(a, dest, streams=["y"])
    assert "1 clip(s)" in done.notes[0]
    assert (values(dest), values(dest, "y")) == ({"a2": 9}, {"a1": 0, "a2": 0})


def test_nothing_to_copy_gives_an_empty_store(a, tmp_path, dest):
    ls.Writer(tmp_path / "empty").close()
    assert tally(ls.copy(tmp_path / "empty", dest)) == tally(ls.copy(a, dest, where="n > 5")) == (0, 0, [])
    assert ls.open(dest).ids == []
    assert ls.copy([tmp_path / "empty", a], dest).copied == 2
    assert tally(ls.copy([tmp_path / "empty", a], dest, where="false")) == (0, 0, [])


def test_an_older_version_restores_a_removed_clip(a):
    before, old = contents(a), ls.open(a)
    ls.remove(a, "a1")
    assert (ls.copy(old, a, where="id = 'a1'").copied, contents(a)) == (1, before)


def test_the_copy_has_the_lowest_format_that_its_streams_allow(tmp_path, dest):
    with ls.Writer(tmp_path / "a") as writer:
        writer.add("a", {"x": ROWS, "frames": ls.Stream(np.zeros((4, 16, 16, 3), np.uint8), codec="mpeg2")}, fps=25)
    ls.copy(tmp_path / "a", dest, streams="x")
    assert format_of(dest) == 1
    ls.copy(tmp_path / "a", dest)
    assert (format_of(dest), contents(dest)) == (2, contents(tmp_path / "a"))


def test_a_merge_stores_a_shared_stream_once_and_keeps_column_types(a, tmp_path, dest):
    with ls.Writer(tmp_path / "b") as writer:
        for clip_id, label in (("b2", "text"), ("b1", 7)):
            streams = {"x": ROWS + 5, "p": ls.Stream(PROMPT, ls.Static(), chunk_rows=1)}
            writer.add(clip_id, streams, fps=25, meta={"label": label, "n": 0.5})
    ls.copy([a, tmp_path / "b"], dest)
    assert contents(dest) == contents(a) | contents(tmp_path / "b")
    assert head(dest).schema.columns == {"n": "float", "label": "text"}
    assert len(list(dest.glob("shared/*/*/p"))) == 1


@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize(
    ("clip_id", "stream", "n", "message"),
    [
        ("a2", ROWS, 1, "the clip 'a2'"),
        ("b", encoded(0, "large"), 1, r"stream 'x'.*model: None -> 'large'"),
        ("b", ROWS, "many", "metadata 'n' holds numbers in .* and text in"),
    ],
)
def test_a_clash_is_refused_by_name_before_anything_is_written(a, tmp_path, dest, merged, clip_id, stream, n, message):
    with ls.Writer(tmp_path / "b") as writer:
        writer.add(clip_id, {"x": stream}, fps=25, meta={"n": n})
        writer.add("other", {"z": ROWS}, fps=25)
    if not merged:
        ls.copy(a, dest)
    sources, before = [a, tmp_path / "b"][not merged :], files(dest)
    with pytest.raises(ls.ConflictError, match=message):
        ls.copy(sources, dest)
    assert files(dest) == before
    assert ls.copy(sources, dest, where="id = 'other'").copied == 1


def test_a_second_run_moves_only_what_has_changed(a, dest):
    ls.copy(a, dest)
    kept = ls.open(dest)["a1"].url("y")
    update(a, "a1", {"x": ROWS + 7})
    update(a, "a2", n=5)
    write_rows(a, ["new"])
    repair(Location(a), force=True)
    done = ls.copy(a, dest)
    assert (tally(done), contents(dest), ls.open(dest)["a1"].url("y")) == ((3, 0, []), contents(a), kept)
    assert done.nbytes == sum(ls.open(a)[clip_id].streams["x"].nbytes for clip_id in ("a1", "new"))

    shard_file(ls.open(dest)["a1"], "y").unlink()
    ls.verify(dest, drop=True)
    ls.remove(dest, "a2")
    assert (tally(ls.copy(a, dest)), contents(dest)) == ((2, 1, []), contents(a))


def test_changes_in_the_destination_are_never_undone(a, dest):
    ls.copy(a, dest)
    update(dest, "a1", {"z": ROWS})
    update(dest, "a2", n=9)
    own = contents(dest)
    assert tally(ls.copy(a, dest)) == (0, 2, [])
    update(a, "a1", {"x": ROWS + 7})
    result = run("copy", a, dest, status=1)
    assert "clip 'a1': it has been changed in the destination" in result.err and contents(dest) == own
    write_rows(dest, ["a2"], mode="replace")
    with pytest.raises(ls.ConflictError, match="already has the clip 'a2'"):
        ls.copy(a, dest)


def test_each_side_keeps_its_own_packs(a, dest):
    def packs(url):
        return [len(stream.packs) for stream in ls.open(url)._catalog.record("a1").streams if stream.name in "xy"]

    pack(a, ["x", "y"])
    assert "packs of x, y" in ls.copy(a, dest).notes[0]
    assert (packs(a), packs(dest)) == ([1, 1], [0, 0])
    pack(dest, ["x", "y"])
    pack(a, drop=True)
    assert tally(ls.copy(a, dest)) == (0, 2, [])
    update(a, "a1", n=5)
    assert (ls.copy(a, dest).copied, packs(dest)) == (1, [1, 1])
    update(a, "a1", {"x": ROWS + 7})
    assert (ls.copy(a, dest).copied, packs(dest)) == (1, [0, 0])
    assert (contents(dest), ls.verify(dest, deep=True).damage) == (contents(a), ())


def test_a_replacement_never_mixes_into_a_copy(a, dest):
    def replace(clip_id):
        with ls.Writer(a, replace="x") as writer:
            writer.add(clip_id, {"x": encoded(7, "new")}, mode="update")

    replace("a1")
    assert "is replacing x" in ls.copy(a, dest).notes[0]
    replace("a2")
    with pytest.raises(ls.ConflictError, match="stream 'x'"):
        ls.copy(a, dest)
    assert tally(ls.copy(a, dest, streams="y")) == (0, 0, ["a1", "a2"])
    assert (values(dest), head(dest).schema.incoming) == ({"a1": 1, "a2": 2}, {})


@pytest.mark.parametrize("harm", ["chunk", "index", "short", "missing", "zarr.json", "moments"])
def test_damage_in_the_source_is_named_and_not_copied(every, tmp_path, dest, harm):
    source = shutil.copytree(every, tmp_path / "source")
    clip = ls.open(source)["b"]
    shard = shard_file(clip, "wide")
    if harm in ("chunk", "index"):
        flip_byte(shard, 20 if harm == "chunk" else -6)
    elif harm in ("short", "missing"):
        shard.write_bytes(shard.read_bytes()[:-1]) if harm == "short" else shard.unlink()
    else:
        flip_byte(Path(clip.url("wide"), harm), 0)
    done = ls.copy(source, dest, streams="wide")
    assert (tally(done), ls.open(dest).ids) == ((2, 0, ["b"]), ["a", "c"])
    assert "stream 'wide'" in done.refused["b"] and clip.url("wide") in done.refused["b"]


def test_the_same_ingest_encodes_nothing_in_a_copy(tmp_path, dest):
    clips, store = tmp_path / "clips", tmp_path / "store"
    for name in "ab":
        write_video(clips / f"{name}.mp4", 4, size=(16, 16), audio=[1])
    ingest(clips, store, "--recipe", "raw")
    ls.copy(store, dest)
    assert counts(ingest(clips, dest)) == {"skipped": 2}

    ls.copy(store, tmp_path / "part", streams="frames")
    assert ingest(clips, tmp_path / "part").json["streams"] == {"audio": 2}
    assert tally(ls.copy(store, tmp_path / "part", streams="frames")) == (0, 2, [])

    write_video(tmp_path / "more" / "c.mp4", 4, size=(16, 16), audio=[1])
    ingest(tmp_path / "more", tmp_path / "other", "--recipe", "raw", "--set", "streams.audio.rate=8000")
    assert "different recipes" in ls.copy([store, tmp_path / "other"], tmp_path / "both", streams="frames").notes[0]
    assert "keeps its own" in ls.copy(tmp_path / "other", dest, streams="frames").notes[0]
    assert (head(tmp_path / "both").recipe, head(dest).recipe) == (None, head(store).recipe)


def test_bytes_in_flight_are_bounded(every, dest):
    put, held, peaks = LocalBackend.put, [], []

    def slow(backend, key, data, exclusive):
        size = len(data) * ("/c/" in key)
        held.append(size)
        peaks.append(sum(held))
        made = put(backend, key, data, exclusive)
        held.remove(size)
        return made

    largest = max(path.stat().st_size for path in every.glob("**/c/**/0") if path.is_file())
    with mock.patch.object(objects, "MEMORY_BYTES", largest), mock.patch.object(LocalBackend, "put", slow):
        ls.copy(every, dest)
    assert max(peaks) == largest


def test_from_the_web_to_one_server_and_on_to_another(every, s3, dest):
    with served(every.parent, 403) as site:
        assert run("copy", f"{site}/{every.name}", f"{s3.url}/a", *s3_flags(s3), "--json").json["copied"] == 3
    with Proxy(s3) as proxy:
        proxy.delay = 0.01
        own = [flag.replace("--storage", "--source") for flag in s3_flags(proxy)]
        own += ["--source-option", "hedge=false"]  # A slow reply's duplicate would count as a second read.
        assert "copied 3 clips" in run("copy", f"{s3.url}/a", f"{s3.url}/b", *own, *s3_flags(s3)).out
    read = [request.path for request in proxy.requests if "/clips/" in request.path or "/shared/" in request.path]
    assert len(read) == len(set(read)) > 50 and proxy.peak_in_flight > 4
    assert {request.method for request in proxy.requests} == {"GET"}
    run("copy", f"{s3.url}/b", dest, *s3_flags(s3))
    assert contents(dest) == contents(every)


def test_wrong_arguments_write_nothing(a, tmp_path, dest):
    (link := tmp_path / "link").symlink_to(a)
    for args, message in [
        ((a, link), "both a source and the destination"),
        ((a, dest, "--streams", "xx"), "did you mean 'x'"),
        ((a, dest, "--streams", ","), "streams is empty"),
        ((a, dest, "--where", "m > 1"), f"{a}: "),
        ((tmp_path / "absent", dest), "no store at"),
        ((a, a), "both a source and the destination"),
        ((a, tmp_path), "is not a store and is not empty"),
    ]:
        assert message in run("copy", *args, status=2).err
    for sources, target in (([], dest), (None, dest), (a, ls.open(a)), (a, None)):
        with pytest.raises(ls.UsageError):
            ls.copy(sources, target)
    assert not dest.exists()
