"""Where this machine keeps what all of a user's processes share."""

import os
from pathlib import Path


def machine_cache_dir() -> Path:
    """`$LATENTSTORE_CACHE`, else `latentstore` in the XDG cache folder. It may not exist yet."""
    if chosen := os.environ.get("LATENTSTORE_CACHE"):
        return Path(chosen).expanduser().absolute()
    xdg = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (xdg if xdg.is_absolute() else Path.home() / ".cache") / "latentstore"
