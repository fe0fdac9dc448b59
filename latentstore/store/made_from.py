"""What a stream that was derived from other stored streams says of that, in its attributes and its provenance."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

# In attributes, the names of those streams. In the provenance of a *dependent* stream, which is made from their stored
# rows whatever the run's source, the name and the encoder of each.
MADE_FROM = "made_from"
LOSSY_SOURCE = "lossy_source"  # the lossy codec that their frames had been through, if any


def made_from(provenance: Mapping[str, Any]) -> tuple[tuple[str, str], ...]:
    """The name and encoder of each stream that a dependent one needs. Provenance from `Writer` may have any form."""
    pairs = provenance.get(MADE_FROM)
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        return ()
    return tuple((str(name), str(encoder)) for name, encoder in pairs)


def with_lossy_note(provenance: Mapping[str, Any], codec: str) -> dict[str, Any]:
    """A note is no part of an encoder's identity, so clips from files may share the stream."""
    note, earlier = (
        f"clips that were derived from stored frames saw them lossy ({codec})",
        str(provenance.get("note", "")),
    )
    return {**provenance, "note": earlier if note in earlier else "; ".join(filter(None, (earlier.rstrip("."), note)))}
