"""Datasets that return the samples of five existing training layouts. `latentstore import` fills their stores."""

from __future__ import annotations

from typing import TYPE_CHECKING

from latentstore.lazy import lazy_exports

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
__getattr__, __dir__ = lazy_exports(globals(), _LAZY)
