import errno
import multiprocessing
import os
import pickle
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from latentstore.errors import UsageError
from latentstore.storage.cache import ChunkCache


def read(cache, name, offset, size):
    buffers = [np.full(size // 2, 255, np.uint8), np.full(size - size // 2, 255, np.uint8)]
    return b"".join(buffers) if cache.read_into(name, offset, buffers) else None


def on_disk(folder):
    return sum(512 * path.stat().st_blocks for path in folder.rglob("*.chunks"))


def test_written_ranges_come_back_and_the_rest_is_zeros(tmp_path, blob):
    cache = pickle.loads(pickle.dumps(ChunkCache(tmp_path, "1MB")))
    name = "s3://bucket/../顔"
    assert read(cache, name, 0, 4) is None
    cache.write(name, 10**9, [memoryview(blob[at : at + 10]) for at in range(0, 30_000, 10)])
    assert read(cache, name, 10**9 - 3, 30_010) == bytes(3) + blob[:30_000] + bytes(7)
    assert read(cache, name, 10**10, 5) == bytes(5)
    assert 30_000 <= cache.size() == on_disk(tmp_path) < 100_000


def test_the_least_recently_used_go_first_and_other_files_never(tmp_path, blob):
    cache = ChunkCache(tmp_path, "1MB")
    foreign = [tmp_path / "notes.txt", tmp_path / "latentstore-chunks" / "ab" / "notes.chunks"]
    for path in foreign:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    for name in "abc":
        cache.write(name, 0, [blob])
    read(cache, "a", 0, 1)
    cache.write("d", 0, [blob[:200_000]])
    cache.write("larger than the cache", 0, [blob] * 4)
    assert [name for name in [*"abcd", "larger than the cache"] if read(cache, name, 0, 1)] == ["a", "c", "d"]
    assert [path.read_text() for path in foreign] == ["mine", "mine"]


def test_the_cap_holds_across_processes_and_threads(tmp_path, blob):
    cache = ChunkCache(tmp_path, "2MB")

    def fill(worker):
        with ThreadPoolExecutor(3) as threads:
            list(threads.map(lambda n: cache.write(f"{worker}/{n % 20}", n * 50_000, [blob[:50_000]]), range(60)))

    workers = [multiprocessing.get_context("fork").Process(target=fill, args=(n,)) for n in range(3)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0, 0, 0]
    assert 1_000_000 < on_disk(tmp_path) <= 2_000_000


def test_a_writer_killed_in_mid_write_leaves_no_lock_and_no_uncounted_bytes(tmp_path, blob):
    cache = ChunkCache(tmp_path, "500KB")

    def die():
        write = os.pwritev
        os.pwritev = lambda *arguments: (write(*arguments), os.kill(os.getpid(), signal.SIGKILL))
        cache.write("killed", 0, [blob])

    child = multiprocessing.get_context("fork").Process(target=die)
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL
    cache.write("next", 0, [blob])
    assert read(cache, "next", 0, len(blob)) == blob
    assert on_disk(tmp_path) <= 500_000


def test_a_vanished_folder_or_a_full_disk_is_only_a_miss(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    cache = ChunkCache(tmp_path / "cache", "1MB")
    cache.write("a", 0, [b"data"])
    shutil.rmtree(tmp_path / "cache")
    assert (read(cache, "a", 0, 4), cache.size()) == (None, 0)
    cache.write("a", 0, [b"data"])
    monkeypatch.setattr(os, "pwritev", full)
    cache.write("a", 4, [b"more"])
    assert read(cache, "a", 0, 8) == b"data" + bytes(4)


def test_an_unusable_folder_is_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    for folder in (tmp_path / "file", "s3://bucket/cache"):
        with pytest.raises(UsageError, match="cache_dir"):
            ChunkCache(folder, "1GB")
