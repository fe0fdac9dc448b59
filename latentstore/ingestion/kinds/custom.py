"""`kind = "package.module:Class"`: an encoder of the user's own."""

from __future__ import annotations

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict

from latentstore.encoders.registry import make_encoder
from latentstore.errors import UsageError
from latentstore.ingestion.kinds.base import (
    Producer,
    ProducerContext,
    StreamRecipe,
)
from latentstore.ingestion.kinds.encoded import EncodedPictures, EncodedRows, EncodedSound, EncodedText

CUSTOM_KIND = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*:[^\W\d]\w*(\.[^\W\d]\w*)*")
_FED: dict[str, Any] = {"frames": EncodedPictures, "audio": EncodedSound, "text": EncodedText, "streams": EncodedRows}


def _names(value: Any) -> tuple[str, ...]:
    names = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not names or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise ValueError(f'{value!r} names no streams; give a name, like "latents", or a list of distinct ones')
    return names


class CustomStream(StreamRecipe):
    """Reading the recipe does not import the class."""

    model_config = ConfigDict(frozen=True, extra="allow")

    made_from: Annotated[tuple[str, ...], BeforeValidator(_names)] = ()

    @property
    def needs(self) -> tuple[str, ...]:
        return self.made_from

    @property
    def needs_stored_rows(self) -> bool:
        return bool(self.made_from)

    @property
    def options(self) -> dict[str, Any]:
        """The table's other keys, unchecked."""
        return dict(self.model_extra or {})

    def producer(self, context: ProducerContext) -> Producer[Any]:
        encoder = make_encoder(self.kind, self.options, context.device)
        if encoder.takes == "streams" and not self.made_from:
            raise UsageError(f'{self.kind!r} is a StreamEncoder; name its input, as in made_from = "latents"')
        if encoder.takes != "streams" and self.made_from:
            raise UsageError(f"{self.kind!r} takes {encoder.takes}; remove made_from, or subclass StreamEncoder")
        return _FED[encoder.takes](self, context, encoder)
