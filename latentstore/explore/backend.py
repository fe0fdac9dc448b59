"""`xarray.open_dataset(url, engine="latentstore", clip=ID)`.

xarray imports every installed engine whenever it opens any file, so this module imports the rest only when used.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from xarray.backends import BackendEntrypoint

from latentstore.errors import UsageError

if TYPE_CHECKING:
    import xarray


class LatentStoreBackend(BackendEntrypoint):
    description = "One clip of a latentstore, read lazily by byte range"

    def open_dataset(
        self,
        filename_or_obj: Any,
        *,
        drop_variables: str | Iterable[str] | None = None,
        clip: str | None = None,
        version: int | str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: int | str | None = None,
    ) -> xarray.Dataset:
        """`filename_or_obj` is a store's URL, with the options of `latentstore.open`; or a `Clip`."""
        from latentstore.explore.dataset import build_dataset
        from latentstore.store.clip import Clip
        from latentstore.store.store import open

        source = filename_or_obj
        if not isinstance(source, Clip):
            store = open(
                source, version=version, storage_options=storage_options, cache_dir=cache_dir, cache_size=cache_size
            )
            if clip is None:
                example = f", such as clip={next(iter(store))!r}" if len(store) else ""
                raise UsageError(f"a dataset is one clip, and {store.url} holds {len(store):,}; pass its id{example}")
            source = store[clip]
        return build_dataset(source).drop_vars(drop_variables or (), errors="ignore")
