"""Producers around an `Encoder`, one for each thing that it may take."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from fractions import Fraction
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from latentstore.encoders.base import Encoder, EncoderPass, Rows
from latentstore.errors import MediaError, ModelError
from latentstore.ingestion.clip_job import CAPTION, Output
from latentstore.ingestion.footage import FrameBatch
from latentstore.ingestion.kinds.base import (
    Extent,
    PictureProducer,
    Producer,
    ProducerContext,
    Recipient,
    RowWriter,
    SoundProducer,
    StreamRecipe,
    TextProducer,
)
from latentstore.ingestion.kinds.dependent import DependentProducer
from latentstore.ingestion.pending_clip import StopRun, WritableClip
from latentstore.ingestion.recipe_errors import about_stream
from latentstore.ingestion.sound import ClipSound
from latentstore.ingestion.sources import Item
from latentstore.timeline import Rate

if TYPE_CHECKING:
    from latentstore.media import Waveform

R = TypeVar("R", bound=StreamRecipe)


class Encoded(Producer[R]):
    def __init__(self, stream: R, context: ProducerContext, encoder: Encoder) -> None:
        super().__init__(stream, context)
        self.encoder: Any = encoder
        self.uses_model = getattr(stream, "model", None) != "dct"

    def own_provenance(self) -> dict[str, Any]:
        return self.encoder.provenance()

    def estimate_bytes(self, extent: Extent) -> float:
        return self.encoder.estimate_bytes(extent.num_frames, extent.fps, extent.size)

    def loaded(self) -> Any:
        try:
            self.encoder.load()
        except ModelError as error:
            raise StopRun(about_stream(error, self.name)) from error
        return self.encoder


class EncodedPictures(Encoded[R], PictureProducer[R]):
    @property
    def mask_maker(self) -> EncodedPictures[Any] | None:
        """The stream whose rows, as a model makes them, take the place of `keep`."""
        return None

    @property
    def pass_name(self) -> str:
        """Streams that agree on this get their rows from one pass through the model."""
        return self.name

    def start(self, clip: WritableClip, fps: Fraction, shared: dict[str, Any]) -> Recipient:
        return _EncodingWriter(clip, self, _SharedPass.of(self, fps, shared))

    def pixels(self, batch: FrameBatch) -> np.ndarray:
        return batch.pixels

    def keep(self, batch: FrameBatch) -> np.ndarray | None:
        """A 0/1 mask `[n, H, W]` or `[H, W]`, in which 0 hides a pixel from the encoder."""
        return None

    def own_values(self, values: np.ndarray) -> np.ndarray:
        """What this stream holds of the pass's rows."""
        return values


class _SharedPass:
    """An encoder's pass over one clip. All who use it push each batch, and finish it; the first does the work."""

    def __init__(self, producer: EncodedPictures[Any], encoding: EncoderPass, masks: _SharedPass | None) -> None:
        self._producer, self.encoding, self._masks = producer, encoding, masks
        self._unmasked: deque[np.ndarray] = deque()  # frames whose masks are still to come
        self._latest: FrameBatch | None = None
        self._rows: list[Rows] = []
        self._finished = False

    @classmethod
    def of(cls, producer: EncodedPictures[Any], fps: Fraction, shared: dict[str, Any]) -> _SharedPass:
        if (name := producer.pass_name) not in shared:
            masks = cls.of(producer.mask_maker, fps, shared) if producer.mask_maker else None
            shared[name] = cls(producer, producer.loaded().start(fps), masks)
        return shared[name]

    def push(self, batch: FrameBatch) -> list[Rows]:
        if batch is not self._latest:
            self._latest, pixels = batch, self._producer.pixels(batch)
            if self._masks:
                self._unmasked.extend(pixels)
                self._rows = self._under(self._masks.push(batch))
            else:
                self._rows = self._encode(pixels, self._producer.keep(batch))
        return self._rows

    def finish(self) -> list[Rows]:
        if not self._finished:
            self._finished = True
            self._rows = (self._under(self._masks.finish()) if self._masks else []) + self.encoding.finish()
        return self._rows

    def _under(self, masks: list[Rows]) -> list[Rows]:
        rows = []
        for _, keep in masks:
            pixels = np.stack([self._unmasked.popleft() for _ in keep])
            if keep.shape != pixels.shape[:3]:
                raise MediaError(
                    f"the mask of stream {self._producer.name!r} has rows of {list(keep.shape[1:])}, but its frames "
                    f"are {list(pixels.shape[1:3])}; have `encode` return [n, height, width] for the frames it is given"
                )
            rows += self._encode(pixels, keep)
        return rows

    def _encode(self, pixels: np.ndarray, keep: np.ndarray | None) -> list[Rows]:
        oriented = self._producer.oriented
        return self.encoding.push(oriented(pixels, 2), None if keep is None else oriented(keep, -1))


