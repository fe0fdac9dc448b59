"""The table of stream kinds: every module here that has a `KIND`, under that module's name.

A new kind is one such module. Its `KIND` is a `StreamRecipe`, which names its `Producer`.
"""

from __future__ import annotations

import importlib
import pkgutil

from latentstore.ingestion.kinds.base import StreamRecipe
from latentstore.ingestion.kinds.custom import CUSTOM_KIND, CustomStream

_MODULES = {each.name: importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__)}
KINDS: dict[str, type[StreamRecipe]] = {name: each.KIND for name, each in _MODULES.items() if hasattr(each, "KIND")}


def kind_named(kind: object) -> type[StreamRecipe] | None:
    if not isinstance(kind, str):
        return None
    return KINDS.get(kind, CustomStream if CUSTOM_KIND.fullmatch(kind) else None)
