"""`kind = "vae"`: the latents of the pictures, or of the pictures under a mask."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, Self

import numpy as np
from pydantic import StrictBool, model_validator

from latentstore.encoders.settings import VaeSettings
from latentstore.encoders.vae import VaeEncoder
from latentstore.errors import UsageError
from latentstore.format.provenance import digest
from latentstore.ingestion.clip_settings import ClipSettings, SizeOrSizes
from latentstore.ingestion.footage import FrameBatch
from latentstore.ingestion.kinds.base import Extent, FlippableStream, Producer, ProducerContext, StreamRecipe
from latentstore.ingestion.kinds.custom import CustomStream
from latentstore.ingestion.kinds.encoded import EncodedPictures
from latentstore.ingestion.kinds.masks import MasksProducer, MasksStream
from latentstore.ingestion.recipe_errors import suggest


class VaeStream(VaeSettings, FlippableStream):
    """Latents `[t, C, h, w]`, or with `logvar` their log-variances. A `size` takes the place of the recipe's."""

    kind: Literal["vae"]
    logvar: StrictBool = False
    size: SizeOrSizes = None

    @model_validator(mode="after")
    def _by_mode(self) -> Self:
        if self.mode == "segments":
            self._refuse_unused(("phases",), 'mode = "continuous"')
        elif not self.condition:
            self._refuse_unused(("length",) if self.hop == self.length else ("length", "hop"), 'mode = "segments"')
        elif not self.heads:
            raise ValueError("heads has no effect on a condition, whose windows are all encoded afresh; remove it")
        if self.logvar and self.model == "dct":
            raise ValueError("logvar needs a VAE, and dct has no variance; name another model, or remove this stream")
        return self

    def settings(self) -> VaeSettings:
        return self._plain(VaeSettings)

    @property
    def needs(self) -> tuple[str, ...]:
        return () if self.mask is None else (self.mask,)

    def framed(self, clip: ClipSettings) -> ClipSettings:
        return clip.model_copy(update={"size": self.size}) if "size" in self.model_fields_set else clip

    def check(self, name: str, clip: ClipSettings, streams: Mapping[str, StreamRecipe]) -> None:
        if self.mask is None:
            return
        masks = {other: each for other, each in streams.items() if isinstance(each, MasksStream | CustomStream)}
        where, mask = f"streams.{name}.mask = {self.mask!r}", masks.get(self.mask)
        if mask is None:
            advice = suggest(self.mask, masks) if masks else 'add one with kind = "masks", or remove this stream'
            raise ValueError(f"{where} names no masks stream; {advice}")
        if isinstance(mask, CustomStream):
            return
        if mask.size is not None and (mask.size,) != self.framed(clip).sizes:
            raise ValueError(f"{where} has a size of its own; name a masks stream of the frames' size")
        if mask.flip and not self.flip:
            raise ValueError(f"{where} is flipped, but these frames are not; set flip = true here too")

    def producer(self, context: ProducerContext) -> Producer[Any]:
        if not all(isinstance(mask, MasksProducer | EncodedPictures) for mask in context.needed.values()):
            raise UsageError(f"mask = {self.mask!r} is not made from frames; name a subclass of FrameEncoder")
        return VaeProducer(self, context, VaeEncoder(self.settings(), context.device, with_logvar=True))


class VaeProducer(EncodedPictures[VaeStream]):
    @property
    def _masks(self) -> MasksProducer | None:
        return next((side for side in self.sides if isinstance(side, MasksProducer)), None)

    @property
    def mask_maker(self) -> EncodedPictures[Any] | None:
        return next((mask for mask in self.context.needed.values() if isinstance(mask, EncodedPictures)), None)

    def provenance(self) -> dict[str, Any]:
        return self._pass_provenance() | ({"logvar": True} if self.stream.logvar else {})

    @property
    def pass_name(self) -> str:
        return "/" + digest(self._pass_provenance())  # No stream has such a name.

    def _pass_provenance(self) -> dict[str, Any]:
        about = super().provenance()
        if self.mask_maker:
            return about | {"mask": self.mask_maker.own_provenance()}
        return about | ({"mask": self._masks.own_provenance()["settings"]} if self._masks else {})

    def storage(self) -> dict[str, Any]:
        return super().storage() | {"dims": ("time", "channel", "y", "x")}

    def estimate_bytes(self, extent: Extent) -> float:
        """Of several sizes of its own, it counts the one nearest in shape to the frames."""
        shape = extent.size[0] / max(1, extent.size[1])
        size = min(self.context.clip.sizes, key=lambda size: abs(size[0] / size[1] - shape), default=extent.size)
        own = "size" in self.stream.model_fields_set and extent.pixels
        return super().estimate_bytes(extent._replace(size=size) if own else extent)

    def estimate_arrays(self) -> int:
        passes = self.stream.mode == "continuous" and not self.stream.condition
        return self.stream.phases + self.stream.heads if passes else 1

    def keep(self, batch: FrameBatch) -> np.ndarray | None:
        return self._masks.keep(batch) if self._masks else None

    def own_values(self, values: np.ndarray) -> np.ndarray:
        channels = self.encoder.geometry.channels
        return values[:, channels:] if self.stream.logvar else values[:, :channels]


KIND = VaeStream
