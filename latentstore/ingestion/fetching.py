"""A clip's input files: whether they have changed, and local copies of them."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import posixpath
import re
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any

from latentstore.errors import LatentStoreError, MediaError
from latentstore.ingestion.sources import Input, paths
from latentstore.ingestion.sources.archives.folder import member_in
from latentstore.ingestion.sources.archives.index import archive_stamp
from latentstore.ingestion.sources.archives.members import IN_PACKED_TAR, IN_TAR, copy_member, unpacked_tar
from latentstore.ingestion.sources.files import find_file, locate_archive
from latentstore.ingestion.sources.metadata import without_secrets
from latentstore.ingestion.sources.sequences import find_frames, may_be_sequence
from latentstore.storage.fanout import fan_out
from latentstore.storage.location import ObjectInfo, locate, redact

# One long video is often cut into many clips, and one mask serves them all.
_KEPT_FILES = 4
_FRAME_FETCHES = 16
_PICTURES = ("video", "mask", "labels")  # the roles that a sequence can have
_SEQUENCE = ":frames:"  # in its stamp
# S3's ETags differ whenever the content does. Gateways to a file system make up others, such as all zeros.
_CONTENT_STAMP = re.compile(r"\d+:(?!0{32})[0-9a-f]{32}(-\d+)?")


def stamp_of(role: str, file: Input, storage_options: Mapping[str, Any]) -> str:
    """Size and ETag or mtime, with the file's whole path: files unpacked from one archive can agree in the first two.

    A relative path would not do: `a/` and `b/` may each be given as the source. So a file that moves is read once more.
    A sequence's stamp covers the name and stamp of every picture, and its rate.
    """
    with _as_clips_fault(role):
        stamp = file.stamp or _look_up(role, file, storage_options)
    if stamp is None:
        is_sequence = role in _PICTURES and may_be_sequence(file.url)
        cause = "does not exist" + ", or has no pictures in it" * is_sequence
        advice = "check the path" + ", or give --root if it starts elsewhere" * (role in ("video", "audio"))
        raise MediaError(f"its {role} file {redact(file.url)} {cause}; {advice}")
    if file.url.startswith(("s3://", "s3a://")) and _CONTENT_STAMP.fullmatch(stamp):
        return stamp
    place = without_secrets(file.url) if paths.is_url(file.url) else os.path.realpath(file.url)
    return f"{stamp}:{_hashed(place)[:16]}"


def is_only_pictures(file: Input, stamp: str) -> bool:
    """Whether it is an image, going by its name, or a sequence of them."""
    return _SEQUENCE in stamp or paths.extension(paths.name_of(file.url)) in paths.IMAGE


def _look_up(role: str, file: Input, options: Mapping[str, Any]) -> str | None:
    if found := find_file(file.url, options):
        return found[1].stamp
    if role in _PICTURES and (sequence := find_frames(file.url, options)):
        listing = [(info.key, info.stamp) for info in sequence[1]]
        return f"{sum(info.size for info in sequence[1])}{_SEQUENCE}{_hashed(ascii([listing, str(file.fps)]))}"
    return None


def _hashed(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]


def size_in(stamp: str) -> int:
    return int(stamp.partition(":")[0])


@contextlib.contextmanager
def _as_clips_fault(role: str) -> Iterator[None]:
    """A source that cannot be read costs its clip. Only trouble with the store itself stops a run."""
    try:
        yield
    except LatentStoreError as error:
        raise MediaError(f"its {role} file: {error}") from None
    except OSError as error:
        raise MediaError(f"its {role} file {error.filename}: {error.strerror}; check it and its permissions") from None


@dataclass
class LocalFile:
    """`path` is an ordinary file, or for a sequence a folder with nothing but its pictures."""

    role: str
    copy: Path  # where it goes if it must be copied
    path: Path = field(init=False)
    fps: Fraction | None = None
    users: int = 0
    _digest: str | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def fetch(self, bring: Callable[[Path], Path]) -> None:
        with self._lock, _as_clips_fault(self.role):
            if not hasattr(self, "path"):
                self.discard()  # what a failed attempt left
                self.path = bring(self.copy)

    def discard(self) -> None:
        if self.copy.is_dir():
            shutil.rmtree(self.copy, ignore_errors=True)
        else:
            self.copy.unlink(missing_ok=True)

    @property
    def digest(self) -> str:
        with self._lock, _as_clips_fault(self.role):
            if self._digest is None and self.path.is_dir():
                frames = [(paths.composed(frame.name), _file_digest(frame)) for frame in self.path.iterdir()]
                self._digest = _hashed(ascii([sorted(frames), str(self.fps)]))
            self._digest = self._digest or _file_digest(self.path)
            return self._digest


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


class Fetcher:
    """Thread-safe. Remote and packed files are copied to a temporary folder, where the last few stay for the next clip.

    Copies have names of its own choosing. Only a sequence's pictures keep theirs, which hold no slash.
    """

    def __init__(self, storage_options: Mapping[str, Any]) -> None:
        self._options = storage_options
        # Made when a file must be copied, so that a killed run on local files leaves nothing.
        self._folder = Path(tempfile.gettempdir(), f"latentstore-sources-{os.urandom(8).hex()}")
        # Also after `close`, when a thread that was left behind may have copied another.
        weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        self._files: dict[tuple[str, str], LocalFile] = {}  # the most recently wanted last
        self._lock = threading.Lock()

    def local(self, role: str, file: Input, stamp: str) -> contextlib.AbstractContextManager[LocalFile]:
        """`stamp` is from `stamp_of`, or empty."""
        if not stamp and (paths.in_archive(file.url) or (role in _PICTURES and may_be_sequence(file.url))):
            stamp = stamp_of(role, file, self._options)
        bring = self._bring_frames if _SEQUENCE in stamp else self._bring_file
        return self._held(role, file, stamp, functools.partial(bring, role, file.url, stamp))

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    @contextlib.contextmanager
    def _held(self, role: str, file: Input, stamp: str, bring: Callable[[Path], Path]) -> Iterator[LocalFile]:
        suffix = re.sub(r"[^.a-zA-Z0-9]", "", posixpath.splitext(paths.name_of(redact(file.url)))[1])[:16]
        new = LocalFile(role, self._folder / f"{os.urandom(8).hex()}{suffix}", file.fps)
        with self._lock:
            entry = self._files[file.url, stamp] = self._files.pop((file.url, stamp), new)
            entry.users += 1
        try:
            entry.fetch(bring)
            yield entry
        finally:
            with self._lock:
                entry.users -= 1
                for key in [key for key, other in self._files.items() if not other.users][:-_KEPT_FILES]:
                    self._files.pop(key).discard()

    def _with_folder(self, copy: Path) -> Path:
        self._folder.mkdir(0o700, exist_ok=True)
        return copy

    def _bring_file(self, role: str, url: str, stamp: str, copy: Path) -> Path:
        if packed := paths.in_archive(url):
            self._unpack(role, packed, stamp, copy)
            return copy
        if not (url.isascii() or paths.is_web(url)) and (found := find_file(url, self._options)):
            url = found[0]
        location, key = locate(url, self._options)
        if location.local_path is None:
            location.download(key, self._with_folder(copy))
            return copy
        if (path := location.local_path / key).exists() and not path.is_file():
            raise MediaError(f"{path} is a folder, pipe or device; name an ordinary file")
        return path

    def _bring_frames(self, role: str, url: str, stamp: str, copy: Path) -> Path:
        if not (sequence := find_frames(url, self._options)):
            raise MediaError(f"the pictures of {redact(url)} have gone; run again")
        folder, frames = sequence

        def bring(info: ObjectInfo) -> None:
            self._bring_file(role, paths.join(folder, info.key), info.stamp, copy / info.key)

        self._with_folder(copy).mkdir()
        if paths.is_url(folder):
            fan_out(bring, frames, _FRAME_FETCHES)
        else:
            for info in frames:
                (copy / info.key).symlink_to(os.path.join(folder, info.key))
        return copy

    def _unpack(self, role: str, packed: paths.MemberUrl, stamp: str, copy: Path) -> None:
        """Read a member by its byte range, so that workers together read an archive once."""
        (member, archive), (location, key) = member_in(stamp), locate_archive(packed.archive, self._options)
        name = f"{packed.name} in {location.url_of(key)}"

        def plain_tar(target: Path) -> Path:
            with unpacked_tar(location, key) as stream, target.open("wb") as file:
                shutil.copyfileobj(stream, file)
            return target

        with self._with_folder(copy).open("wb") as file:
            if member.method == IN_PACKED_TAR:  # It can only be read from its start.
                with self._held(role, Input(packed.archive), archive, plain_tar) as tar:
                    copy_member(*locate(tar.path), member._replace(method=IN_TAR), name, file)
            else:
                copy_member(location, key, member, name, file)
        # In another archive, the same range could be another clip.
        if not (info := location.stat(key)) or archive_stamp(info) not in (archive, None):
            raise MediaError(f"{location.url_of(key)} changed during the run; run again")
