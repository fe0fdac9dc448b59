"""Datasets that return the samples of five existing training layouts. `latentstore import` fills their stores."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from latentstore.layouts.cosmos.dataset import CosmosTransferDataset
    from latentstore.layouts.epic.dataset import EpicDataset
    from latentstore.layouts.omniavatar.dataset import OmniAvatarDataset
    from latentstore.layouts.speakervid.dataset import SpeakerVidDataset
    from latentstore.layouts.turns.collator import TurnCollator
    from latentstore.layouts.turns.dataset import TurnDataset

__all__ = [
    "CosmosTransferDataset",
    "EpicDataset",
    "OmniAvatarDataset",
    "SpeakerVidDataset",
    "TurnCollator",
    "TurnDataset",
]

# Imported on first use, so that an importer which needs no torch loads none.
_LAZY = {
    "CosmosTransferDataset": "cosmos.dataset",
    "EpicDataset": "epic.dataset",
    "OmniAvatarDataset": "omniavatar.dataset",
    "SpeakerVidDataset": "speakervid.dataset",
    "TurnCollator": "turns.collator",
    "TurnDataset": "turns.dataset",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'latentstore.layouts' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return list(__all__)