class _EncodingWriter(RowWriter):
    def __init__(self, clip: WritableClip, producer: EncodedPictures[Any], shared: _SharedPass) -> None:
        super().__init__(clip, producer)
        self._own, self._pass = producer.own_values, shared

    def push(self, batch: FrameBatch) -> None:
        for part, values in self._pass.push(batch):
            self.append(self._own(values), part)

    def finish(self) -> None:
        rows, timing = self._pass.finish(), self._pass.encoding.timing
        if timing.static:
            self.clip.static(self.producer.name, rows[0].values, **self.producer.storage())
            return
        for part, values in rows:
            self.append(self._own(values), part)
        self.sink.timing = timing


class EncodedSound(Encoded[R], SoundProducer[R]):
    """One row for each frame, unless the encoder has a rate of its own."""

    @property
    def rate(self) -> int:
        return self.encoder.rate

    def write(self, clip: WritableClip, wave: Waveform, sound: ClipSound) -> None:
        fps, frames = clip.facts["fps"], clip.facts["num_frames"]
        if sound.has_pictures or self.encoder.timing.hz:
            sink, blocks = clip.open(self.name, self.encoder.timing, **self.storage()), self.rows(clip, wave, sound)
        elif rate := self.context.clip.fps:
            # With no frames to follow, the rows come at the rate that the recipe gives other clips.
            sink = clip.open(self.name, Rate(rate), **self.storage())
            blocks = self.loaded().encode(wave, math.ceil(frames * rate / fps), rate)
        else:
            clip.lacks[self.name] = "no video, and no fps in the recipe"
            return
        for block in blocks:
            sink.append(np.ascontiguousarray(block))

    def rows(self, clip: WritableClip, wave: Waveform, sound: ClipSound) -> Iterator[np.ndarray]:
        return self.loaded().encode(wave, clip.facts["num_frames"], clip.facts["fps"])


class EncodedRows(Encoded[R], DependentProducer[R]):
    def __init__(self, stream: R, context: ProducerContext, encoder: Encoder) -> None:
        super().__init__(stream, context, encoder)
        self.batch, self.pool = self.encoder.batch, self.encoder.pool

    def encode(self, *rows: np.ndarray) -> np.ndarray:
        return self.loaded().encode(*rows)


class EncodedText(Encoded[R], TextProducer[R]):
    """Of the caption, unless `output` gives another text as its `extra`."""

    def output(self, item: Item) -> Output | str:
        if (prompt := getattr(self.stream, "prompt", None)) is not None:
            return Output(extra=prompt, shared=True)
        return "no caption" if item.caption is None else Output((CAPTION,), shared=True)

    def write(self, clip: WritableClip) -> None:
        text = clip.outputs[self.name].extra
        values, tokens = self.loaded().encode(clip.item.caption if text is None else text)
        clip.static(self.name, values, padded=True, tokens=tokens, **self.storage())
