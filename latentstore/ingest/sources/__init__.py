"""Sources: the clips that a file, folder, glob or manifest names."""

from latentstore.ingest.sources.failures import FailureLog
from latentstore.ingest.sources.item import Input, Item, Source
from latentstore.ingest.sources.opening import open_source
from latentstore.ingest.sources.spool import spooled

__all__ = ["FailureLog", "Input", "Item", "Source", "open_source", "spooled"]
