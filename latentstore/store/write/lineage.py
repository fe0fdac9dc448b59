"""Which of a clip's streams an update leaves out of date."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from latentstore.format.provenance import digest
from latentstore.format.records import ClipRecord, StreamRecord
from latentstore.store.made_from import made_from
from latentstore.store.write.inferred_facts import is_picture, is_sound

CAPTION = "caption"
_TEXT = re.compile("text|prompt|caption|t5", re.IGNORECASE)
_SOUND = re.compile("audio|sound|speech|wav|whisper|hubert|(?<![a-z])mel", re.IGNORECASE)


def made_from_old_caption(
    base: ClipRecord, meta: Mapping[str, Any], kept: Sequence[StreamRecord]
) -> list[StreamRecord]:
    """The streams that ingest is known to have made from another caption than the one in `meta`."""
    seen = base.sources.get("inputs", {}).get(CAPTION)
    if not seen or not _recaptions(base, meta) or seen[1] == digest(meta[CAPTION]):
        return []
    # As ingest records it. A stream that has been written since has another digest.
    inputs = digest([{CAPTION: seen[1]}, None])
    return [stream for stream in kept if stream.inputs == inputs]


def column_of(provenance: Mapping[str, Any]) -> str | None:
    """The metadata key, other than the caption, whose text ingest makes such a stream from."""
    column = provenance.get("column")
    return column if provenance.get("kind") == "text" and isinstance(column, str) else None


def is_of_other_text(stream: StreamRecord, meta: Mapping[str, Any]) -> bool:
    """Whether it was made from a column, and from something else than `meta`, a clip's whole metadata, has there."""
    column = column_of(stream.provenance)
    return bool(column and stream.inputs and stream.inputs != digest([{}, meta.get(column)]))


def values_digest(streams: Sequence[StreamRecord]) -> str:
    """The `inputs` of a stream that depends on these. It changes whenever their values may have."""

    def one(stream: StreamRecord) -> list[str | None]:
        sizes = hashlib.sha256(b"".join(array.sizes.tobytes() for array in stream.arrays.values())).hexdigest()
        return [stream.encoder, stream.content or stream.inputs or stream.group, sizes]

    return digest([one(stream) for stream in streams])


def without_outdated_dependents(
    before: Sequence[StreamRecord], kept: Sequence[StreamRecord], written: Collection[str]
) -> list[StreamRecord]:
    """Of a clip's streams `before` a write, those `kept`, less those that depend on one that goes or is `written`.

    One that is being replaced in the same write stays for as long as its own sources do.
    """
    while True:
        gone = {(stream.name, stream.encoder) for stream in before if stream not in kept}
        outdated = [
            stream
            for stream in kept
            for name, encoder in made_from(stream.provenance)
            if (name, encoder) in gone or (name in written and stream.name not in written)
        ]
        if not outdated:
            return list(kept)
        kept = [stream for stream in kept if stream not in outdated]


def sources_after(base: ClipRecord, meta: Mapping[str, Any]) -> Mapping[str, Any]:
    """Ingest's fingerprints with the new caption's, so that it notices when its own source says otherwise."""
    inputs = base.sources.get("inputs", {})
    if CAPTION not in inputs or not _recaptions(base, meta):
        return base.sources
    return {**base.sources, "inputs": {**inputs, CAPTION: ["", digest(meta[CAPTION])]}}


def in_doubt(
    base: ClipRecord, meta: Mapping[str, Any], written: Collection[str], kept: Sequence[StreamRecord]
) -> dict[str, list[str]]:
    """For each thing that the update changes, the kept streams that look as if they were made from it."""
    changed = {f"stream {old.name!r}": _shows(old, base) for old in base.streams if old.name in written}
    if _recaptions(base, meta) and base.meta.get(CAPTION) is not None:
        changed["the caption"] = CAPTION
    others = [stream for stream in kept if stream.name not in written and not _shows(stream, base)]
    found = {
        what: sorted({stream.name for stream in others if medium in _media(stream, base)})
        for what, medium in changed.items()
    }
    return {what: names for what, names in found.items() if names}


def _recaptions(base: ClipRecord, meta: Mapping[str, Any]) -> bool:
    return CAPTION in meta and meta[CAPTION] != base.meta.get(CAPTION)


def _shows(stream: StreamRecord, clip: ClipRecord) -> str | None:
    """The medium that a stream holds as it is, if it does."""
    spec = stream.spec
    plane = spec.dtype in ("bool", "uint8") and len(spec.dims) <= 3 and "mask" in stream.name.lower()
    if plane or stream.provenance.get("kind") == "masks":
        return "masks"
    if is_picture(spec.timing, spec.dtype, spec.row_shape):
        return "pictures"
    return "sound" if is_sound(spec.timing, spec.dtype, spec.row_shape, clip.fps) else None


def _media(stream: StreamRecord, clip: ClipRecord) -> set[str]:
    """What a stream was probably made from: by its recipe's provenance, else by its timing and name."""
    spec, name, provenance = stream.spec, stream.name.lower(), stream.provenance
    needs, timeline = clip.sources.get("needs", {}).get(stream.name), provenance.get("clip")
    if needs == [] or provenance.get("kind") == "labels":  # A fixed prompt, a column, or a file of its own.
        return set()
    if needs and isinstance(timeline, Mapping):
        return {"pictures" if "size" in timeline else "sound"} | ({"masks"} if "mask" in provenance else set())
    if _SOUND.search(name):
        return {"sound"}
    if "latent" in name or spec.timing.latent:
        return {"pictures"} | ({"masks"} if "mask" in name else set())
    text = spec.static and (spec.padded or _TEXT.search(name) or CAPTION in (needs or ()))
    return {CAPTION} if text else set()
