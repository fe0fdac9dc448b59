"""A cache of byte ranges on a local disk, shared by every process that names the same folder."""

import contextlib
import fcntl
import hashlib
import os
import re
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from latentstore.errors import UsageError
from latentstore.storage.backend import Buffer
from latentstore.storage.process import shared
from latentstore.storage.scatter import IOV_MAX, read_at, skip, total_size
from latentstore.storage.sizes import parse_size

_SUBFOLDER = "latentstore-chunks"
_FANOUT = re.compile(r"[0-9a-f]{2}")
_MIRROR = re.compile(r"[0-9a-f]{32}\.chunks")
_BLOCK = 4096
# Eviction lists every file, so it frees this much more than it must, to run seldom.
_SPARE_SHARE = 0.1
# A stopped process, or a long eviction, must not hold up training: after this wait a write is dropped.
_LOCK_WAIT_SECONDS = 2.0


class ChunkCache:
    """Sparse mirror files of immutable objects, using at most `size` bytes of disk.

    The cache does not know which ranges it holds. Whatever was never written reads as zeros, so the caller must
    verify a checksum on all that it reads; that also catches writes torn by a crash. Trouble with the disk is never
    an error, only a miss. When the cache is full, the least recently used objects go first.
    """

    def __init__(self, folder: str | os.PathLike[str], size: int | str) -> None:
        if "://" in os.fspath(folder):
            raise UsageError("cache_dir is a URL; give a folder on a local disk")
        self.folder = Path(folder).expanduser().absolute()
        self.capacity = parse_size(size, "cache_size")
        self._root = str(self.folder / _SUBFOLDER)
        try:
            os.makedirs(self._root, exist_ok=True)
        except (FileExistsError, NotADirectoryError, PermissionError) as error:
            raise UsageError(f"cache_dir {self.folder}: {error.strerror}; give a folder that you can write") from None
        except OSError:
            pass

    def __repr__(self) -> str:
        return f"ChunkCache({str(self.folder)!r}, {self.capacity})"

    def read_into(self, name: str, offset: int, buffers: Sequence[Buffer]) -> bool:
        """Fill `buffers` from `offset` of the object `name`. False if the cache has nothing of that object."""
        size = total_size(buffers)
        try:
            with _opened(self._path(name), os.O_RDONLY) as file:
                done = read_at(file, offset, buffers, size)
                _touch(file)
        except OSError:
            return False
        if done < size:
            for buffer in skip(buffers, done):
                if (view := memoryview(buffer)).nbytes:
                    view.cast("B")[:] = bytes(view.nbytes)
        return True

    def write(self, name: str, offset: int, buffers: Sequence[Buffer]) -> None:
        """Keep `buffers` as the bytes from `offset` of the object `name`, if there is room to be made."""
        size = total_size(buffers)
        # A partial block at each end, and one for the file system's own map of the file.
        worst = size + 3 * _BLOCK
        if not size or worst > self.capacity:
            return
        with contextlib.suppress(OSError), self._ledger() as ledger:
            used = _read_total(ledger)
            if used is None or used + worst > self.capacity:
                used = self._evict(worst)
            if used + worst > self.capacity:
                return
            # Charged first, so that a crash leaves the total too high, never too low. Eviction recounts.
            _write_total(ledger, used + worst)
            _write_total(ledger, used + self._store(self._path(name), offset, buffers, size))

    def size(self) -> int:
        """Bytes of disk in use."""
        return sum(size for _, size, _ in self._mirrors())

    def _path(self, name: str) -> str:
        digest = hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=16).hexdigest()
        return f"{self._root}/{digest[:2]}/{digest}.chunks"

    @staticmethod
    def _store(path: str, offset: int, buffers: Sequence[Buffer], size: int) -> int:
        """Returns how many bytes of disk that took."""
        with _opened(path, os.O_WRONLY | os.O_CREAT) as file:
            before = os.fstat(file).st_blocks
            done = 0
            while done < size:
                buffers = skip(buffers, 0)
                count = os.pwritev(file, buffers[:IOV_MAX], offset + done)
                done += count
                buffers = skip(buffers, count) if done < size else []
            _touch(file)
            after = os.fstat(file).st_blocks
        # Some file systems count blocks only once they reach the disk.
        return 512 * (after - before) if after > before else size

    @contextlib.contextmanager
    def _ledger(self) -> Iterator[int]:
        """The file with the running total, locked. The kernel unlocks it if this process dies."""
        give_up = time.monotonic() + _LOCK_WAIT_SECONDS
        # Threads queue here, so that only one per process polls the file lock.
        turn = shared(("cache", self._root), threading.Lock)
        with contextlib.ExitStack() as held:
            if not turn.acquire(timeout=_LOCK_WAIT_SECONDS):
                raise TimeoutError
            held.callback(turn.release)
            ledger = held.enter_context(_opened(f"{self._root}/total", os.O_RDWR | os.O_CREAT))
            while not _try_lock(ledger):
                if time.monotonic() > give_up:
                    raise TimeoutError
                time.sleep(0.001)
            # Closing is not enough: a child forked meanwhile shares the lock.
            held.callback(fcntl.flock, ledger, fcntl.LOCK_UN)
            yield ledger

    def _evict(self, needed: int) -> int:
        """Recount, make room for `needed` bytes and some to spare, and return the new total."""
        mirrors = sorted(self._mirrors())
        used = sum(size for _, size, _ in mirrors)
        for _, size, path in mirrors:
            if used + needed <= self.capacity * (1 - _SPARE_SHARE):
                break
            with contextlib.suppress(OSError):
                os.unlink(path)
                used -= size
        return used

    def _mirrors(self) -> Iterator[tuple[int, int, str]]:
        """Last use, bytes of disk and path of each file that the cache made."""
        for folder in _entries(self._root, _FANOUT):
            for entry in _entries(folder.path, _MIRROR):
                with contextlib.suppress(OSError):
                    status = entry.stat()
                    yield status.st_mtime_ns, 512 * status.st_blocks, entry.path


@contextlib.contextmanager
def _opened(path: str, flags: int) -> Iterator[int]:
    try:
        descriptor = os.open(path, flags | os.O_NOFOLLOW, 0o666)
    except FileNotFoundError:
        if not flags & os.O_CREAT:
            raise
        os.makedirs(os.path.dirname(path), exist_ok=True)
        descriptor = os.open(path, flags | os.O_NOFOLLOW, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _entries(folder: str, pattern: re.Pattern[str]) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return [entry for entry in entries if pattern.fullmatch(entry.name) and not entry.is_symlink()]
    except OSError:
        return []


def _touch(file: int) -> None:
    # The kernel's own timestamps are too coarse to order uses, and access times are often switched off.
    now = time.time_ns()
    with contextlib.suppress(OSError):
        os.utime(file, ns=(now, now))


def _try_lock(file: int) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _read_total(ledger: int) -> int | None:
    text = os.pread(ledger, 20, 0)
    return int(text) if len(text) == 20 and text.isdigit() else None


def _write_total(ledger: int, total: int) -> None:
    os.pwrite(ledger, b"%020d" % total, 0)
