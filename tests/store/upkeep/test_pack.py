"""A pack changes how many requests a window takes, and nothing else."""

import shutil
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest

import latentstore as ls
from latentstore.format import shards
from latentstore.format.plan import as_planes
from latentstore.storage import process
from latentstore.storage.location import Location
from latentstore.store.upkeep import pack as packing
from latentstore.store.upkeep.repair import repair
from latentstore.store.upkeep.verify import verify
from latentstore.store.write.commit_queue import CommitQueue
from tests.store.upkeep.scenes import collect_all, contents, every_kind, files, head, rm, write_every_kind
from tests.store.upkeep.test_crashes import check_sound, crashes
from tests.support.cli import run
from tests.support.release import release_python
from tests.support.stores import BF16, flip_byte, same_bits, shard_file

STREAMS = ["latents", "masked", "audio_emb"]
TIMED = [name for name in every_kind(0) if name != "text"]


def streams(seed, frames=21, side=4, audio_rows=2, **options):
    rng = np.random.default_rng(seed)

    def latents():
        main, heads = rng.normal(size=(2, 1 + frames // 4, 16, side, side)).astype(BF16)
        return ls.Stream(main, ls.Causal(4), heads=heads, chunk_rows=1, **options)

    audio = ls.Stream(rng.normal(size=(frames, 64)).astype(np.float32), chunk_rows=audio_rows, **options)
    return {"latents": latents(), "masked": latents(), "audio_emb": audio}


def write(url, ids="ab", seed=0, storage_options=None, **options):
    with ls.Writer(url, storage_options=storage_options) as writer:
        for at, clip_id in enumerate(ids):
            writer.add(clip_id, streams(seed + at, **options), fps=25, mode="replace")
    return url


def traffic(store, start=4, length=5, names=STREAMS, clip_id="a"):
    """The requests and bytes of one window."""
    clip = store[clip_id]
    clip.starts(length, names)
    before = process.counters()
    clip.read(start, length, names)
    after = process.counters()
    return after.requests - before.requests, after.bytes - before.bytes


def pack_files(folder):
    return sorted(folder.rglob("*.pack"))


@pytest.fixture
def plain(tmp_path):
    return write(tmp_path / "start")


@pytest.fixture
def packed(plain):
    assert ls.pack(plain, STREAMS).changed == 2
    return plain


@pytest.mark.parametrize("audio_rows", [1, 2])
def test_a_short_window_takes_one_request_and_no_more_bytes_and_a_long_one_leaves_the_heads(s3, audio_rows):
    options = s3.options | {"hedge": False}
    write(s3.url, "a", storage_options=options, frames=41, side=48, audio_rows=audio_rows)
    before = ls.open(s3.url, storage_options=options)
    ls.pack(before, STREAMS)
    after = ls.open(s3.url, storage_options=options)
    for start in range(4, 37, 4):
        requests, nbytes = traffic(before, start)
        assert (requests, traffic(after, start)) == (5, (1, nbytes))
    assert traffic(after, 0)[0] == 1
    assert traffic(after, 4, 37) == traffic(before, 4, 37)
    assert contents(s3.url, storage_options=options) == contents(s3.url, before.version, storage_options=options)


@pytest.mark.parametrize("object_bytes", [700, shards.SHARD_BYTES])
def test_every_window_of_every_timing_and_codec_is_the_same(tmp_path, monkeypatch, object_bytes):
    monkeypatch.setattr(shards, "SHARD_BYTES", object_bytes)
    write_every_kind(tmp_path, "a")
    before = ls.open(tmp_path)["a"]
    done = ls.pack(tmp_path, TIMED)
    assert done.nbytes == sum(path.stat().st_size for path in pack_files(tmp_path))
    assert (len(pack_files(tmp_path)) > 1) == (object_bytes == 700)
    repair(Location(tmp_path), force=True)
    store = ls.open(tmp_path)
    assert verify(store._catalog, deep=True).damage == ()
    for names, step in ((TIMED, 1), (["latents", "audio", "boxes"], 1), (["frames", "stills", "audio"], 2)):
        for length in range(1, 10):
            for start in before.starts(length, names, step=step):
                old, new = (clip.read(start, length, names, step=step) for clip in (before, store["a"]))
                assert all(same_bits(new[key], old[key]) for key in old)
    old, new = (c._reader.read([*map(as_planes, c._plan(2, 3, ["frames", "stills"]))]) for c in (before, store["a"]))
    assert all(map(same_bits, old, new))
    assert object_bytes == 700 or traffic(store, 0, 9, TIMED)[0] == 1


def test_the_loader_reads_through_packs(packed):
    names, old = ["masked", "audio_emb"], ls.open(packed, version=1)
    expected = {(i, start): old[i].read(start, 5, names) for i in old for start in old[i].starts(5)}
    for path in packed.rglob("c"):
        shutil.rmtree(path)
    [batch] = ls.WindowLoader(ls.WindowDataset(packed, 5, STREAMS), 2)
    for at, window in enumerate(zip(batch["clip_id"], batch["start"].tolist(), strict=True)):
        assert all(np.array_equal(batch[name][at].float(), expected[window][name].astype("f4")) for name in names)


def test_a_second_run_packs_only_what_is_new_and_a_stale_pack_goes(packed):
    version = head(packed).number
    assert (ls.pack(packed, STREAMS[::-1]).unchanged, head(packed).number) == (2, version)
    fresh = streams(9)["masked"]
    with ls.Writer(packed) as writer, mock.patch("warnings.warn"):
        writer.add("a", {"masked": fresh}, mode="update")
        writer.add("b", {"other": np.zeros(21)}, meta={"score": 1}, mode="update")
        writer.add("c", streams(2), fps=25)
        writer.add("few", {"audio_emb": streams(3)["audio_emb"]}, fps=25)
    store = ls.open(packed)
    assert same_bits(store["a"].read(0, 5, STREAMS)["masked"], fresh.data[:2])
    assert [traffic(store, clip_id=clip_id)[0] for clip_id in "abc"] == [5, 1, 5]
    collect_all(packed)
    assert len(pack_files(packed)) == 1
    done = ls.pack(packed, STREAMS)
    assert (done.changed, done.unchanged, done.refused) == (2, 2, {})
    assert [traffic(ls.open(packed), clip_id=clip_id)[0] for clip_id in "abc"] == [1, 1, 1]


def test_a_replaced_encoder_is_not_read_from_the_old_pack(packed):
    fresh = streams(9, provenance={"model": "new"})["masked"]
    with ls.Writer(packed, replace=["masked"]) as writer:
        for clip_id in "ab":
            writer.add(clip_id, {"masked": fresh}, mode="update")
    assert same_bits(ls.open(packed)["a"].read(0, 5, STREAMS)["masked"], fresh.data[:2])
    assert ls.pack(packed, STREAMS).changed == 2
    collect_all(packed)
    assert (len(pack_files(packed)), traffic(ls.open(packed))[0]) == (2, 1)


def test_a_stream_can_be_in_two_packs_and_a_wider_pack_replaces_both(plain):
    before = contents(plain)
    for pair in (STREAMS[::2], STREAMS[1:]):
        ls.pack(plain, pair)
    assert [traffic(ls.open(plain), names=names)[0] for names in (STREAMS[::2], STREAMS[1:], STREAMS)] == [1, 1, 3]
    assert contents(plain) == before
    ls.pack(plain, STREAMS)
    collect_all(plain)
    assert (len(pack_files(plain)), contents(plain)) == (2, before)


def test_the_commands_show_and_drop_packs_and_gc_frees_them(plain):
    assert "Packed 2 clips" in run("pack", plain, "--streams", "latents, masked", "--streams", "audio_emb").out
    assert "latents: packed in 2 of 2 clips" in run("info", plain).out
    assert "pack: latents, masked, audio_emb" in run("info", plain, "a").out
    shares = [stream["packed_bytes"] for stream in run("info", plain, "--json").json["streams"]]
    assert sum(shares) == sum(path.stat().st_size for path in pack_files(plain))
    run("tag", plain, "packed")
    assert run("pack", plain, "--drop", "--json").json["changed"] == 2
    assert collect_all(plain).unknown == 0
    assert [traffic(ls.open(plain, version=version))[0] for version in ("packed", None)] == [1, 5]
    run("tag", plain, "packed", "--delete")
    collect_all(plain)
    assert pack_files(plain) == []


@pytest.mark.parametrize(
    ("names", "said"), [("", "name the streams"), ("wide,text", "'text' is static"), ("wide", "alone"), ("z", "'z'")]
)
def test_streams_that_cannot_be_packed_are_refused(tmp_path, names, said):
    write_every_kind(tmp_path, "a")
    assert said in run("pack", tmp_path, *(["--streams", names] if names else []), status=2).err


def test_a_damaged_array_is_not_copied(plain):
    flip_byte(shard_file(ls.open(plain)["a"], "masked"), 30)
    result = run("pack", plain, "--streams", ",".join(STREAMS), status=1)
    assert "clip 'a'" in result.err
    assert "fails its checksum" in result.err
    assert len(pack_files(plain)) == 1


@pytest.mark.parametrize(("harm", "cached"), [("lost", True), ("cut", False), ("flipped", True), ("index", False)])
def test_a_damaged_pack_costs_only_speed_and_is_mended(plain, tmp_path, caplog, harm, cached):
    before = contents(plain)
    ls.pack(plain, STREAMS)
    [path] = plain.glob("clips/*/a.*/0.pack")
    if harm == "lost":
        path.unlink()
    elif harm == "cut":
        path.write_bytes(path.read_bytes()[:900])
    else:
        flip_byte(path, 30 if harm == "flipped" else -10)
    for _ in range(2):
        assert contents(plain, cache_dir=tmp_path / "cache" if cached else None) == before
    assert ("instead of its pack" in caplog.text) == (harm != "index")
    if harm != "flipped":
        other = shutil.copytree(plain, tmp_path / "repaired")
        assert "1 damaged pack" in repair(Location(other), force=True).not_recovered[-1]
        assert ls.pack(other, STREAMS).changed == 1
    assert "(pack)" in run("verify", plain, "--deep", status=1).out
    assert "Dropped 1 pack" in run("verify", plain, "--deep", "--drop", status=1).out
    assert ls.pack(plain, STREAMS).changed == 1
    assert (verify(ls.open(plain)._catalog, deep=True).damage, contents(plain)) == ((), before)


def test_a_lost_pack_on_s3_costs_only_speed(s3, caplog):
    before = contents(write(s3.url, "a", storage_options=s3.options), storage_options=s3.options)
    ls.pack(s3.url, STREAMS, storage_options=s3.options)
    location = Location(s3.url, s3.options)
    location.delete([info.key for info in location.walk() if info.key.endswith(".pack")])
    assert contents(s3.url, storage_options=s3.options) == before
    assert "instead of its pack" in caplog.text


def test_the_cache_keeps_packs(packed, tmp_path):
    store = ls.open(packed, cache_dir=tmp_path / "cache")
    assert [traffic(store)[0], traffic(store)[0]] == [1, 0]


def test_packs_come_through_the_loss_of_the_catalog(packed):
    before = contents(packed)
    shutil.rmtree(packed / "catalog")
    repair(Location(packed))
    collect_all(packed)
    assert (contents(packed), traffic(ls.open(packed))[0], ls.pack(packed, STREAMS).changed) == (before, 1, 0)


def test_a_crash_at_any_write_loses_nothing(plain):
    before = contents(plain)
    for folder in crashes(plain, lambda folder: ls.pack(folder, STREAMS)):
        check_sound(folder, before)
        assert ls.pack(folder, STREAMS).refused == {}
        collect_all(folder)
        assert (len(pack_files(folder)), traffic(ls.open(folder))[0]) == (2, 1)
        check_sound(folder, before)


@pytest.mark.parametrize("rival", ["replace", "remove", "pack", "gc"])
def test_what_happens_to_a_clip_while_it_is_packed_counts(tmp_path, monkeypatch, rival):
    url, write_pack, seen = write(tmp_path / "store", "a"), packing.write_pack, []
    acts = {
        "replace": lambda: write(url, "a", seed=5),
        "remove": lambda: rm(url, "a"),
        "pack": lambda: ls.pack(url, STREAMS),
        "gc": lambda: run("gc", url, "--delete", "--keep-days", 0),
    }

    def interrupted(*args):
        monkeypatch.setattr(packing, "write_pack", write_pack)
        made = write_pack(*args)
        acts[rival]()
        seen.append(contents(url))
        return made

    monkeypatch.setattr(packing, "write_pack", interrupted)
    assert list(ls.pack(url, STREAMS).refused) == ([] if rival == "gc" else ["a"])
    repair(Location(url), force=True)
    collect_all(url)
    check_sound(url, *seen)
    assert len(pack_files(url)) == (rival in ("pack", "gc"))


def add_twice(writer, first):
    writer.add("a", {"audio_emb": streams(7)["audio_emb"]} if first == "update" else streams(7), fps=25, mode=first)
    writer.add("a", {"pose": np.arange(21)}, meta={"n": 1}, mode="update")
    writer.add("b", {"pose": np.arange(21)}, mode="update")
    writer.add("c", streams(8), fps=25)


@pytest.mark.parametrize("first", ["update", "replace"])
@pytest.mark.parametrize("drop", [False, True])
def test_a_pack_does_not_stand_in_an_open_writers_way(plain, tmp_path, first, drop):
    if drop:
        ls.pack(plain, STREAMS)
    ls.annotate(plain, pa.table({"id": ["a"], "score": [1]}))
    with ls.Writer(alone := shutil.copytree(plain, tmp_path / "alone")) as writer:
        add_twice(writer, first)
    with ls.Writer(plain) as writer:
        assert ls.pack(plain, STREAMS, drop=drop).changed == 2
        add_twice(writer, first)
    assert ("score" in ls.open(plain)["a"].meta) == (first == "update")
    for step in (collect_all, lambda url: repair(Location(url), force=True), collect_all):
        step(plain)
        check_sound(plain, contents(alone))
        assert len(pack_files(plain)) == (not drop)  # That of "a" has lost a stream.
    assert (traffic(ls.open(plain), clip_id="b")[0] == 1) == (not drop)


def test_a_real_change_beside_a_pack_is_still_a_conflict(plain):
    writer = ls.Writer(plain)
    for clip_id in "ab":
        writer.add(clip_id, {}, meta={"n": 1}, mode="update")
    write(plain, "a", seed=5)
    ls.pack(plain, STREAMS)
    with pytest.raises(ls.ConflictError, match=r"1 clip.* 'a': another writer"):
        writer.close()
    assert [ls.open(plain)[clip_id].meta for clip_id in "ab"] == [{}, {"n": 1}]


def test_a_crash_at_any_write_behind_a_pack_loses_nothing(tmp_path):
    def update(folder):
        with ls.Writer(folder) as writer:
            writer.add("a", {"pose": np.arange(21)}, mode="update")
            ls.pack(folder, STREAMS)

    start = write(tmp_path / "start", "a")
    update(done := shutil.copytree(start, tmp_path / "done"))
    for folder in crashes(start, update):
        check_sound(folder, contents(start), contents(done))


def test_an_ingest_goes_on_behind_a_pack(tmp_path, monkeypatch):
    url, commit = tmp_path / "store", CommitQueue.commit
    with ls.Writer(url) as writer:
        writer.add("a", {"frames": np.zeros((21, 16, 16, 3), np.uint8), **streams(0)}, fps=25)

    def overtaken(queue):
        monkeypatch.undo()
        assert ls.pack(url, STREAMS).changed == 1
        return commit(queue)

    monkeypatch.setattr(CommitQueue, "commit", overtaken)
    done = ls.ingest(url, url, {"streams": {"dct": {"kind": "vae", "model": "dct"}}}, workers=0, progress=False)
    assert (done.stored, done.failures, traffic(ls.open(url))[0]) == (1, {}, 1)
    assert "dct" in ls.open(url)["a"].streams


def test_the_release_reads_and_keeps_a_packed_store(packed):
    before, kept = contents(packed), {key: data for key, data in files(packed).items() if key.endswith(".pack")}
    code = """
import sys, warnings, latentstore as ls, numpy as np
from latentstore.format.commit import Committer
from latentstore.storage.location import Location
from latentstore.store.upkeep.gc import collect
url = sys.argv[1]
print(ls.open(url)["a"].read(4, 5)["masked"].tobytes().hex())
Committer(Location(url)).compact()
warnings.simplefilter("ignore")
collect(Location(url), 0, 0, True)
"""
    assert release_python(code, packed).out.strip() == ls.open(packed)["a"].read(4, 5)["masked"].tobytes().hex()
    assert kept.items() <= files(packed).items()
    assert (contents(packed), traffic(ls.open(packed))[0]) == (before, 1)


def test_bench_says_when_a_pack_would_help(plain):
    def advice():
        flags = ("--length", 5, "--seconds", 0.01, "--concurrency", 1, "--json")
        return " ".join(run("bench", plain, *flags).json["advice"])

    assert "to 1.0, and store them twice: latentstore pack STORE --streams latents,masked,audio_emb" in advice()
    ls.pack(plain, STREAMS)
    assert "pack" not in advice()
