"""`kind = "masks"`: a mask file, or a box round the lips from labels or from a face track."""

from __future__ import annotations

import dataclasses
import re
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from latentstore.ingestion.clip_job import FACE_TRACK, Output
from latentstore.ingestion.clip_settings import MaskCovers, parse_size
from latentstore.ingestion.footage import Footage, FrameBatch, SideRows
from latentstore.ingestion.kinds.base import (
    FlippableStream,
    Producer,
    ProducerContext,
    Recipient,
    SideProducer,
)
from latentstore.ingestion.pending_clip import Flaw, PendingClip
from latentstore.ingestion.sources import Item
from latentstore.storage.location import redact

Size = Annotated[tuple[int, int], BeforeValidator(parse_size)]
ClassId = Annotated[int, Field(ge=0, strict=True)]

_CLASS_KEYS = ("face", "nose")
_LIP_KEYS = (*_CLASS_KEYS, "scale")
_FILE_KEYS = ("foreground", "background")
_CHANNELS = ("auto", "alpha", "brightness")
# Each rule by its `Output.extra`. Streams from before there was a choice have None, and their masks covered the source.
_RULES: dict[str | None, MaskCovers] = {None: "source", "auto": "auto", "frame": "frame"}


def _values(value: Any, others: str = "") -> Any:
    if isinstance(value, list | tuple) and value:
        colours = [one.lower() for one in value if isinstance(one, str) and re.fullmatch(r"#[0-9a-fA-F]{6}", one)]
        ids = [one for one in value if type(one) is int]
        if len(ids) + len(colours) == len(value):
            return (*sorted(set(ids)), *sorted(set(colours)))
    raise ValueError(f'{value!r} names no pixels; use {others}a list of ids or colours, like [1, 2] or ["#ff0000"]')


def _foreground(value: Any) -> Any:
    return value if value in _CHANNELS else _values(value, '"auto", "alpha", "brightness", or ')


class MasksStream(FlippableStream):
    """uint8 `[T, H, W]`, or a static `[H, W]`: the mask input, or lip boxes from the labels or the face track.

    `ones` is what a 1 does to a pixel when this masks a video. `size` is height and width, if not the frames'.
    `foreground` or `background` says which pixels of the mask input are 1.
    """

    kind: Literal["masks"]
    input: Literal["mask", "labels", "face"] = "mask"
    ones: Literal["keep", "hide"] = "keep"
    size: Size | None = None
    foreground: Annotated[
        Literal["auto", "alpha", "brightness"] | tuple[int | str, ...], BeforeValidator(_foreground)
    ] = "auto"
    background: Annotated[tuple[int | str, ...], BeforeValidator(_values)] | None = None
    face: ClassId = 1
    nose: ClassId = 2
    scale: Annotated[float, Field(ge=1, allow_inf_nan=False, strict=True)] = 1.2

    @model_validator(mode="after")
    def _by_input(self) -> Self:
        if self.input == "mask":
            self._refuse_unused(_LIP_KEYS, 'input = "labels"')
            if self.foreground != "auto" and self.background is not None:
                raise ValueError("foreground and background both say which pixels are 1; keep one of them")
        elif self.input == "labels" and self.face == self.nose:
            raise ValueError(f"face and nose are both class {self.face}; give each its own class id")
        else:
            self._refuse_unused(_FILE_KEYS, 'input = "mask"')
            self._refuse_unused(_CLASS_KEYS if self.input == "face" else (), 'input = "labels"')
            self._default_to("ones", "hide")
        return self

    def producer(self, context: ProducerContext) -> Producer[Any]:
        return MasksProducer(self, context)


class MasksProducer(SideProducer[MasksStream]):
    def __init__(self, stream: MasksStream, context: ProducerContext) -> None:
        super().__init__(stream, context)
        self.length_roles = ("labels",) if stream.input == "labels" else ()

    @property
    def role(self) -> str:
        return FACE_TRACK if self.stream.input == "face" else self.stream.input

    def own_provenance(self) -> dict[str, Any]:
        own = super().own_provenance()
        unused = [key for key in _FILE_KEYS if own["settings"][key] in ("auto", None)]
        unused += {"mask": _LIP_KEYS, "labels": (), "face": _CLASS_KEYS}[self.stream.input]
        return own | {"settings": {key: value for key, value in own["settings"].items() if key not in unused}}

    def storage(self) -> dict[str, Any]:
        return super().storage() | {"attrs": {"ones": self.stream.ones}}

    def open(self, clip: PendingClip, footage: Footage, any_length: bool) -> SideRows:
        stream = self.stream
        if self.role == "mask":
            return self._masks(footage, self._covers(clip.item))
        if self.role == FACE_TRACK:
            return footage.mouth_masks(stream.size, stream.scale)
        return footage.lip_masks(stream.size, stream.face, stream.nose, stream.scale)

    def amend(self, output: Output, item: Item) -> Output:
        if self.role != "mask":
            return output
        extra = next(extra for extra, covers in _RULES.items() if covers == self._covers(item))
        return dataclasses.replace(output, extra=extra, alike=tuple(other for other in _RULES if other != extra))

    def reads_alike(self, clip: PendingClip, footage: Footage, earlier: Any) -> bool:
        was, now = self._masks(footage, _RULES[earlier]), self.open(clip, footage, False)
        return all(clip.decoded(np.array_equal(was.take(1), now.take(1)) for _ in range(now.num_frames or 1)))

    def inspector(self, clip: PendingClip, footage: Footage) -> Recipient:
        return _BlankCheck(clip, self, footage.picture_box(self.stream.size))

    def keep(self, batch: FrameBatch) -> np.ndarray:
        """The batch's masks, with 0 wherever they hide a pixel."""
        values = batch.side(self.name)
        return values if self.stream.ones == "keep" else 1 - values

    def _masks(self, footage: Footage, covers: MaskCovers) -> SideRows:
        from latentstore.media import MaskRule  # A run with nothing to do loads no decoder.

        stream = self.stream
        return footage.masks(stream.size, covers, MaskRule(stream.foreground, stream.background, self.name))

    def _covers(self, item: Item) -> MaskCovers:
        """The recipe's mask is known by its path, since a list of failed clips names it as each clip's own."""
        ours, given = self.context.clip.mask, item.inputs.get("mask")
        return self.context.clip.mask_covers if ours and given and given.url in (ours, redact(ours)) else "source"


class _BlankCheck:
    """Names a mask that hides nothing, or everything, in all of a clip's frames. Padding does not count."""

    def __init__(self, clip: PendingClip, masks: MasksProducer, box: tuple[int, int, int, int]) -> None:
        self._clip, self._masks, self._box = clip, masks, box
        self._values: set[int] = set()

    def push(self, batch: FrameBatch) -> None:
        if len(self._values) < 2:
            x, y, width, height = self._box
            picture = batch.side(self._masks.name)[..., y : y + height, x : x + width]
            self._values |= {int(picture.min()), int(picture.max())}

    def finish(self) -> None:
        if len(self._values) == 1:
            (value,), ones = self._values, self._masks.stream.ones
            flaw = Flaw(
                self._clip.label(self._masks.role),
                "hides nothing" if bool(value) == (ones == "keep") else "hides everything",
                f'being {value} all over the picture with ones = "{ones}"; '
                "check the file, and where the crop falls on it",
            )
            self._clip.flaws.setdefault(flaw, []).append(self._masks.name)


KIND = MasksStream
