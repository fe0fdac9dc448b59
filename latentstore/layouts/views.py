"""What the layouts' dataset classes have in common."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from latentstore.errors import UsageError
from latentstore.format.rows import meta_column
from latentstore.store.internals import catalog_of
from latentstore.store.names import choices
from latentstore.store.store import Store

# `WindowDataset`'s options that choose clips and windows. Its others would change the sample that a layout promises.
_GENERAL = (
    *("where", "seed", "sampling", "hop", "split", "val_fraction", "split_by", "weights", "epoch_size", "exclude"),
    *("ids", "meta", "transform", "on_error", "max_skips"),
)


def general_options(dataset: object, options: Mapping[str, Any]) -> Mapping[str, Any]:
    """`options`, if a layout can pass them all on to `WindowDataset`."""
    for name in options:
        if name not in _GENERAL:
            own = type(dataset).__init__.__kwdefaults__ or {}
            raise UsageError(f"{type(dataset).__name__} has no option {name!r}; {choices(name, [*own, *_GENERAL])}")
    return options


def general_keys(sample: Mapping[str, Any]) -> dict[str, Any]:
    """The part of a sample that says where it came from."""
    return {key: sample[key] for key in ("clip_id", "start", "meta", "store") if key in sample}


def meta_values(store: Store, key: str) -> pa.ChunkedArray:
    """A metadata key by clip position, null where a clip lacks it. Unlike `clip.meta`, it costs no request per clip."""
    if key not in catalog_of(store).schema.columns:
        return pa.chunked_array([pa.nulls(len(store))])
    return catalog_of(store).column(meta_column(key))


def meta_value(store: Store, key: str, position: int) -> Any:
    return meta_values(store, key)[position].as_py() if key in catalog_of(store).schema.columns else None
