"""The work folder: each reader's copy of the data, on disk and in the bucket, and what the sweeps found."""

from __future__ import annotations

import json
import os
import shutil
from pathlib import Path
from typing import Any

from tools.benchmark.bucket import Bucket
from tools.benchmark.cells import Cell
from tools.benchmark.data import Source
from tools.benchmark.loads import LOADS
from tools.benchmark.readers import READERS, Place


class Workspace:
    def __init__(self, root: Path, source: Source, bucket: Bucket | None) -> None:
        self._root, self.source, self._bucket = root, source, bucket
        self._file = root / "state.json"
        empty: dict[str, dict[str, Any]] = {"copies": {}, "settings": {}}
        self._state = json.loads(self._file.read_text()) if self._file.exists() else empty

    def place(self, cell: Cell, endpoint: str | None = None) -> Place:
        load = LOADS[cell.load]
        folder = self._root / "stored" / READERS[cell.reader].folder(load, cell.compressed)
        return Place(load, cell.compressed, self.source.sizes, folder, endpoint)

    def is_written(self, cell: Cell) -> bool:
        return self.place(cell).folder.name in self._state["copies"]

    def write(self, cell: Cell) -> None:
        place = self.place(cell)
        shutil.rmtree(place.folder, ignore_errors=True)
        place.folder.mkdir(parents=True)
        READERS[cell.reader].write(place, self.source)
        self._note("copies", place.folder.name, "written")

    def upload(self, cell: Cell) -> None:
        folder = self.place(cell).folder
        if self._bucket and cell.link != "local" and self._state["copies"][folder.name] != "uploaded":
            self._bucket.mirror(folder)
            self._note("copies", folder.name, "uploaded")

    def forget_copies(self, reader: str) -> None:
        """They will be written again when they are next needed."""
        names = {READERS[reader].folder(load, compressed) for load in LOADS.values() for compressed in (False, True)}
        for name in names & set(self._state["copies"]):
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
        return self._state["settings"].get(cell.name)

    def remember(self, cell: Cell, setting: dict[str, Any]) -> None:
        self._note("settings", cell.name, setting)

    def _note(self, part: str, key: str, value: Any) -> None:
        self._state[part] = {k: v for k, v in (self._state[part] | {key: value}).items() if v is not None}
        draft = self._file.with_suffix(".new")
        draft.write_text(json.dumps(self._state, indent=1))
        draft.replace(self._file)
