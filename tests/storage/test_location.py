import asyncio
import errno
import multiprocessing
import os
import pickle
import traceback
import uuid
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from latentstore.errors import CorruptDataError, NotFoundError, StorageError, UsageError
from latentstore.storage.location import Location, locate

AWKWARD = ["a*b", "what?", "[0-9]", "two words", "a#b", "100%", "%2F", "naïve/顔", "a+b=c&d", "x?versionId=1", "~t:@"]


@pytest.fixture(params=["local", "memory", "s3", "s3 without the direct path"])
def location(request, tmp_path):
    if request.param == "local":
        return Location(tmp_path / "store")
    if request.param == "memory":
        return Location(f"memory://{uuid.uuid4().hex}")
    s3 = request.getfixturevalue("s3")
    return Location(s3.url, s3.options | ({} if request.param == "s3" else {"direct": "false"}))


def test_keys_are_literal(location):
    for key in [*AWKWARD, "aXb", "5"]:
        location.put(key, key.encode())
    for key in AWKWARD:
        assert location.get(key) == location.get_range(key, 0, len(key.encode())) == key.encode()
        folder, name = locate(location.url_of(key), location.storage_options)
        assert folder.get(name) == key.encode()
    assert sorted(info.key for info in location.walk()) == sorted([*AWKWARD, "aXb", "5"])
    location.delete([*AWKWARD, "never there"])
    assert location.children() == ["5", "aXb"]


@pytest.mark.parametrize("key", ["", "/etc", "..", "a/../../b", "a//b", "a/", "./a", "a\0"])
def test_keys_cannot_leave_the_folder(tmp_path, key):
    with pytest.raises(UsageError, match="not a valid key"):
        Location(tmp_path / "store").put(key, b"x")
    assert not list(tmp_path.iterdir())


def test_a_range_is_scattered_in_order_over_more_buffers_than_one_system_call_takes(location, blob):
    location.put("blob", blob)
    location.get("blob")
    sizes = [0, *[90, 4, 0] * 1500, 70_000, 0]
    buffers = [np.empty(size, np.uint8) if n % 2 else memoryview(bytearray(size)) for n, size in enumerate(sizes)]
    buffers.append(np.empty((10, 5), np.float32))
    location.read_into("blob", np.uint64(7), buffers)
    assert b"".join(buffer.tobytes() for buffer in buffers) == blob[7 : 7 + sum(sizes) + 200]


def test_absent_and_short_objects_are_told_apart(location, tmp_path):
    location.put("ten", bytes(10))
    location.put("empty", b"")
    assert location.get("empty") == b""
    for key, offset, size in [("ten", 5, 6), ("ten", 10, 1), ("ten", 99, 1), ("empty", 0, 1)]:
        with pytest.raises(CorruptDataError, match=key):
            location.get_range(key, offset, size)
    for read in (location.get, location.open, lambda key: location.get_range(key, 0, 1)):
        with pytest.raises(NotFoundError, match="gone"):
            read("gone")
    with pytest.raises(NotFoundError):
        location.download("gone", tmp_path / "out" / "file")
    assert not list((tmp_path / "out").iterdir())
    assert location.stat("gone") is None


def test_listings_are_fresh_and_stop_at_folder_boundaries(location):
    assert location.children() == location.children("a") == list(location.walk()) == []
    for key in ("a/1", "a/b/2", "ab/3", "top"):
        location.put(key, b"12345")
    assert location.children() == ["a", "ab", "top"]
    assert location.children("a") == location.children("a/") == ["1", "b"]
    assert sorted((info.key, info.size) for info in location.walk("a")) == [("a/1", 5), ("a/b/2", 5)]
    assert location.stat("a") is None
    assert location.children("top") == []
    location.delete(key for key in ("a/1", "a/b/2"))
    assert location.children() == ["ab", "top"]


def test_a_stamp_is_the_same_from_stat_and_walk_and_changes_with_the_object(location):
    location.put("file", b"one")
    if location.local_path:
        os.utime(location.local_path / "file", ns=(0, 10**18 + 1))
    before = location.stat("file").stamp
    assert [info.stamp for info in location.walk()] == [before]
    location.put("file", b"two")
    assert location.stat("file").stamp != before


def test_put_if_absent_keeps_the_first(location, tmp_path):
    (tmp_path / "second").write_bytes(b"second")
    assert location.put_if_absent("log/1", b"first")
    assert not location.put_if_absent("log/1", b"second")
    assert not location.put_if_absent("log/1", tmp_path / "second")
    assert location.get("log/1") == b"first"
    assert location.children("log") == ["1"]


