"""`kind = "waveform"`: the sound itself."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, PlainSerializer

from latentstore.ingestion.clip_settings import is_source
from latentstore.ingestion.kinds.base import (
    Extent,
    Producer,
    ProducerContext,
    SoundProducer,
    StreamRecipe,
)
from latentstore.ingestion.pending_clip import WritableClip
from latentstore.ingestion.sound import ClipSound
from latentstore.timeline import Rate

if TYPE_CHECKING:
    from latentstore.media import Waveform

_USUAL_SOURCE_RATE = 48_000


def _sample_rate(value: Any) -> int | None:
    if is_source(value):
        return None
    if type(value) is not int or not 1000 <= value <= 768_000:
        raise ValueError(f'{value!r} is not a sample rate; use a whole number of Hz from 1000 to 768000, or "source"')
    return value


class WaveformStream(StreamRecipe):
    """float32 mono at `rate` Hz; None keeps the source's rate."""

    kind: Literal["waveform"]
    rate: Annotated[int | None, BeforeValidator(_sample_rate), PlainSerializer(lambda hz: hz or "source")] = 16_000

    def producer(self, context: ProducerContext) -> Producer[Any]:
        return WaveformProducer(self, context)


class WaveformProducer(SoundProducer[WaveformStream]):
    sets_clock = True

    @property
    def rate(self) -> int | None:
        return self.stream.rate

    def estimate_bytes(self, extent: Extent) -> float:
        return float(4 * extent.seconds * (self.rate or _USUAL_SOURCE_RATE))

    def write(self, clip: WritableClip, wave: Waveform, sound: ClipSound) -> None:
        sink = clip.open(self.name, Rate(wave.rate), **self.storage())
        for block in wave.blocks(max(1, math.floor(clip.facts["num_frames"] * wave.rate / clip.facts["fps"]))):
            sink.append(np.ascontiguousarray(block))


KIND = WaveformStream
