"""The work folder: each reader's copy of the data, on disk and in the bucket, and what the sweeps found."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tools.benchmark.bucket import Bucket
from tools.benchmark.cells import Cell
from tools.benchmark.data import Source
from tools.benchmark.fidelity import jpeg_quality
from tools.benchmark.loads import FOOTAGE, LOADS, Load
from tools.benchmark.readers import BASELINE, READERS, Place
from tools.benchmark.readers.ours import PEERS_MATCH, trial_psnr
from tools.benchmark.worker import Worker


class Workspace:
    """`baseline` is the folder of an earlier commit's package."""

    def __init__(
        self, root: Path, source: Source, bucket: Bucket | None, baseline: Path | None, device: str | None
    ) -> None:
        self._device = device
        self._root, self.source, self._bucket, self._baseline = root, source, bucket, baseline
        self._file = root / "state.json"
        empty: dict[str, dict[str, Any]] = {"copies": {}, "settings": {}, "psnr": {}, "jpeg": {}}
        self._state = json.loads(self._file.read_text()) if self._file.exists() else empty

    def place(self, cell: Cell, endpoint: str | None = None) -> Place:
        load, reader, source = LOADS[cell.load], READERS[cell.reader], self.source
        folder = self._root / "stored" / _folder(cell.reader, load, cell.compressed, source.footage)
        quality = self._jpeg_quality(load) if reader.stores_jpeg and load.pixels and cell.compressed else None
        return Place(load, cell.compressed, source.sizes, source.footage, quality, folder, endpoint, self._device)

    def code(self, cell: Cell) -> Path | None:
        """Where the cell's latentstore comes from, unless it is this one."""
        return self._baseline if cell.reader == BASELINE else None

    def copy(self, cell: Cell) -> dict[str, Any] | None:
        """What is known of the cell's data, if it has been written, and in the way that it would be now."""
        copy = self._state["copies"].get(self.place(cell).folder.name)
        return copy if copy and copy["recipe"] == self._recipe(cell) else None

    def write(self, cell: Cell) -> None:
        place = self.place(cell)
        self._note("copies", place.folder.name, None)
        shutil.rmtree(place.folder, ignore_errors=True)
        place.folder.mkdir(parents=True)
        if code := self.code(cell):
            with contextlib.closing(Worker(code)) as worker:
                psnr = worker.call("write_copy", cell.reader, place, self.source, patience=None)
        else:
            psnr = READERS[cell.reader].make_copy(place, self.source)
        self._note("copies", place.folder.name, {"recipe": self._recipe(cell), "psnr_db": psnr, "uploaded": False})

    def upload(self, cell: Cell) -> None:
        folder = self.place(cell).folder
        copy = self._state["copies"][folder.name]
        if self._bucket and cell.link != "local" and not copy["uploaded"]:
            self._bucket.mirror(folder)
            self._note("copies", folder.name, copy | {"uploaded": True})

    def forget_copies(self, reader: str) -> None:
        """They will be written again when they are next needed."""
        for load in LOADS.values():
            for name in {_folder(reader, load, compressed, kind) for compressed in (False, True) for kind in FOOTAGE}:
                self._note("copies", name, None)

    def warm(self, cell: Cell) -> None:
        """Bring the cell's files into the page cache, so that no reader waits for the disk."""
        folder = self.place(cell).folder
        if self._bucket and cell.link != "local":
            folder = self._bucket.folder / folder.name
        with open(os.devnull, "wb") as nowhere:
            for path in filter(Path.is_file, folder.rglob("*")):
                with path.open("rb") as file:
                    while os.sendfile(nowhere.fileno(), file.fileno(), None, 1 << 30):
                        pass

    def setting(self, cell: Cell) -> dict[str, Any] | None:
        return self._state["settings"].get(f"{cell.name} {self.source.footage}")

    def remember(self, cell: Cell, setting: dict[str, Any]) -> None:
        self._note("settings", f"{cell.name} {self.source.footage}", setting)

    def _recipe(self, cell: Cell) -> str:
        code = self.code(cell)
        return code.name if code else READERS[cell.reader].recipe(self.place(cell))

    def _jpeg_quality(self, load: Load) -> int:
        return self._once("jpeg", jpeg_quality, self._once("psnr", trial_psnr, PEERS_MATCH[load.name]))

    def _once(self, part: str, find: Callable[[Source, Any], Any], argument: Any) -> Any:
        if (key := f"{self.source.footage} {argument}") not in self._state[part]:
            self._note(part, key, find(self.source, argument))
        return self._state[part][key]

    def _note(self, part: str, key: str, value: Any) -> None:
        self._state[part] = {k: v for k, v in (self._state[part] | {key: value}).items() if v is not None}
        draft = self._file.with_suffix(".new")
        draft.write_text(json.dumps(self._state, indent=1))
        draft.replace(self._file)


def _folder(reader: str, load: Load, compressed: bool, footage: str) -> str:
    return READERS[reader].folder(load, compressed) + (f"-{footage}" if load.pixels else "")
