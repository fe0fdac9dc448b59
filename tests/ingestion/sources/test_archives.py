import gc
import gzip
import importlib.util
import io
import json
import os
import struct
import tarfile
import tempfile
import zipfile

import numpy as np
import pytest

import latentstore as ls
from latentstore.errors import MediaError, UsageError
from latentstore.ingestion.fetching import Fetcher, stamp_of
from latentstore.ingestion.sources import Input, files
from latentstore.ingestion.sources.archives import members
from latentstore.storage.location import Location
from tests.ingestion.test_ray import _ray_stays_on_loopback  # noqa: F401
from tests.support.cli import Result
from tests.support.clips import frame_numbers, numbered_frames, write_video
from tests.support.ingesting import counts, start_ingest, write_recipe
from tests.support.proxy import Proxy

SAMPLES = {
    "000.json": b'{"key": "000", "caption": "A cat", "score": 1}',
    "000.m4a": b"sound",
    "000.mp4": b"first" * 300,
    "000.txt": b"A cat",
    "sub/001.mp4": b"second",
}


def tar(contents, mode="w"):
    """As WebDataset's writer does it: the fractional time gives each member an extended header."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode=mode) as archive:
        for name, data in contents.items():
            info = tarfile.TarInfo(name)
            info.mtime = 1.5
            if isinstance(data, str):
                info.type, info.linkname = tarfile.SYMTYPE, data
                archive.addfile(info)
            else:
                info.size = len(data)
                archive.addfile(info, io.BytesIO(data))
    return file.getvalue()


def zipped(contents, method=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as archive:
        for name, data in contents.items():
            archive.writestr(name, data)
    return file.getvalue()


PACKED = {
    "a.tar": tar(SAMPLES),
    "a.tar.gz": tar(SAMPLES, "w:gz"),
    "joined.tar": tar(dict(list(SAMPLES.items())[:2])) + tar({f"./{k}": v for k, v in list(SAMPLES.items())[2:]}),
    "a.zip": zipped(SAMPLES),
    "stored.ZIP": zipped({name.replace("/", "\\"): data for name, data in SAMPLES.items()}, zipfile.ZIP_STORED),
}


@pytest.mark.parametrize("name", PACKED)
def test_an_archive_is_a_folder_of_clips_with_their_sidecars(write, listed, fetched, name):
    items = listed(write(name, PACKED[name]))
    assert list(items) == ["000", "sub/001"]
    assert (items["000"].caption, items["000"].meta) == ("A cat", {"key": "000", "score": 1})
    assert fetched(items["000"]) == {"video": SAMPLES["000.mp4"], "audio": b"sound"}
    assert fetched(items["sub/001"]) == {"video": b"second"}


def test_shards_come_by_range_glob_or_folder(tmp_path, write, listed):
    for shard in range(9, 12):
        write(f"{shard:05}.tar", tar({f"{shard}0.mp4": b"v"}))
        write(f"{shard:05}.parquet")
    assert list(listed(f"{tmp_path}/{{00009..00010}}.tar")) == ["90", "100"]
    assert list(listed(f"{tmp_path}/000{{09,11}}.tar")) == ["90", "110"]
    for source in ("*.tar", "*", "", "{00009,0001*}.tar"):
        items = listed(f"{tmp_path}/{source}")
        assert (list(items), items.notes) == (["90", "100", "110"], "")
    with pytest.raises(ls.errors.NotFoundError, match=r"00012.tar does not exist"):
        listed(f"{tmp_path}/{{00009..00012}}.tar")
    with pytest.raises(UsageError, match="limit of 1,000,000 names"):
        listed(f"{tmp_path}/{{0..99999999999}}.tar")


def test_a_name_that_recurs_in_a_later_shard_gets_that_shards_name(tmp_path, write, listed):
    for shard in "ab":
        write(f"{shard}.tar", tar({"0.mp4": b"v"}))
    items = listed(tmp_path / "*.tar")
    assert list(items) == ["0", "b/0"] and "'b/0'" in items.notes


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_chained_urls_name_folders_globs_and_members(tmp_path, s3, write, listed, fetched, kind):
    Location(s3.url, s3.options).put(f"a.{kind}", PACKED[f"a.{kind}"])
    for archive in (write(f"a.{kind}", PACKED[f"a.{kind}"]), f"{s3.url}/a.{kind}"):
        for inner, ids in {"": ["000", "sub/001"], "sub": ["001"], "*.mp4": ["000"], "000.mp4": ["000"]}.items():
            assert list(listed(f"{kind}://{inner}::{archive}", s3.options)) == ids
        (item,) = listed(write("m.csv", "video\nsub/001.mp4\n"), root=archive).values()
        assert (item.id, fetched(item, {"s3": s3.options})) == ("sub/001", {"video": b"second"})
    items = listed(write("m.csv", f"video\n{kind}://000.mp4::a.{kind}\n{kind}://sub/001.mp4::a.{kind}\n"))
    assert list(items) == ["a/000", "a/sub/001"] and fetched(items["a/sub/001"]) == {"video": b"second"}


def test_one_clip_from_each_archive_has_the_archives_path_as_its_id(write, listed):
    def ids(*members):
        return list(listed(write("m.csv", "video\n" + "".join(f"zip://{member}\n" for member in members))))

    assert ids("v.mp4::s3://b/x.zip", "v.mp4::s3://b/y.zip") == ["b/x", "b/y"]
    assert ids("v.mp4::s3://b/x.zip", "w.mp4::s3://b/x.zip", "v.mp4::s3://b/y.zip") == ["b/x/v", "b/x/w", "b/y/v"]


def test_a_manifest_inside_an_archive_names_its_members(write, listed, fetched):
    archive = write("a.zip", zipped({"set/metadata.csv": "file_name,text\nv/a.mp4,Hello\n", "set/v/a.mp4": "video"}))
    (item,) = listed(archive).values()
    assert (item.id, item.caption, fetched(item)) == ("set/v/a", "Hello", {"video": b"video"})
    assert list(listed(f"zip://set/metadata.csv::{archive}")) == ["v/a"]


def test_names_and_links_never_lead_out_of_an_archive(tmp_path, write, listed, fetched):
    outside = write("outside.mp4", "not in the archive")
    contents = {"../up.mp4": b"1", f"{tmp_path}/abs.mp4": b"2", "out.mp4": outside, "a.mp4": b"3", "in.mp4": "a.mp4"}
    items = listed(write("in/a.tar", tar(contents)))
    found = {id.rpartition("/")[2]: fetched(item)["video"] for id, item in items.items()}
    assert found == {"abs": b"2", "a": b"3", "in": b"3"} and "passed over 2 members" in items.notes
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a.tar", "in", "outside.mp4"]


@pytest.mark.parametrize(
    "data",
    [
        PACKED["a.tar"][:3000],
        PACKED["a.tar"][:2048],
        PACKED["a.tar"][:2048] + b"x" * 9000,
        PACKED["a.tar.gz"][:99],
        b"",
    ],
    ids=["in a header", "between members", "overwritten", "compressed", "empty"],
)
def test_a_damaged_shard_fails_by_name_and_the_others_go_on(tmp_path, write, listed, data):
    with pytest.raises(UsageError, match=r"0.tar cannot be unpacked"):
        listed(write("0.tar", data))
    write("1.tar", tar({"x.mp4": b"v"}))
    bad, good = listed(tmp_path / "*.tar").values()
    assert "0.tar cannot be unpacked" in bad.problem and good.id == "x"


def test_a_zip_member_that_fails_its_checksum_fails_its_clip(write, listed, fetched):
    (item,) = listed(
        write("a.zip", zipped({"a.mp4": "right"}, zipfile.ZIP_STORED).replace(b"right", b"wrong"))
    ).values()
    with pytest.raises(MediaError, match=r"a.mp4 in .*a.zip cannot be unpacked .*CRC"):
        fetched(item)


def test_a_shard_that_is_replaced_during_a_run_gives_no_other_clips_bytes(write, listed, fetched):
    (item,) = listed(path := write("a.tar", tar({"a.mp4": b"one"}))).values()
    write("a.tar", tar({"b.mp4": b"two"}))
    os.utime(path, (5, 5))
    with pytest.raises(MediaError, match="changed during the run"):
        fetched(item)
    assert list(listed(path)) == ["b"]


def declaring(size, kind=tarfile.REGTYPE):
    info = tarfile.TarInfo("a.mp4")
    info.size, info.type = size, kind
    return gzip.compress(info.tobuf(tarfile.GNU_FORMAT))


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.tgz", declaring(65 * 2**30), "limit of 64 GiB for one member"),
        ("a.tgz", declaring(5 * 2**30), "limit of 200 times its own size"),
        ("a.tgz", declaring(2**30, tarfile.XHDTYPE), "a header declares"),
        ("a.zip", b"PK\6\6" + struct.pack("<28xQ16x", 2_000_001) + b"PK\6\7" + bytes(38), "limit of 2,000,000 members"),
    ],
    ids=range(4),
)
def test_limits_are_judged_from_the_headers_alone(write, listed, name, data, message):
    with pytest.raises(UsageError, match=message):
        listed(write(name, data))


@pytest.mark.parametrize("name", ["a.tar", "a.zip"])
def test_members_are_counted(write, listed, monkeypatch, name):
    monkeypatch.setattr(members, "MAX_MEMBERS", 4)
    with pytest.raises(UsageError, match="limit of 4 members"):
        listed(write(name, PACKED[name]))


def test_the_index_keeps_no_signed_url_and_can_be_lost(tmp_path, write, listed, monkeypatch):
    monkeypatch.setenv("LATENTSTORE_CACHE", str(tmp_path / "cache"))
    sidecar = json.dumps({"url": "https://127.0.0.1:9/a.mp4?Signature=hush", "n": 1}).encode()
    path = write("a.tar", tar({"a.mp4": b"v", "a.json": sidecar}))
    assert listed(path)["a"].meta["n"] == 1
    (index,) = (tmp_path / "cache/archives").iterdir()
    assert b"hush" not in index.read_bytes()
    index.write_bytes(b"damaged")
    monkeypatch.setattr(files, "_indexes", files._Indexes())
    assert listed(path)["a"].meta["n"] == 1


def test_a_compressed_tar_is_unpacked_once_for_all_its_members(write, listed):
    noise = np.random.default_rng(0).bytes
    items = listed(path := write("a.tgz", tar({f"{n}.mp4": noise(9000) for n in range(9)}, "w:gz")))
    fetcher, before = Fetcher({}), Location(path).counters.bytes
    for item in items.values():
        with fetcher.local("video", item.inputs["video"], stamp_of("video", item.inputs["video"], {})):
            pass
    fetcher.close()
    # The archive, and then each member out of the local copy.
    assert Location(path).counters.bytes - before < 2.1 * os.path.getsize(path)


def test_only_copies_need_a_temporary_folder_and_it_never_outlives_its_fetcher(write, listed, tmp_path, monkeypatch):
    plain, packed = Input(str(write("a.mp4", b"v"))), listed(write("a.tar", tar({"a.mp4": b"v"})))["a"].inputs["video"]
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    fetcher = Fetcher({})
    for file, folders in ((plain, 0), (packed, 1)):
        fetcher.close()  # A thread that was left behind may go on.
        with fetcher.local("video", file, ""):
            assert len(list(tmp_path.glob("latentstore-sources-*"))) == folders
    del fetcher
    gc.collect()
    assert not list(tmp_path.glob("latentstore-sources-*"))


@pytest.mark.parametrize("flags", [(), ("--ray", "local")], ids=["processes", "ray"])
def test_each_shard_on_s3_is_read_about_once_and_not_at_all_when_unchanged(request, tmp_path, s3, flags):
    if flags:
        if not importlib.util.find_spec("ray"):
            pytest.skip("the `ray` extra is not installed")
        request.getfixturevalue("_ray_stays_on_loopback")
    bucket, size = Location(s3.url, s3.options), 0
    for shard in range(2):
        contents = {}
        for number in range(3 * shard, 3 * shard + 3):
            video = write_video(tmp_path / "v.mp4", numbered_frames([number] * 3)).read_bytes()
            padding = struct.pack(">I4s", 100_008, b"free") + bytes(100_000)  # for a video of a more usual size
            contents |= {
                f"{number}.json": b'{"n": 1}',
                f"{number}.mp4": video + padding,
                f"{number}.txt": b"%d" % number,
            }
        bucket.put(f"{shard:05}.tar", data := tar(contents))
        size += len(data)
    recipe = write_recipe(tmp_path / "r.toml", {"frames": {"kind": "frames"}})
    (scratch := tmp_path / "scratch").mkdir()

    with Proxy(s3) as proxy:

        def ingest():
            proxy.clear()
            options = [part for pair in proxy.options.items() for part in ("--source-option", "=".join(pair))]
            source, failures = f"{s3.url}/{{00000..00001}}.tar", tmp_path / "failed.jsonl"
            arguments = ["--recipe", recipe, "--json", "--failures", failures, "--workers", 2, *options, *flags]
            # Ray's sockets need a shorter path.
            folders = {"TMPDIR": str(scratch), "RAY_TMPDIR": tempfile.gettempdir()}
            process = start_ingest(source, tmp_path / "store", *arguments, env=os.environ | folders)
            out, err = process.communicate()
            assert process.returncode == 0, err
            return counts(Result(0, out, err)), sum(request.bytes for request in proxy.requests if not request.is_list)

        done, read = ingest()
        assert done == {"stored": 6} and 0.9 * size < read < 1.1 * size
        assert ingest() == ({"skipped": 6}, 0)
    assert not list(scratch.glob("latentstore-*"))
    store = ls.open(tmp_path / "store")
    found = {id: (store[id].meta["caption"], frame_numbers(store[id].read()["frames"])) for id in store}
    assert found == {str(number): (str(number), [number] * 3) for number in range(6)}
