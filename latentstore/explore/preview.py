"""`clip.show()`: a window as a contact sheet or a movie."""

from __future__ import annotations

import base64
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from latentstore.errors import UsageError
from latentstore.explore.files import output_path, write_whole
from latentstore.explore.latents import choose_vaes
from latentstore.explore.panels import has_pictures, make_panels
from latentstore.explore.roles import role_of
from latentstore.explore.sheet import draw_sheet
from latentstore.explore.tracks import make_track
from latentstore.explore.window import ShownWindow
from latentstore.storage.fanout import fan_out
from latentstore.storage.sizes import format_size
from latentstore.store.clip import Clip
from latentstore.store.internals import records_of


@dataclass(frozen=True)
class Preview:
    """The bytes of a PNG or an MP4. As the last value of a Jupyter cell, it shows itself."""

    data: bytes
    suffix: str  # ".png" or ".mp4"

    def save(self, path: str | os.PathLike[str]) -> Path:
        write_whole(target := output_path(path, (self.suffix,)), self.data)
        return target

    def __repr__(self) -> str:
        return f"<Preview: {format_size(len(self.data))}; keep it with .save('window{self.suffix}')>"

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        text = base64.b64encode(self.data).decode()
        if self.suffix == ".png":
            return {"image/png": text}
        return {"text/html": f'<video controls loop style="max-width:100%" src="data:video/mp4;base64,{text}"></video>'}


def show(
    clip: Clip,
    start: int,
    length: int | None,
    streams: str | Iterable[str] | None,
    *,
    video: bool,
    vae: str | os.PathLike[str] | None,
    decode: bool,
    device: str,
) -> Preview:
    """See `Clip.show`."""
    window, records = ShownWindow.of(clip, start, length), records_of(clip, streams)
    if vae is not None and not decode:
        raise UsageError("a VAE was given, but decoding is turned off; drop one of the two")
    roles = {record.name: role_of(record) for record in records}
    left_out = [name for name, role in roles.items() if role == "other"]
    if len(left_out) == len(records):
        raise UsageError(
            f"clip {clip.id!r}: nothing in {list(roles)} is a picture or changes with time; "
            "choose other streams, or look at these with clip.to_xarray()"
        )
    pictured = [record for record in records if has_pictures(record)]
    vaes = choose_vaes([r for r in pictured if roles[r.name] == "latents"], vae, device) if decode else {}
    timed = [record for record in records if record not in pictured and record.name not in left_out]
    tracks = fan_out(lambda r: make_track(window, r), sorted(timed, key=lambda r: roles[r.name] != "waveform"))
    panels = make_panels(window, pictured, vaes)
    if not video:
        return Preview(draw_sheet(window, panels, tracks, left_out), ".png")
    from latentstore.explore.movie import draw_movie

    return Preview(draw_movie(window, panels, tracks), ".mp4")
