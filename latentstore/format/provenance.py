"""Digests: what identifies an input, an array and an encoder."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from latentstore.format.dtypes import byte_view

# Descriptions for people. They can be reworded without making the encoder another one.
_DESCRIPTIONS = ("exact", "note")


def compact_json(value: Any, sort_keys: bool = False) -> str:
    return json.dumps(value, separators=(",", ":"), sort_keys=sort_keys, allow_nan=False)


def digest(value: Any) -> str:
    """128 bits of SHA-256 over a JSON value, in hex."""
    return hashlib.sha256(compact_json(value, sort_keys=True).encode()).hexdigest()[:32]


def array_digest(values: np.ndarray, context: Any) -> str:
    """A digest of an array's bits, and of a JSON value that says how to read them."""
    return digest([context, values.dtype.name, values.shape, hashlib.sha256(byte_view(values).data).hexdigest()])


def encoder_id(provenance: Mapping[str, Any]) -> str:
    """Equal for two provenances exactly when their streams may share a name.

    A model with a weights digest is known by that alone, so a renamed or moved copy is the same encoder.
    """
    identity = {key: value for key, value in provenance.items() if key not in _DESCRIPTIONS}
    model = identity.get("model")
    if isinstance(model, Mapping) and model.get("weights"):
        identity["model"] = model["weights"]
    return digest(identity)[:16]


def differences(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "") -> list[str]:
    """Where two provenances differ, as `settings.crf: 12 -> 18`."""
    found = []
    for key in sorted({*old, *new} - set(() if prefix else _DESCRIPTIONS)):
        before, after = old.get(key), new.get(key)
        if isinstance(before, Mapping) and isinstance(after, Mapping):
            found += differences(before, after, f"{prefix}{key}.")
        elif digest(before) != digest(after):  # As `encoder_id` sees them: 25 is not 25.0.
            found.append(f"{prefix}{key}: {before!r} -> {after!r}")
        elif (key in old) != (key in new):
            found.append(f"{prefix}{key}: {'None -> unset' if key in old else 'unset -> None'}")
    return found
