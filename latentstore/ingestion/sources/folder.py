"""Clips from loose files: each video or lone audio file, with the sidecars that share its name."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import posixpath
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from latentstore.errors import LatentStoreError, UsageError
from latentstore.ingestion.sources import paths
from latentstore.ingestion.sources.files import Folder
from latentstore.ingestion.sources.item import Input, Item
from latentstore.ingestion.sources.json_rows import parse_object
from latentstore.ingestion.sources.reading import Reading
from latentstore.ingestion.sources.spool import temporary_database
from latentstore.ingestion.sources.text import MAX_LINE_CHARS, decode_text
from latentstore.storage.fanout import map_ahead
from latentstore.storage.location import ObjectInfo

_FETCHES = 32
_TEXT_ROLES = {".txt": "caption", ".json": "metadata"}
_MASK_EXTENSIONS = paths.VIDEO | paths.IMAGE | {".npy", ".npz"}


class _File(NamedTuple):
    role: str
    key: str
    size: int
    stamp: str


class _FolderClip(NamedTuple):
    item: Item
    texts: list[_File]


def classify(key: str) -> tuple[str, str]:
    """The id of the clip that a file belongs to, and the file's role in it: "" if it has none."""
    stem, extension = posixpath.splitext(key)[0], paths.extension(key)
    tag = paths.extension(stem)
    if tag in (".mask", ".labels") and extension in _MASK_EXTENSIONS:
        return stem[: -len(tag)], tag[1:]
    role = "picture" if extension in paths.IMAGE else paths.role_of(key)
    return stem, role or _TEXT_ROLES.get(extension, "")


def folder_items(
    folder: str, location: Folder, files: Iterable[ObjectInfo], chosen: Callable[[str], bool], reading: Reading
) -> Iterator[Item]:
    """An item for each `chosen` video and each `chosen` audio file with no such video, sorted by id.

    With `reading.images`, a picture that has no video of its name counts as a video.
    """
    clips = (clip for group in _groups(files, chosen, reading) for clip in _clips(folder, location, group, chosen))
    guessed, first_guess = 0, ""
    for item, guesses in _with_texts(location, clips, reading.encoding):
        guessed, first_guess = guessed + len(guesses), first_guess or "".join(guesses[:1])
        yield item
    if guessed:
        reading.notes.append(first_guess + (f" ({guessed} such files in all)" if guessed > 1 else ""))


def _groups(files: Iterable[ObjectInfo], chosen: Callable[[str], bool], reading: Reading) -> Iterator[list[_File]]:
    """The files of each clip. A listing comes in any order and may be huge, so it is sorted on disk."""
    unused: Counter[str] = Counter()
    with contextlib.closing(temporary_database()) as database:
        database.execute("CREATE TABLE files (clip BLOB, role TEXT, key BLOB, size INTEGER, stamp TEXT)")
        for info in files:
            clip, role = classify(info.key)
            row = (_encoded(paths.composed(clip)), role, _encoded(info.key), info.size, info.stamp)
            database.execute("INSERT INTO files VALUES (?, ?, ?, ?, ?)", row)
        rows = database.execute("SELECT * FROM files ORDER BY clip, key")
        for _, same in itertools.groupby(rows, lambda row: row[0]):
            group = [_File(role, key.decode(errors="surrogatepass"), size, stamp) for _, role, key, size, stamp in same]
            stills = reading.images and not any(file.role == "video" and chosen(file.key) for file in group)
            group = [
                file._replace(role="video" if stills else "") if file.role == "picture" else file for file in group
            ]
            is_clip = any(file.role in ("video", "audio") and chosen(file.key) for file in group)
            unused.update(
                paths.extension(file.key) or "no extension"
                for file in group
                if not (is_clip and file.role) and chosen(file.key)
            )
            if is_clip:
                yield group
    if unused:
        kinds = ", ".join(f"{count} {kind}" for kind, count in sorted(unused.items(), key=lambda pair: -pair[1])[:8])
        advice = (
            "; to take pictures as clips, add --images" if unused.keys() & paths.IMAGE and not reading.images else ""
        )
        reading.notes.append(f"passed over files that are neither clips nor their sidecars: {kinds}{advice}")


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _clips(folder: str, location: Folder, group: list[_File], chosen: Callable[[str], bool]) -> Iterator[_FolderClip]:
    by_role = defaultdict(list)
    for file in group:
        by_role[file.role].append(file)
    mains = [file for file in by_role["video"] if chosen(file.key)]
    roles = ["audio", "mask", "labels"] if mains else []
    all_audio = by_role["audio"]
    by_role["audio"] = [file for file in all_audio if paths.extension(file.key) == ".wav"] or all_audio
    # Several mains are several items with one id, which the spool refuses by name.
    for main in mains or [file for file in all_audio if chosen(file.key)]:
        sides = [_spelled_like(main, by_role[role]) for role in (*roles, "caption", "metadata") if by_role[role]]
        rivals = next((side for side in sides if len(side) > 1), None)
        problem = rivals and f"{' and '.join(file.key for file in rivals)} could each be its {rivals[0].role}; keep one"
        files = [main, *(side[0] for side in sides)]
        texts = [file for file in files if file.role in _TEXT_ROLES.values()]
        inputs = {file.role: Input(paths.join(folder, file.key), file.stamp) for file in files if file not in texts}
        item = Item(classify(main.key)[0], inputs, origin=location.url_of(main.key), problem=problem or None)
        yield _FolderClip(item, texts)


def _spelled_like(main: _File, sidecars: list[_File]) -> list[_File]:
    """Where names differ only in Unicode form, a sidecar in the clip's own form is the one."""
    return [file for file in sidecars if classify(file.key)[0] == classify(main.key)[0]] or sidecars


def _with_texts(
    location: Folder, clips: Iterable[_FolderClip], encoding: str | None
) -> Iterator[tuple[Item, list[str]]]:
    read = functools.partial(_read_texts, location, encoding)
    return map(read, clips) if location.local_path is not None else map_ahead(read, clips, _FETCHES, 4 * _FETCHES)


def _read_texts(location: Folder, encoding: str | None, clip: _FolderClip) -> tuple[Item, list[str]]:
    item, caption = clip.item, None
    meta: dict[str, Any] = {}
    guesses: list[str] = []
    try:
        for file in clip.texts:
            name = location.url_of(file.key)
            if file.size > MAX_LINE_CHARS:
                raise UsageError(
                    f"{name} is larger than the limit of {MAX_LINE_CHARS // 2**20} MiB; move or shorten it"
                )
            text = decode_text(location.get(file.key), name, guesses, encoding).strip()
            if file.role == "caption":
                caption = text
            elif text:
                meta = _metadata(text, name)
    except LatentStoreError as error:
        return dataclasses.replace(item, problem=item.problem or str(error)), guesses
    if isinstance(meta.get("caption"), str) and meta["caption"].strip() == (caption or meta["caption"].strip()):
        caption = meta.pop("caption").strip()
    return dataclasses.replace(item, caption=caption or None, meta=meta), guesses


def _metadata(text: str, name: str) -> dict[str, Any]:
    try:
        return parse_object(text)
    except UsageError as error:
        raise UsageError(f"{name}: {error}") from None
