"""`kind = "wav2vec"`: features of speech."""

from __future__ import annotations

from collections.abc import Iterator
from fractions import Fraction
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from latentstore.encoders.registry import make_encoder
from latentstore.encoders.settings import Wav2VecSettings
from latentstore.errors import MediaError
from latentstore.ingestion.kinds.base import (
    Producer,
    ProducerContext,
    StreamRecipe,
)
from latentstore.ingestion.kinds.encoded import EncodedSound
from latentstore.ingestion.pending_clip import WritableClip
from latentstore.ingestion.sound import ClipSound

if TYPE_CHECKING:
    from latentstore.media import Waveform

_SQUEEZE_SLACK = Fraction(1, 10)  # seconds; audio codecs fill up their last packet


class Wav2VecStream(Wav2VecSettings, StreamRecipe):
    """One row of wav2vec2's hidden states per frame. `long_sound` is what becomes of sound that outlasts the video."""

    kind: Literal["wav2vec"]
    long_sound: Literal["cut", "squeeze"] = "cut"

    def settings(self) -> Wav2VecSettings:
        return self._plain(Wav2VecSettings)

    def producer(self, context: ProducerContext) -> Producer[Any]:
        return Wav2VecProducer(self, context, make_encoder(self.kind, self.settings(), context.device))


class Wav2VecProducer(EncodedSound[Wav2VecStream]):
    def provenance(self) -> dict[str, Any]:
        about = super().provenance()
        return about | {"clip": about["clip"] | ({} if self.stream.long_sound == "cut" else {"long_sound": "squeeze"})}

    def rows(self, clip: WritableClip, wave: Waveform, sound: ClipSound) -> Iterator[np.ndarray]:
        if self.stream.long_sound == "cut":
            return super().rows(clip, wave, sound)
        fps, frames = clip.facts["fps"], clip.facts["num_frames"]
        return self.loaded().encode(self._to_squeeze(clip, sound, frames / fps), frames, fps, squeeze=True)

    def _to_squeeze(self, clip: WritableClip, sound: ClipSound, seconds: Fraction) -> Waveform:
        """All of the sound, to fit into a clip of `seconds`."""
        wave = sound.past_the_pictures(self.rate, 3 * seconds)
        assert wave is not None, "the clip has sound"
        over = Fraction(len(wave), wave.rate) - seconds
        remedy = f'trim it, or set streams.{self.name}.long_sound to "cut"'
        if over > max(seconds, _SQUEEZE_SLACK):
            raise MediaError(f"its sound is more than twice as long as its {float(seconds):.2f} s of video; {remedy}")
        if over > _SQUEEZE_SLACK:
            clip.notes.append(
                f"its sound outlasts its video by {float(over):.2f} s, so the squeezed {self.name} ends that far ahead "
                f"of the pictures; {remedy}"
            )
        return wave


KIND = Wav2VecStream