def test_files_go_up_come_down_and_seek(location, blob, tmp_path):
    (tmp_path / "up").write_bytes(blob)
    location.put("blob", tmp_path / "up")
    location.download("blob", tmp_path / "down")
    assert (tmp_path / "down").read_bytes() == blob
    with location.open("blob") as file:
        assert file.seek(-5, os.SEEK_END) == len(blob) - 5
        assert file.read(100) == blob[-5:]
        file.seek(3)
        assert (file.read(4), file.tell(), file.read(), file.read()) == (blob[3:7], 7, blob[7:], b"")
    with pytest.raises(StorageError, match="missing"):
        location.put("blob", tmp_path / "missing")


def test_works_inside_a_running_event_loop(location):
    async def use():
        location.put("key", b"value")
        return location.get("key")

    assert asyncio.run(use()) == b"value"


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_children_of_a_parent_that_has_read_use_connections_of_their_own(warm, proxy, blob, method):
    location = warm()
    location.get_range("blob", 0, 9)
    with multiprocessing.get_context(method).Pool(1) as pool:
        parts = pool.starmap_async(location.get_range, [("blob", at, 99) for at in (1, 2, 3)]).get(120)
    assert parts == [blob[at : at + 99] for at in (1, 2, 3)]
    assert location.get_range("blob", 4, 9) == blob[4:13]
    ports = [request.client_port for request in proxy.requests]
    assert ports[0] not in ports[1:-1]


def test_an_inherited_location_works_after_a_fork(warm, blob):
    location = warm()
    location.get_range("blob", 0, 9)

    def read():
        assert location.counters.requests == 0
        assert [location.get_range("blob", 5, 9) for _ in range(2)] == [blob[5:14]] * 2

    child = multiprocessing.get_context("fork").Process(target=read, daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == 0
    assert pickle.loads(pickle.dumps(location)).get("blob") == blob


@pytest.mark.parametrize("links", [True, False])
def test_one_of_many_racing_local_writers_wins(tmp_path, monkeypatch, links):
    def refuse(*_):
        raise OSError(errno.EPERM, "no hard links here")

    if not links:
        monkeypatch.setattr(os, "link", refuse)
    location = Location(tmp_path)
    with ThreadPoolExecutor(8) as threads:
        won = list(threads.map(lambda n: location.put_if_absent("log/1", bytes([n])), range(16)))
    assert sum(won) == 1
    assert location.get("log/1") == bytes([won.index(True)])


def test_local_writers_survive_the_pruning_of_their_folder(tmp_path):
    location = Location(tmp_path)

    def churn(name):
        for _ in range(40):
            location.put(f"a/b/{name}", b"x")
            assert location.get(f"a/b/{name}") == b"x"
            location.delete([f"a/b/{name}"])

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(churn, "xyz"))
    assert not list(location.walk())
    assert tmp_path.is_dir()


def test_a_full_disk_keeps_the_old_object_and_no_temporary_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    location = Location(tmp_path)
    location.put("key", b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(StorageError, match="disk is full"):
        location.put("key", b"new")
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("key", b"old")]


def test_a_walk_follows_links_but_not_in_circles(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "real" / "file").touch()
    (tmp_path / "real" / "up").symlink_to(tmp_path)
    (tmp_path / "alias").symlink_to(tmp_path / "real")
    (tmp_path / "dangling").symlink_to(tmp_path / "nowhere")
    assert sorted(info.key for info in Location(tmp_path).walk()) == ["alias/file", "dangling", "real/file"]


def test_local_paths_are_fixed_when_given(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    location, name = locate("sub/a b.mp4")
    monkeypatch.chdir("/")
    assert (location.local_path, name) == (tmp_path / "sub", "a b.mp4")
    assert Location(f"file://{tmp_path}/").local_path == tmp_path
    assert locate("/file")[0].url_of("file") == "/file"


def test_chained_urls_reach_into_archives(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("folder/file", "content")
    location, name = locate(f"zip://folder/file::file://{tmp_path}/a.zip")
    assert location.get_range(name, 3, 4) == b"tent"


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("", "not a path"),
        ("s3://", "no bucket"),
        (Path("s3://bucket/x"), "lost a slash"),
        ("s3://KEY:hunter2/x@bucket/x", "do not go in the URL"),
        ("nonsense://me:hunter2@host/x", "protocol"),
    ],
)
def test_bad_urls_are_explained_without_their_secrets(url, message):
    with pytest.raises(UsageError, match=message) as caught:
        Location(url).get("key")
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
